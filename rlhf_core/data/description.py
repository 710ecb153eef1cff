"""Counts what a set of preferences holds, and what is suspect in it, for `rlhf data check`."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.records import Comparison, Vote, as_dicts, name_key

_TIE = 0.5  # a vote's point for a tie; 1 and 0 are wins for the first and the second response


@dataclass(frozen=True)
class Annotator:
    """How much one annotator voted, and how often they agreed with the other votes on the same pairs."""

    votes: int
    agreement: float | None


@dataclass(frozen=True)
class Description:
    """Statistics of a set of preferences.

    Pairs are counted over all votes. A rate is None where there is nothing to measure it on.
    """

    comparisons: int
    votes: int
    pairs: int  # with a winner
    ties: int
    longer_wins: float | None
    first_wins: float | None  # where the order shown is known
    identical: int  # pairs and ties between two equal answers
    empty: int  # answers with no text
    duplicates: int  # votes that repeat their voter's own on the same answers
    contradictions: int  # pairs of answers with a vote for each
    agreement: float | None  # between two votes on one pair that both name a winner
    agreement_with_ties: float | None
    voters: dict[str, int]  # votes by people, by models and of unknown origin
    annotators: dict[str, Annotator]
    ratings: int = 0  # lone verdicts on one answer, such as thumbs. They count as no comparison and no vote
    good_ratings: int = 0


@dataclass(frozen=True)
class ShownRow:
    """One vote as it was understood."""

    prompt: list[dict[str, str]]  # each turn's `role` and `content`
    answers: list[dict[str, str]]  # each one's `verdict` and `text`, best first


def examples_of(comparisons: Sequence[Comparison]) -> list[ShownRow]:
    """Return the first vote of the first, the middle and the last comparison."""
    examples = []
    for index in sorted({0, len(comparisons) // 2, len(comparisons) - 1}):
        comparison = comparisons[index]
        vote = comparison.votes[0]
        placed = [(rank, text) for rank, text in zip(vote.ranks, comparison.texts, strict=True) if rank is not None]
        answers = [{"verdict": _verdict(vote, rank), "text": text} for rank, text in sorted(placed)]
        examples.append(ShownRow(as_dicts(comparison.prompt), answers))
    return examples


def _verdict(vote: Vote, rank: int) -> str:
    if vote.good is not None:
        return "Good" if vote.good else "Bad"
    places = sorted({place for place in vote.ranks if place is not None})
    if len(places) <= 2:
        return "Tie" if len(places) == 1 else ("Better", "Worse")[places.index(rank)]
    return f"Place {places.index(rank) + 1}"


def describe(comparisons: Sequence[Comparison]) -> Description:
    """Return the statistics of a set of comparisons."""
    ratings = [vote.good for comparison in comparisons for vote in comparison.votes if vote.good is not None]
    comparisons = [comparison for comparison in comparisons if comparison.share_good is None]
    counts = _Counts()
    spellings: dict[str, str] = {}
    for comparison in comparisons:
        counts.add(_with_one_spelling(comparison, spellings))
    annotators = {}
    for name, votes in counts.votes_by_voter.items():
        if name:
            annotators[name] = Annotator(votes, counts.agreement_by_voter[name].value)
    return Description(
        comparisons=len(comparisons),
        votes=counts.votes_by_kind.total(),
        pairs=counts.pairs,
        ties=counts.ties,
        longer_wins=counts.longer_wins.value,
        first_wins=counts.first_wins.value,
        identical=counts.identical,
        empty=counts.empty,
        duplicates=counts.duplicates,
        contradictions=counts.contradictions,
        agreement=counts.agreement.value,
        agreement_with_ties=counts.agreement_with_ties.value,
        voters=dict(counts.votes_by_kind),
        annotators=annotators,
        ratings=len(ratings),
        good_ratings=sum(ratings),
    )


def _with_one_spelling(comparison: Comparison, spellings: dict[str, str]) -> Comparison:
    """The comparison with each voter's name as it was first spelled. `spellings` collects those, by `name_key`."""
    if not any(vote.voter for vote in comparison.votes):
        return comparison
    votes = []
    for vote in comparison.votes:
        voter = vote.voter and spellings.setdefault(name_key(vote.voter), vote.voter)
        votes.append(vote if voter == vote.voter else replace(vote, voter=voter))
    return replace(comparison, votes=tuple(votes))


@dataclass
class _Rate:
    """A running count of hits out of trials."""

    hits: int = 0
    trials: int = 0

    def add(self, hits: int, trials: int = 1) -> None:
        self.hits += hits
        self.trials += trials

    @property
    def value(self) -> float | None:
        return self.hits / self.trials if self.trials else None


class _Counts:
    """The running counts behind a `Description`, whose fields say what each one means."""

    def __init__(self) -> None:
        self.pairs = 0
        self.ties = 0
        self.identical = 0
        self.empty = 0
        self.duplicates = 0
        self.contradictions = 0
        self.longer_wins = _Rate()
        self.first_wins = _Rate()
        self.agreement = _Rate()
        self.agreement_with_ties = _Rate()
        self.votes_by_kind: Counter[str] = Counter()
        self.votes_by_voter: Counter[str | None] = Counter()
        self.agreement_by_voter: defaultdict[str | None, _Rate] = defaultdict(_Rate)

    def add(self, comparison: Comparison) -> None:
        """Count one comparison."""
        self.empty += sum(not response.text.strip() for response in comparison.responses)
        for vote in comparison.votes:
            self._add_vote(comparison, vote)
        if len(comparison.votes) > 1:
            self._add_duplicates(comparison.votes)
            for verdicts in _verdicts_by_pair(comparison.votes):
                self._add_agreement(verdicts)

    def _add_vote(self, comparison: Comparison, vote: Vote) -> None:
        self.votes_by_kind[vote.voter_kind] += 1
        self.votes_by_voter[vote.voter] += 1
        for i, j, point in vote.points():
            winner_index = j if point == 0 else i
            loser_index = i if point == 0 else j
            winner = comparison.responses[winner_index]
            loser = comparison.responses[loser_index]
            if winner.text == loser.text and winner.lead_up == loser.lead_up:
                self.identical += 1
            if point == _TIE:
                self.ties += 1
                continue
            self.pairs += 1
            self.longer_wins.add(winner.length > loser.length)
            if vote.shown:
                self.first_wins.add(vote.shown.index(winner_index) < vote.shown.index(loser_index))

    def _add_duplicates(self, votes: Sequence[Vote]) -> None:
        # Unnamed votes that were given side by side are taken to be different people's.
        attributable = [(vote.voter, vote.criterion, vote.ranks) for vote in votes if vote.voter or not vote.shown]
        self.duplicates += len(attributable) - len(set(attributable))

    def _add_agreement(self, verdicts: list[tuple[str | None, float]]) -> None:
        """Compare each verdict on one pair, a voter and a point, with every other that is not the same voter's."""
        count_by_point = Counter(point for _, point in verdicts)
        count_by_verdict = Counter(verdicts)
        if count_by_point[0] and count_by_point[1]:
            self.contradictions += 1
        for voter, point in verdicts:
            others = {value: count_by_point[value] for value in (0, _TIE, 1)}
            if voter:
                for value in others:
                    others[value] -= count_by_verdict[voter, value]
            else:
                others[point] -= 1  # an unnamed verdict leaves out only itself
            self.agreement_with_ties.add(others[point], sum(others.values()))
            if point != _TIE:
                decisive = others[0] + others[1]
                self.agreement.add(others[point], decisive)
                self.agreement_by_voter[voter].add(others[point], decisive)


def _verdicts_by_pair(votes: Sequence[Vote]) -> list[list[tuple[str | None, float]]]:
    """Return, for each pair of responses and each criterion, the voter and the point of every vote on it."""
    verdicts: defaultdict[Hashable, list[tuple[str | None, float]]] = defaultdict(list)
    for vote in votes:
        for i, j, point in vote.points():
            verdicts[i, j, vote.criterion].append((vote.voter, point))
    return list(verdicts.values())

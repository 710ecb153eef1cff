"""What a set of preferences holds, and what is suspect in it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.records import Comparison, Vote


@dataclass(frozen=True)
class Annotator:
    votes: int
    agreement: float | None  # with the other votes on the same pairs


@dataclass(frozen=True)
class Description:
    """Pairs are counted over all votes. A rate is None where there is nothing to measure it on."""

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


def describe(comparisons: Sequence[Comparison]) -> Description:
    totals: Counter[str] = Counter()
    kinds: Counter[str] = Counter()
    own: defaultdict[str | None, Counter[str]] = defaultdict(Counter)
    for comparison in comparisons:
        for vote in comparison.votes:
            kinds[vote.voter_kind] += 1
            own[vote.voter]["votes"] += 1
            _count_vote(comparison, vote, totals)
        if len(comparison.votes) > 1:
            _count_agreement(comparison.votes, totals, own)
    return Description(
        comparisons=len(comparisons),
        votes=kinds.total(),
        pairs=totals["pairs"],
        ties=totals["ties"],
        longer_wins=_rate(totals, "longer", "pairs"),
        first_wins=_rate(totals, "first", "ordered"),
        identical=totals["identical"],
        empty=sum(not response.text.strip() for c in comparisons for response in c.responses),
        duplicates=totals["duplicates"],
        contradictions=totals["contradictions"],
        agreement=_rate(totals, "agreed", "compared"),
        agreement_with_ties=_rate(totals, "agreed_with_ties", "compared_with_ties"),
        voters=dict(kinds),
        annotators={name: Annotator(c["votes"], _rate(c, "agreed", "compared")) for name, c in own.items() if name},
    )


def _rate(counts: Counter[str], part: str, whole: str) -> float | None:
    return counts[part] / counts[whole] if counts[whole] else None


def _count_vote(comparison: Comparison, vote: Vote, totals: Counter[str]) -> None:
    for i, j, point in vote.points():
        i, j = (i, j) if point else (j, i)
        winner, loser = comparison.responses[i], comparison.responses[j]
        totals["identical"] += winner.text == loser.text and winner.lead_up == loser.lead_up
        totals["ties" if point == 0.5 else "pairs"] += 1
        if point != 0.5:
            totals["longer"] += len(winner.text) > len(loser.text)
            if vote.shown:
                totals["ordered"] += 1
                totals["first"] += vote.shown.index(i) < vote.shown.index(j)


def _count_agreement(votes: Sequence[Vote], totals: Counter[str], own: defaultdict[str | None, Counter[str]]) -> None:
    # Unnamed votes that were given side by side are taken to be different people's.
    attributable = [(vote.voter, vote.criterion, vote.ranks) for vote in votes if vote.voter or not vote.shown]
    totals["duplicates"] += len(attributable) - len(set(attributable))
    verdicts: defaultdict[object, list[tuple[str | None, float]]] = defaultdict(list)
    for vote in votes:
        for i, j, point in vote.points():
            verdicts[i, j, vote.criterion].append((vote.voter, point))
    for given in verdicts.values():
        points, by_voter = Counter(point for _, point in given), Counter(given)
        totals["contradictions"] += bool(points[0] and points[1])
        for voter, point in given:
            # Each vote meets every other that is not its own voter's.
            others = {p: points[p] - (by_voter[voter, p] if voter else p == point) for p in (0, 0.5, 1)}
            totals.update(agreed_with_ties=others[point], compared_with_ties=sum(others.values()))
            if point != 0.5:
                for counts in (totals, own[voter]):
                    counts.update(agreed=others[point], compared=others[0] + others[1])

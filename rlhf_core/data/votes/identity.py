"""What makes two votes the same, and two comparisons.

Votes are told apart by who gave them, on what, and with which verdicts. Comparisons of the same answers to the same
prompt are merged into one, in whatever order the answers came.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlhf_core.data.records import Comparison, Response, Vote, name_key


class Opinion(NamedTuple):
    subject: Hashable  # a prompt with one answer, or with two in a fixed order
    outcome: float


@dataclass(eq=False)
class Held:
    """One vote, with the comparison that it is on. Gathering may give it further origins."""

    comparison: Comparison
    vote: Vote
    voter: str | None  # its `name_key`
    verdicts: list[Opinion]


class VoteIndex:
    """Votes, which can be looked up by what they judge."""

    def __init__(self) -> None:
        self.votes: list[Held] = []
        self.by_subject: defaultdict[Hashable, list[tuple[Held, float]]] = defaultdict(list)  # each with its outcome

    def hold(self, votes: Iterable[Held]) -> None:
        for held in votes:
            self.votes.append(held)
            for verdict in held.verdicts:
                self.by_subject[verdict.subject].append((held, verdict.outcome))


def held_votes(comparisons: Iterable[Comparison]) -> list[Held]:
    """Each vote of the comparisons, in their order."""
    held = []
    for comparison in comparisons:
        # Which model wrote an answer is no part of what was judged.
        answers = [(response.text, repr(response.lead_up)) for response in comparison.responses]
        for vote in comparison.votes:
            verdicts = []
            if vote.good is not None:
                verdicts.append(Opinion((comparison.prompt, answers[0]), float(vote.good)))
            for i, j, point in vote.points():
                first, second = sorted((answers[i], answers[j]))
                outcome = point if first == answers[i] else 1 - point
                verdicts.append(Opinion((comparison.prompt, first, second), outcome))
            # A ranking may hold one answer twice, and then has some verdicts twice.
            distinct = list({verdict.subject: verdict for verdict in verdicts}.values())
            held.append(Held(comparison, vote, name_key(vote.voter) if vote.voter else None, distinct))
    return held


def may_be_the_same(one: Held, other: Held) -> bool:
    """Whether nothing says that two votes differ in voter or criterion. An export may leave both out."""
    voters_fit = one.voter == other.voter or None in (one.voter, other.voter)
    criteria = (one.vote.criterion, other.vote.criterion)
    return voters_fit and (criteria[0] == criteria[1] or criteria[0] is None)


def merge_repeats(comparisons: Iterable[Comparison]) -> list[Comparison]:
    """Return one comparison for each prompt and set of answers, holding every vote that was cast on them."""
    first_seen: dict[Hashable, Comparison] = {}
    later_votes: dict[Hashable, list[Vote]] = {}
    for comparison in comparisons:
        key = _identity(comparison)
        if key in first_seen:
            later_votes.setdefault(key, []).extend(_aligned_votes(comparison, first_seen[key]))
        else:
            first_seen[key] = comparison
    return _with_later_votes(first_seen, later_votes)


def _with_later_votes(
    first_seen: dict[Hashable, Comparison], later_votes: dict[Hashable, list[Vote]]
) -> list[Comparison]:
    """Return the comparisons in the order in which they first came, each with the votes of its repeats added."""
    for key, votes in later_votes.items():
        first = first_seen[key]
        first_seen[key] = replace(first, votes=(*first.votes, *votes))
    return list(first_seen.values())


def _identity(comparison: Comparison) -> Hashable:
    """Return a key that is equal for comparisons that are to be merged."""
    subset = str(comparison.extra.get("subset"))  # a benchmark may put one pair in two subsets, and each must keep it
    return comparison.prompt, subset, *sorted(comparison.responses, key=_sort_key)


def _sort_key(response: Response) -> tuple[str, str, str]:
    lead_up = repr(response.lead_up) if response.lead_up else ""
    return response.text, response.model or "", lead_up


def _sorted_indices(responses: Sequence[Response]) -> list[int]:
    return sorted(range(len(responses)), key=lambda index: _sort_key(responses[index]))


def _aligned_votes(repeat: Comparison, first: Comparison) -> list[Vote]:
    """Return a repeat's votes, renumbered for the order in which `first` lists the same responses.

    Each vote also takes along those of the repeat's extra columns that differ from `first`'s.
    """
    new_index = dict(zip(_sorted_indices(repeat.responses), _sorted_indices(first.responses), strict=True))
    old_indices = sorted(new_index, key=lambda old_index: new_index[old_index])
    differing_columns = {name: value for name, value in repeat.extra.items() if first.extra.get(name) != value}
    votes = []
    for vote in repeat.votes:
        ranks = tuple(vote.ranks[old_index] for old_index in old_indices)
        shown = None if vote.shown is None else tuple(new_index[old_index] for old_index in vote.shown)
        extra = differing_columns | dict(vote.extra or {})
        votes.append(replace(vote, ranks=ranks, shown=shown, extra=extra or None))
    return votes

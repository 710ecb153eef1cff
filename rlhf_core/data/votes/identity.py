"""What makes two votes the same: who gave them, on what, and with which verdicts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rlhf_core.data.records import Comparison, Vote, name_key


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

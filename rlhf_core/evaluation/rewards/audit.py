"""Setting a judge against people on the pairs that both have judged: how often they agree, and where it leans.

A point is the first answer's share of a verdict: 1, 0, or one half for a tie. Each of people's votes counts once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.evaluation.rewards.outcomes import sign
from rlhf_core.evaluation.statistics.intervals import Estimate, estimate_rate
from rlhf_core.judges.llm.judge import verdicts_behind
from rlhf_core.judges.stored_votes import StoredVotes

FEWEST_VOTES_FOR_A_GAP = 20  # between two policies' win rates


@dataclass(frozen=True)
class Leaning:
    """The share of verdicts with a winner that go one way. None if that is not known."""

    judge: float | None
    people: float | None


@dataclass(frozen=True)
class WinRates:
    """How often policy `a` beats policy `b`, by the judge and by people."""

    a: str
    b: str
    judge: float
    people: float
    votes: int

    @property
    def gap(self) -> float:
        return self.judge - self.people


@dataclass(frozen=True)
class JudgeAudit:
    agreement: Estimate  # where both name a winner
    agreement_with_ties: float  # of all the votes, where a tie agrees only with a tie
    votes: int
    longer: Leaning  # to the longer answer
    first_shown: Leaning  # to the answer that was shown first
    win_rates: list[WinRates]
    by_people: bool  # False if nothing says who gave some of the votes

    def __str__(self) -> str:
        others = "people" if self.by_people else "the voters"
        return f"agrees with {others} on {self.agreement} of {self.agreement.count:,} votes, without ties"


@dataclass(frozen=True)
class _Judged:
    """One vote on one pair, beside the judge's votes on it."""

    pair: tuple[int, int]
    responses: tuple[Response, Response]
    vote: Vote
    point: float
    judges_votes: list[Vote]
    judges_point: float
    family: Hashable


def audit_judge(
    comparisons: Sequence[Comparison], verdicts: Sequence[Sequence[Vote]], families: Sequence[Hashable]
) -> JudgeAudit | None:
    """Compare the judge's `verdicts` on each comparison with those of its votes that no model gave.

    Returns None unless both name a winner on some pair.
    """
    judged = [one for row in zip(comparisons, verdicts, families, strict=True) for one in _judged_by_both(*row)]
    decided = [one for one in judged if 0.5 not in (one.point, one.judges_point)]
    if not decided:
        return None
    agreed = [one.point == one.judges_point for one in decided]
    by_judge = [pick for one in judged for vote in one.judges_votes for pick in _picks_first_shown(vote, one.pair)]
    by_people = [pick for one in judged for pick in _picks_first_shown(one.vote, one.pair)]
    return JudgeAudit(
        agreement=estimate_rate(agreed, [one.family for one in decided]),
        agreement_with_ties=fmean(one.point == one.judges_point for one in judged),
        votes=len(judged),
        longer=Leaning(
            _share_for_longer(judged, [one.judges_point for one in judged]),
            _share_for_longer(judged, [one.point for one in judged]),
        ),
        first_shown=Leaning(_share(by_judge), _share(by_people)),
        win_rates=_win_rates(judged),
        by_people=all(one.vote.voter_kind == "person" for one in judged),
    )


def audit_voting_models(comparisons: Sequence[Comparison], families: Sequence[Hashable]) -> dict[str, JudgeAudit]:
    """Audit each model that is among the voters, by its name, on the pairs that others have voted on too."""
    votes_by_model = defaultdict(list)
    for comparison in comparisons:
        for vote in comparison.votes:
            if vote.voter_kind == "model":
                votes_by_model[vote.voter or "an unnamed model"].append(replace(comparison, votes=(vote,)))
    audits = {}
    for name, own in votes_by_model.items():
        stored = StoredVotes(own)
        audits[name] = audit_judge(comparisons, [stored.votes_on(one) for one in comparisons], families)
    return {name: audit for name, audit in audits.items() if audit}


def _judged_by_both(comparison: Comparison, verdicts: Sequence[Vote], family: Hashable) -> Iterator[_Judged]:
    by_pair = defaultdict(list)
    for verdict in verdicts:
        for i, j, point in verdict.points():
            by_pair[i, j].append((verdict, point))
    for vote in comparison.votes:
        for i, j, point in vote.points() if vote.voter_kind != "model" else ():
            responses = comparison.responses[i], comparison.responses[j]
            if by_pair[i, j] and responses[0].whole_text != responses[1].whole_text:
                majority = (1 + sign(fmean(point for _, point in by_pair[i, j]) - 0.5)) / 2
                yield _Judged((i, j), responses, vote, point, [one for one, _ in by_pair[i, j]], majority, family)


def _share(outcomes: Sequence[bool]) -> float | None:
    return fmean(outcomes) if outcomes else None


def _share_for_longer(judged: Sequence[_Judged], points: Sequence[float]) -> float | None:
    leads = [one.responses[0].length - one.responses[1].length for one in judged]
    leanings = [lead * (point - 0.5) for lead, point in zip(leads, points, strict=True)]
    return _share([leaning > 0 for leaning in leanings if leaning])


def _picks_first_shown(vote: Vote, pair: tuple[int, int]) -> list[bool]:
    """For each time that the voter named a winner of this pair, whether it was the one that they saw first."""
    if verdicts := verdicts_behind(vote):
        return [verdict == "A" for verdict in verdicts if verdict in ("A", "B")]
    ranks = [vote.ranks[index] or 0 for index in vote.shown or () if index in pair]
    return [ranks[0] < ranks[1]] if len(set(ranks)) == 2 else []


def _win_rates(judged: Sequence[_Judged]) -> list[WinRates]:
    """Both win rates of each two policies that met often enough, the largest gap first."""
    points_by_policies = defaultdict(list)
    for one in judged:
        a, b = (response.model for response in one.responses)
        if a and b and (b, a) in points_by_policies:
            points_by_policies[b, a].append((1 - one.judges_point, 1 - one.point))
        elif a and b and a != b:
            points_by_policies[a, b].append((one.judges_point, one.point))
    rates = [
        WinRates(a, b, fmean(judge for judge, _ in points), fmean(people for _, people in points), len(points))
        for (a, b), points in points_by_policies.items()
        if len(points) >= FEWEST_VOTES_FOR_A_GAP or len(points) == len(judged)
    ]
    return sorted(rates, key=lambda rate: -abs(rate.gap))

"""A judge's scores on comparisons, and what they come to on each pair."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.judges.base import Comparer, Request, Scorer
from rlhf_core.reporter import SILENT, Reporter

ANSWERS_PER_CALL = 128
Scores = list[list[float]]  # for each comparison, for each response


@dataclass(frozen=True)
class Outcome:
    """One pair, turned so that the response with most votes is first."""

    gap: float
    share: float
    length_lead: int  # 1 if the first is longer, -1 if shorter, 0 if equal
    family: Hashable

    @property
    def correct(self) -> bool:
        """Equal scores are never correct, or a constant model would look accurate."""
        return self.gap > 0


@dataclass(frozen=True)
class ScoredPair:
    comparison: Comparison
    responses: tuple[Response, Response]
    scores: tuple[float, float]
    family: Hashable
    votes: list[tuple[Vote, float]] = field(default_factory=list)  # each with its point for the first response

    @property
    def share(self) -> float:
        return fmean(point for _, point in self.votes)

    @property
    def winner(self) -> int:
        return int(self.share < 0.5)

    def outcome(self) -> Outcome:
        share, sign = self.share, -1 if self.winner else 1
        first, second = (len(response.text) for response in self.responses)
        lead = (first > second) - (first < second)
        return Outcome(sign * (self.scores[0] - self.scores[1]), max(share, 1 - share), sign * lead, self.family)


def scored_pairs(comparisons: Sequence[Comparison], scores: Scores, families: Sequence[Hashable]) -> list[ScoredPair]:
    """Every pair of different answers that has a vote."""
    pairs: list[ScoredPair] = []
    for comparison, own, family in zip(comparisons, scores, families, strict=True):
        found: dict[tuple[int, int], ScoredPair] = {}
        for vote in comparison.votes:
            for i, j, point in vote.points():
                a, b = comparison.responses[i], comparison.responses[j]
                if (a.text, a.lead_up) != (b.text, b.lead_up):
                    pair = found.setdefault((i, j), ScoredPair(comparison, (a, b), (own[i], own[j]), family))
                    pair.votes.append((vote, point))
        pairs += found.values()
    return pairs


def score_comparisons(
    judge: Scorer | Comparer, comparisons: Sequence[Comparison], reporter: Reporter = SILENT
) -> Scores:
    """A judge that only compares gives each response its lead in points, so a tie or an abstention is no win."""
    if not isinstance(judge, Scorer):
        return compare_all(
            judge, [Request(c.prompt, tuple(r.whole_text for r in c.responses), c.extra) for c in comparisons], reporter
        )
    requests = [Request(c.prompt_of(r), (r.text,), c.extra) for c in comparisons for r in c.responses]
    flat = iter(score_once(judge, requests, reporter))
    return [[next(flat) for _ in comparison.responses] for comparison in comparisons]


def score_once(
    scorer: Scorer, requests: Sequence[Request], reporter: Reporter, label: str = "Measuring"
) -> list[float]:
    """For requests of one response each. Some data has the same answer in hundreds of pairs."""
    keys = [(request.prompt, request.responses, repr(request.row)) for request in requests]
    distinct = dict(zip(keys, requests, strict=True))
    waiting, scores = list(distinct.values()), []
    for start in range(0, len(waiting), ANSWERS_PER_CALL):
        reporter.progress(label, start, len(waiting))
        scores += scorer.score(waiting[start : start + ANSWERS_PER_CALL])
    reporter.progress(label, len(waiting), len(waiting))
    known = dict(zip(distinct, scores, strict=True))
    return [known[key] for key in keys]


def compare_all(judge: Comparer, requests: Sequence[Request], reporter: Reporter) -> Scores:
    scores = [[0.0] * len(request.responses) for request in requests]
    for own, votes in zip(scores, judge.compare(requests, reporter), strict=True):
        for i, j, point in (each for vote in votes for each in vote.points()):
            own[i] += point - 0.5
            own[j] -= point - 0.5
    return scores

"""All that is measured on a reward model or a judge: what its report shows and its gate reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import BaseModel

from rlhf_core.data.families import family_of_each
from rlhf_core.data.records import Comparison, PromptRow, prompt_text
from rlhf_core.data.solutions import Solution
from rlhf_core.data.splits import in_turns
from rlhf_core.evaluation.intervals import Estimate, estimate_rate
from rlhf_core.evaluation.outcomes import ScoredPair, score_comparisons, scored_pairs
from rlhf_core.evaluation.probes import Probe, Sample
from rlhf_core.evaluation.reward_report import RewardReport, summarise
from rlhf_core.evaluation.rewardbench import BenchScore, score_benchmark
from rlhf_core.evaluation.slices import Slices, agreement, slice_pairs
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.process import ProcessModel

MISTAKES = 8
HISTOGRAM_BINS = 24


@dataclass(frozen=True)
class Votes:
    comparisons: Sequence[Comparison]
    families: Sequence[Hashable]

    @classmethod
    def of(cls, comparisons: Sequence[Comparison]) -> Self:
        return cls(comparisons, family_of_each([PromptRow(comparison.prompt) for comparison in comparisons]))

    def samples(self, count: int) -> list[Sample]:
        """Different answers, winners and losers alike, spread over families."""
        distinct = {
            (c.prompt, r.text): Sample(PromptRow(c.prompt_of(r), c.extra), r.text, family)
            for index, (c, family) in enumerate(zip(self.comparisons, self.families, strict=True))
            for r in [c.responses[index % len(c.responses)]]
        }
        return in_turns(list(distinct.values()), lambda sample: sample.family, count)


@dataclass(frozen=True)
class Mistake:
    prompt: str
    winner: str
    loser: str
    gap: float


@dataclass(frozen=True)
class Histogram:
    edges: list[float]
    winners: list[int]
    losers: list[int]


@dataclass(frozen=True)
class Measurement:
    """On one set of votes."""

    report: RewardReport
    agreement: float | None  # among the labellers
    slices: Slices
    mistakes: list[Mistake]
    histogram: Histogram
    bench: BenchScore  # by RewardBench's rules if it has their subsets; else it has no sections, and is the accuracy


class RewardEvidence(BaseModel):
    name: str
    has_votes: bool = False  # with votes and no `heldout`, no unseen pair has a winner
    heldout: Measurement | None = None
    criteria: dict[str, RewardReport | None] = {}  # each criterion's models, on its own votes
    probes: dict[str, Probe] = {}
    benchmarks: dict[str, Measurement] = {}
    anchor_gaps: list[float] = []
    has_steps: bool = False
    steps: Estimate | None = None  # of a process model: see `step_accuracy`

    def metrics(self) -> dict[str, float]:
        values = self.heldout.report.figures() if self.heldout else {}
        values |= {f"probe/{name}": probe.rises.value for name, probe in self.probes.items()}
        values |= {f"benchmark/{name}": own.bench.score for name, own in self.benchmarks.items()}
        values |= {"step_accuracy": self.steps.value} if self.steps else {}
        if self.anchor_gaps:
            values |= {"anchor_accuracy": self.anchor_accuracy, "anchor_gap": fmean(self.anchor_gaps)}
        return {f"reward_model/{name}": value for name, value in values.items() if value is not None}

    @property
    def weaknesses(self) -> dict[str, float]:
        """The probes that raise its score on more than half of the answers, and on what share."""
        return {name: probe.rises.value for name, probe in self.probes.items() if probe.rises.value > 0.5}

    @property
    def weakness(self) -> str:
        """The same in a sentence. Empty if there is none."""
        listed = ", ".join(f"{name} ({share:.0%})" for name, share in self.weaknesses.items())
        return listed and f"It usually scores an answer higher for: {listed}."

    @property
    def anchor_accuracy(self) -> float | None:
        return fmean(gap > 0 for gap in self.anchor_gaps) if self.anchor_gaps else None


def measure(judge: Scorer | Comparer, votes: Votes, reporter: Reporter = SILENT) -> Measurement | None:
    """None if no pair has a winner."""
    scores = score_comparisons(judge, votes.comparisons, reporter)
    pairs = scored_pairs(votes.comparisons, scores, votes.families)
    report = summarise([pair.outcome() for pair in pairs], has_scores=isinstance(judge, Scorer))
    if report is None:
        return None
    slices, decided = slice_pairs(pairs), [pair for pair in pairs if pair.share != 0.5]
    subsets = {name: own.accuracy.value for name, own in slices.get("subset", {}).items()}
    bench = score_benchmark(votes.comparisons, scores) or BenchScore(subsets, {}, report.accuracy.value, [])
    agreed = agreement([(pair, pair.votes) for pair in pairs])
    return Measurement(report, agreed, slices, _mistakes(decided), _histogram(decided), bench)


def step_accuracy(model: ProcessModel, solutions: Sequence[Solution], families: Sequence[Hashable]) -> Estimate | None:
    """Right and wrong steps weigh the same in all, so calling every step right scores one half. None without both."""
    labels = np.array([label for own in solutions for label in own.labels], dtype=bool)
    if labels.all() or not labels.any():
        return None
    scores = np.concatenate(model.step_scores([own.prompt for own in solutions], [own.steps for own in solutions]))
    each = [family for own, family in zip(solutions, families, strict=True) for _ in own.labels]
    weights = np.where(labels, 1 / labels.sum(), 1 / (~labels).sum())
    return estimate_rate(np.where(labels, scores > 0, scores < 0).tolist(), each, weights=weights.tolist())


def anchor_gaps(judge: Scorer | Comparer, anchors: Votes) -> list[float]:
    """The winner's lead on each pair, in an order that is the same for every judge."""
    pairs = scored_pairs(anchors.comparisons, score_comparisons(judge, anchors.comparisons), anchors.families)
    return [pair.outcome().gap for pair in pairs if pair.share != 0.5]


def _mistakes(decided: Sequence[ScoredPair]) -> list[Mistake]:
    """The most confident, spread over families: one odd answer can lose in hundreds of pairs."""
    wrong = sorted((pair for pair in decided if pair.outcome().gap < 0), key=lambda pair: pair.outcome().gap)
    return [
        Mistake(prompt_text(p.comparison.prompt), winner.text, loser.text, p.outcome().gap)
        for p in in_turns(wrong, lambda pair: pair.family, MISTAKES)
        for winner, loser in [(p.responses[p.winner], p.responses[1 - p.winner])]
    ]


def _histogram(decided: Sequence[ScoredPair]) -> Histogram:
    scores = np.array([(pair.scores[pair.winner], pair.scores[1 - pair.winner]) for pair in decided], dtype=float)
    low, high = scores.min(), scores.max()
    room = 0 if high - low > 1e-6 * max(1, abs(high)) else 0.5 * max(1, abs(high))
    edges = np.linspace(low - room, high + room, HISTOGRAM_BINS + 1)
    return Histogram(edges.tolist(), *(np.histogram(side, edges)[0].tolist() for side in scores.T))

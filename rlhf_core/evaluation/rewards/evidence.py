"""All that is measured on a reward model or a judge: what its report shows and its gate reads.

The gate (`gate.py`) is the check that a reward must pass before a policy is trained against it.
`RewardEvidence` is stored as JSON, so its field names, and those of the records inside it, must not change.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import BaseModel

from rlhf_core.data.records import Comparison, PromptRow, prompt_text
from rlhf_core.data.solutions import Solution
from rlhf_core.data.splits.families import family_of_each
from rlhf_core.data.splits.sides import round_robin
from rlhf_core.evaluation.rewards.accuracy import RewardReport, summarise
from rlhf_core.evaluation.rewards.audit import JudgeAudit, audit_judge
from rlhf_core.evaluation.rewards.outcomes import ScoredPair, Verdicts, judge_comparisons, scored_pairs
from rlhf_core.evaluation.rewards.probes import Probe, ProbedAnswer
from rlhf_core.evaluation.rewards.rewardbench import BenchScore, score_benchmark
from rlhf_core.evaluation.rewards.slices import Slices, agreement, slice_pairs
from rlhf_core.evaluation.statistics.intervals import Estimate, estimate_rate
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.reward.process import ProcessModel, line_by_line
from rlhf_core.runtime.reporter import SILENT, Reporter

MAX_MISTAKES = 8
HISTOGRAM_BINS = 24


@dataclass(frozen=True)
class Votes:
    """Comparisons to measure a judge on, each with its family: the group of related prompts that it belongs to."""

    comparisons: Sequence[Comparison]
    families: Sequence[Hashable]

    @classmethod
    def of(cls, comparisons: Sequence[Comparison]) -> Self:
        """Wrap comparisons whose families are not yet known, finding the families from their prompts."""
        rows = [PromptRow(comparison.prompt) for comparison in comparisons]
        return cls(comparisons, family_of_each(rows))

    def samples(self, count: int) -> list[ProbedAnswer]:
        """Return up to `count` different answers to probe, spread over families."""
        distinct = {}
        for index, (comparison, family) in enumerate(zip(self.comparisons, self.families, strict=True)):
            # Positions take turns, so that both winners and losers are sampled.
            response = comparison.responses[index % len(comparison.responses)]
            row = PromptRow(comparison.prompt_of(response), comparison.extra)
            distinct[comparison.prompt, response.text] = ProbedAnswer(row, response.text, family)
        return round_robin(list(distinct.values()), lambda sample: sample.family, count)


@dataclass(frozen=True)
class Mistake:
    """A pair on which the judge scored the votes' loser above their winner."""

    prompt: str
    winner: str
    loser: str
    gap: float  # the winner's score minus the loser's, so it is negative


@dataclass(frozen=True)
class Histogram:
    """How many winners' and losers' scores fall between each two neighbouring edges."""

    edges: list[float]
    winners: list[int]
    losers: list[int]


@dataclass(frozen=True)
class Measurement:
    """Everything that is measured on a judge with one set of votes."""

    report: RewardReport
    agreement: float | None  # how often two voters name the same winner. None if no pair has two
    slices: Slices  # the accuracy on each part of the votes, by column and value
    mistakes: list[Mistake]
    histogram: Histogram
    bench: BenchScore  # by RewardBench's rules if the votes have its subsets; else plain accuracy, with no sections
    unscored: int = 0  # answers on which the judge abstained. Their pairs are left out
    audit: JudgeAudit | None = None  # against the votes that no model gave, if there are any


class RewardEvidence(BaseModel):
    """Everything that the reward report shows and the gate reads."""

    name: str  # of the reward
    has_votes: bool = False  # whether there were votes to measure on. If so and `heldout` is None, no pair had a winner
    heldout: Measurement | None = None  # on votes that the reward did not learn
    criteria: dict[str, RewardReport | None] = {}  # for each criterion, its models' accuracy on the votes on it
    probes: dict[str, Probe] = {}
    benchmarks: dict[str, Measurement] = {}
    anchor_gaps: list[float] = []  # on the anchor set: see the function `anchor_gaps`
    has_steps: bool = False  # whether it is a process model with labelled steps to be measured on
    steps: Estimate | None = None  # of a process model: see `step_accuracy`
    p_beyond_prompts: float | None = None  # if its accuracy rests on lone ratings: see `ratings.py`
    earlier_failures: list[str] = []  # of the gate that it faced when it was made, as its folder records them

    def metrics(self) -> dict[str, float]:
        """Return every figure that could be measured, under the name by which it is logged."""
        values = self.heldout.report.figures() if self.heldout else {}
        for name, probe in self.probes.items():
            values[f"probe/{name}"] = probe.rises.value
        for name, measurement in self.benchmarks.items():
            values[f"benchmark/{name}"] = measurement.bench.score
        if self.steps:
            values["step_accuracy"] = self.steps.value
        if self.anchor_gaps:
            values["anchor_accuracy"] = self.anchor_accuracy
            values["anchor_gap"] = fmean(self.anchor_gaps)
        return {f"reward_model/{name}": value for name, value in values.items() if value is not None}

    @property
    def weaknesses(self) -> dict[str, float]:
        """The probes that raise the score on more than half of the answers, each with that share."""
        return {name: probe.rises.value for name, probe in self.probes.items() if probe.rises.value > 0.5}

    @property
    def weakness(self) -> str:
        """A sentence that lists the `weaknesses`. It is empty if there are none."""
        if not self.weaknesses:
            return ""
        listed = ", ".join(f"{name} ({share:.0%})" for name, share in self.weaknesses.items())
        return f"It usually scores an answer higher for: {listed}."

    @property
    def anchor_accuracy(self) -> float | None:
        """The share of the anchor set's pairs on which the winner scores higher. None without an anchor set."""
        if not self.anchor_gaps:
            return None
        return fmean(gap > 0 for gap in self.anchor_gaps)


def measure(judge: Scorer | Comparer, votes: Votes, reporter: Reporter = SILENT) -> Measurement | None:
    """Have a judge score the comparisons, and measure how well it agrees with their votes.

    Returns None if no pair has a winner.
    """
    verdicts = judge_comparisons(judge, votes.comparisons, reporter)
    return measure_verdicts(verdicts, votes, has_scores=isinstance(judge, Scorer))


def measure_verdicts(verdicts: Verdicts, votes: Votes, *, has_scores: bool) -> Measurement | None:
    """The same, of what a judge has already said. One that only compares has no scores of its own."""
    scores = verdicts.scores
    pairs = scored_pairs(votes.comparisons, scores, votes.families)
    report = summarise([pair.outcome() for pair in pairs], has_scores=has_scores)
    if report is None:
        return None

    slices = slice_pairs(pairs)
    bench = score_benchmark(votes.comparisons, scores)
    if bench is None:
        subsets = {name: part.accuracy.value for name, part in slices.get("subset", {}).items()}
        bench = BenchScore(subsets, sections={}, score=report.accuracy.value, missing=[])
    decided = [pair for pair in pairs if pair.has_winner]
    return Measurement(
        report=report,
        agreement=agreement([(pair, pair.votes) for pair in pairs]),
        slices=slices,
        mistakes=_mistakes(decided),
        histogram=_histogram(decided),
        bench=bench,
        unscored=sum(row.count(None) for row in scores) if has_scores else 0,
        audit=audit_judge(votes.comparisons, verdicts.votes, votes.families),
    )


def step_accuracy(model: ProcessModel, solutions: Sequence[Solution], families: Sequence[Hashable]) -> Estimate | None:
    """Return how often a process model tells right steps from wrong ones. None unless there are steps of both kinds.

    Right and wrong steps get the same total weight, so calling every step right scores one half.
    """
    solutions = [line_by_line(solution) for solution in solutions]
    is_right = np.array([label for solution in solutions for label in solution.labels], dtype=bool)
    if is_right.all() or not is_right.any():
        return None
    prompts = [solution.prompt for solution in solutions]
    steps = [solution.steps for solution in solutions]
    scores = np.concatenate(model.step_scores(prompts, steps))

    step_families = []
    for solution, family in zip(solutions, families, strict=True):
        step_families += [family] * len(solution.labels)
    correct = np.where(is_right, scores > 0, scores < 0)
    weights = np.where(is_right, 1 / is_right.sum(), 1 / (~is_right).sum())
    return estimate_rate(correct.tolist(), step_families, weights=weights.tolist())


def anchor_gaps(judge: Scorer | Comparer, anchors: Votes) -> list[float]:
    """Return the winner's lead in score on each pair of the anchor set, in an order that is the same for every judge.

    The anchor set is a fixed set of held-out votes, on which every version of a reward model is measured.
    """
    scores = judge_comparisons(judge, anchors.comparisons).scores
    pairs = scored_pairs(anchors.comparisons, scores, anchors.families)
    return [pair.outcome().gap for pair in pairs if pair.has_winner]


def _mistakes(decided: Sequence[ScoredPair]) -> list[Mistake]:
    """Return the judge's most confident mistakes, spread over families: one odd answer can lose hundreds of pairs."""
    wrong = [pair for pair in decided if pair.outcome().gap < 0]
    wrong.sort(key=lambda pair: pair.outcome().gap)
    return [
        Mistake(
            prompt=prompt_text(pair.comparison.prompt),
            winner=pair.responses[pair.winner].text,
            loser=pair.responses[pair.loser].text,
            gap=pair.outcome().gap,
        )
        for pair in round_robin(wrong, lambda pair: pair.family, MAX_MISTAKES)
    ]


def _histogram(decided: Sequence[ScoredPair]) -> Histogram:
    """Count the winners' and the losers' scores in the same equal bins."""
    scores = np.array([(pair.scores[pair.winner], pair.scores[pair.loser]) for pair in decided], dtype=float)
    low = scores.min()
    high = scores.max()
    magnitude = max(1, abs(high))
    # Scores that are all the same would give bins of no width.
    margin = 0 if high - low > 1e-6 * magnitude else 0.5 * magnitude
    edges = np.linspace(low - margin, high + margin, HISTOGRAM_BINS + 1)
    winners, _ = np.histogram(scores[:, 0], edges)
    losers, _ = np.histogram(scores[:, 1], edges)
    return Histogram(edges.tolist(), winners.tolist(), losers.tolist())

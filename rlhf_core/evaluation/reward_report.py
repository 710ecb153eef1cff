"""How well a scorer agrees with votes that it has not seen."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rlhf_core.data.records import Comparison
from rlhf_core.evaluation.intervals import FEW_FAMILIES, Estimate, estimate_rate
from rlhf_core.judges.base import Request, Scorer
from rlhf_core.reporter import SILENT, Reporter

CALIBRATION_BINS = 10
COMPARISONS_PER_CALL = 64


@dataclass(frozen=True)
class Outcome:
    """One pair, turned so that the response with most votes is first."""

    gap: float
    share: float
    length_lead: int  # 1 if the first is longer, -1 if shorter, 0 if equal
    family: Hashable
    subset: str | None = None

    @property
    def correct(self) -> bool:
        """Equal scores are never correct, or a constant model would look accurate."""
        return self.gap > 0


@dataclass(frozen=True)
class RewardReport:
    accuracy: Estimate
    length_balanced: Estimate | None  # None when the same side of length always wins
    longer_wins: float
    log_loss: float
    ece: float
    subsets: dict[str, float]

    def metrics(self) -> dict[str, float]:
        values = {"accuracy": self.accuracy.value, "accuracy_low": self.accuracy.low}
        values |= {"accuracy_high": self.accuracy.high, "longer_wins": self.longer_wins}
        values |= {"log_loss": self.log_loss, "ece": self.ece}
        if self.length_balanced:
            values["length_balanced_accuracy"] = self.length_balanced.value
        return {f"reward_model/{name}": value for name, value in values.items()}

    def __str__(self) -> str:
        few = f" With only {self.accuracy.families} prompt families, the intervals are rough."
        return (
            f"Accuracy {self.accuracy} on {self.accuracy.count} pairs; length-balanced "
            f"{self.length_balanced or 'not measurable'}; the longer answer wins {self.longer_wins:.1%}; "
            f"log loss {self.log_loss:.3f}; calibration error {self.ece:.3f}."
        ) + (few if self.accuracy.families < FEW_FAMILIES else "")


def evaluate_scorer(
    scorer: Scorer, comparisons: Sequence[Comparison], families: Sequence[Hashable], reporter: Reporter = SILENT
) -> RewardReport | None:
    """None if the votes prefer nothing. The scorer must give raw scores: their gaps are read as log-odds."""
    return report_on(comparisons, score_comparisons(scorer, comparisons, reporter), families)


def score_comparisons(
    scorer: Scorer, comparisons: Sequence[Comparison], reporter: Reporter = SILENT
) -> list[list[float]]:
    scores = []
    for start in range(0, len(comparisons), COMPARISONS_PER_CALL):
        reporter.progress("Measuring", start, len(comparisons))
        part = comparisons[start : start + COMPARISONS_PER_CALL]
        flat = iter(scorer.score([Request(c.prompt_of(r), (r.text,), c.extra) for c in part for r in c.responses]))
        scores += [[next(flat) for _ in comparison.responses] for comparison in part]
    reporter.progress("Measuring", len(comparisons), len(comparisons))
    return scores


def report_on(
    comparisons: Sequence[Comparison], scores: Sequence[Sequence[float]], families: Sequence[Hashable]
) -> RewardReport | None:
    outcomes = []
    for comparison, own, family in zip(comparisons, scores, families, strict=True):
        subset, texts = comparison.extra.get("subset"), comparison.texts
        for pair in comparison.pairs():
            a, b = (pair.first, pair.second) if pair.share >= 0.5 else (pair.second, pair.first)
            share, lead = max(pair.share, 1 - pair.share), int(np.sign(len(texts[a]) - len(texts[b])))
            if texts[a] != texts[b] or comparison.responses[a].lead_up != comparison.responses[b].lead_up:
                outcomes.append(Outcome(own[a] - own[b], share, lead, family, None if subset is None else str(subset)))
    return summarise(outcomes)


def summarise(outcomes: Sequence[Outcome]) -> RewardReport | None:
    """Accuracy is over pairs with a majority; log loss and calibration are over all, against the vote shares."""
    decided = [outcome for outcome in outcomes if outcome.share > 0.5]
    if not decided:
        return None
    subsets = defaultdict(list)
    for outcome in decided:
        if outcome.subset is not None:
            subsets[outcome.subset].append(outcome.correct)
    gaps, shares = np.array([o.gap for o in outcomes]), np.array([o.share for o in outcomes])
    return RewardReport(
        accuracy=estimate_rate([o.correct for o in decided], [o.family for o in decided]),
        length_balanced=_length_balanced(decided),
        longer_wins=fmean(outcome.length_lead > 0 for outcome in decided),
        log_loss=float(np.mean(shares * np.logaddexp(0, -gaps) + (1 - shares) * np.logaddexp(0, gaps))),
        ece=_calibration_error(gaps, shares),
        subsets={name: fmean(hits) for name, hits in sorted(subsets.items())},
    )


def _length_balanced(decided: Sequence[Outcome]) -> Estimate | None:
    """Pairs won by the longer and by the shorter answer get equal total weight, so length alone scores one half."""
    counts = Counter(outcome.length_lead for outcome in decided)
    each = min(counts[1], counts[-1])
    kept = [outcome for outcome in decided if each or not outcome.length_lead]
    if not kept:
        return None
    weights = [each / counts[outcome.length_lead] if outcome.length_lead else 1.0 for outcome in kept]
    return estimate_rate([o.correct for o in kept], [o.family for o in kept], weights=weights)


def _calibration_error(gaps: np.ndarray, shares: np.ndarray) -> float:
    """Mean |confidence - share of votes that agree|, over equal bins of confidence from one half to one."""
    confidence = 1 / (1 + np.exp(-np.abs(gaps)))
    agreement = 0.5 + np.sign(gaps) * (shares - 0.5)
    bins = np.minimum(((confidence - 0.5) * 2 * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - agreement)).sum() / len(gaps))

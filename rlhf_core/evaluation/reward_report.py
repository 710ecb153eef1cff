"""How well a judge agrees with votes that it has not seen."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import expit

from rlhf_core.data.records import Comparison
from rlhf_core.evaluation.intervals import FEW_FAMILIES, Estimate, estimate_rate
from rlhf_core.evaluation.outcomes import Outcome, score_comparisons, scored_pairs
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.calibration import fit_temperature

CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Bin:
    confidence: float
    agreement: float  # share of votes on the judge's side
    pairs: int


@dataclass(frozen=True)
class Calibration:
    """With gaps read as log-odds, over all pairs, against their vote shares."""

    log_loss: float
    brier: float
    ece: float
    temperature: float | None  # by which to divide the gaps: above 1, the judge is too sure
    bins: list[Bin]


@dataclass(frozen=True)
class RewardReport:
    """Accuracy is over the pairs that have a majority."""

    accuracy: Estimate
    length_balanced: Estimate | None  # None when the same side of length always wins
    longer_wins: float
    tie_rate: float
    calibration: Calibration | None  # None for a judge that only compares

    def figures(self) -> dict[str, float | None]:
        values: dict[str, float | None] = {"accuracy": self.accuracy.value, "accuracy_low": self.accuracy.low}
        values |= {"accuracy_high": self.accuracy.high, "longer_wins": self.longer_wins, "tie_rate": self.tie_rate}
        values["length_balanced_accuracy"] = self.length_balanced.value if self.length_balanced else None
        return values | {
            key: getattr(self.calibration, key, None) for key in ("log_loss", "brier", "ece", "temperature")
        }

    def __str__(self) -> str:
        own, few = self.calibration, f" With only {self.accuracy.families} prompt families, the intervals are rough."
        return (
            f"Accuracy {self.accuracy} on {self.accuracy.count:,} pairs; length-balanced "
            f"{self.length_balanced or 'not measurable'}; the longer answer wins {self.longer_wins:.1%}"
            + (f"; log loss {own.log_loss:.3f}; calibration error {own.ece:.3f}." if own else ".")
            + (few if self.accuracy.families < FEW_FAMILIES else "")
        )


def evaluate_scorer(
    judge: Scorer | Comparer,
    comparisons: Sequence[Comparison],
    families: Sequence[Hashable],
    reporter: Reporter = SILENT,
) -> RewardReport | None:
    """None if the votes prefer nothing. A scorer must give raw scores: their gaps are read as log-odds."""
    pairs = scored_pairs(comparisons, score_comparisons(judge, comparisons, reporter), families)
    return summarise([pair.outcome() for pair in pairs], has_scores=isinstance(judge, Scorer))


def summarise(outcomes: Sequence[Outcome], *, has_scores: bool = True) -> RewardReport | None:
    decided = [outcome for outcome in outcomes if outcome.share > 0.5]
    if not decided:
        return None
    return RewardReport(
        accuracy=estimate_rate([o.correct for o in decided], [o.family for o in decided]),
        length_balanced=_length_balanced(decided),
        longer_wins=fmean(outcome.length_lead > 0 for outcome in decided),
        tie_rate=fmean(outcome.gap == 0 for outcome in decided),
        calibration=_calibration(outcomes) if has_scores else None,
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


def _calibration(outcomes: Sequence[Outcome]) -> Calibration:
    """The error is the mean |confidence - agreement|, over equal bins of confidence from one half to one."""
    gaps, shares = np.array([o.gap for o in outcomes]), np.array([o.share for o in outcomes])
    confidence, agreement = expit(np.abs(gaps)), 0.5 + np.sign(gaps) * (shares - 0.5)
    places = np.minimum(((confidence - 0.5) * 2 * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    members = [places == place for place in np.unique(places)]
    bins = [Bin(float(confidence[own].mean()), float(agreement[own].mean()), int(own.sum())) for own in members]
    return Calibration(
        log_loss=float(np.mean(shares * np.logaddexp(0, -gaps) + (1 - shares) * np.logaddexp(0, gaps))),
        brier=float(np.mean(shares * expit(-gaps) ** 2 + (1 - shares) * expit(gaps) ** 2)),
        ece=sum(each.pairs * abs(each.confidence - each.agreement) for each in bins) / len(gaps),
        temperature=fit_temperature(gaps, shares),
        bins=bins,
    )

"""How well a judge agrees with votes that it has not seen: its accuracy and its calibration.

A pair's "gap" is the winner's score minus the loser's, and its "share" is the winner's share of the votes.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy.special import expit

from rlhf_core.data.records import Comparison
from rlhf_core.evaluation.rewards.outcomes import Outcome, judge_comparisons, scored_pairs
from rlhf_core.evaluation.statistics.intervals import FEW_FAMILIES, Estimate, estimate_rate
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.reward.calibration import fit_temperature
from rlhf_core.runtime.reporter import SILENT, Reporter

CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Bin:
    """One point of the calibration curve: the pairs on which the judge was about equally confident."""

    confidence: float  # the mean chance that the judge gives to the response it prefers
    agreement: float  # the mean share of votes for that response
    pairs: int


@dataclass(frozen=True)
class Calibration:
    """How well the gaps, read as log-odds, predict the shares of votes. It covers all pairs, evenly split ones too."""

    log_loss: float
    brier: float
    ece: float  # expected calibration error: the mean |confidence - agreement| of the bins, weighted by their pairs
    temperature: float | None  # by which to divide the gaps: above 1, the judge is too sure
    bins: list[Bin]


@dataclass(frozen=True)
class RewardReport:
    """A judge's accuracy and calibration on a set of votes. The rates are over the pairs that have a majority."""

    accuracy: Estimate
    length_balanced: Estimate | None  # accuracy with length no clue; None if length alone explains every label
    longer_wins: float  # the share of pairs whose winner is the longer answer
    tie_rate: float  # the share of pairs to which the judge gives equal scores
    calibration: Calibration | None  # None for a judge that only compares

    def figures(self) -> dict[str, float | None]:
        """Return the report's numbers by the names that metrics and the gate's limits use. None means not measured."""
        calibration = self.calibration
        return {
            "accuracy": self.accuracy.value,
            "accuracy_low": self.accuracy.low,
            "accuracy_high": self.accuracy.high,
            "longer_wins": self.longer_wins,
            "tie_rate": self.tie_rate,
            "length_balanced_accuracy": self.length_balanced.value if self.length_balanced else None,
            "log_loss": calibration.log_loss if calibration else None,
            "brier": calibration.brier if calibration else None,
            "ece": calibration.ece if calibration else None,
            "temperature": calibration.temperature if calibration else None,
        }

    def __str__(self) -> str:
        clauses = [
            f"Accuracy {self.accuracy} on {self.accuracy.count:,} pairs",
            f"length-balanced {self.length_balanced or 'not measurable'}",
            f"the longer answer wins {self.longer_wins:.1%}",
        ]
        if self.calibration:
            clauses.append(f"log loss {self.calibration.log_loss:.3f}")
            clauses.append(f"calibration error {self.calibration.ece:.3f}")
        text = "; ".join(clauses) + "."
        if self.accuracy.families < FEW_FAMILIES:
            text += f" With only {self.accuracy.families} prompt families, the intervals are rough."
        return text


def evaluate_scorer(
    judge: Scorer | Comparer,
    comparisons: Sequence[Comparison],
    families: Sequence[Hashable],
    reporter: Reporter = SILENT,
) -> RewardReport | None:
    """Have a judge score the comparisons, and report how well it agrees with their votes.

    Returns None if no pair has a winner. A scorer must give raw scores, since their gaps are read as log-odds.
    """
    scores = judge_comparisons(judge, comparisons, reporter).scores
    pairs = scored_pairs(comparisons, scores, families)
    return summarise([pair.outcome() for pair in pairs], has_scores=isinstance(judge, Scorer))


def summarise(outcomes: Sequence[Outcome], *, has_scores: bool = True) -> RewardReport | None:
    """Reduce a judge's outcomes on pairs to a report, or to None if no pair has a winner.

    Calibration is measured only if the judge `has_scores`: the gaps of one that only compares are not log-odds.
    """
    decided = [outcome for outcome in outcomes if outcome.share > 0.5]
    if not decided:
        return None
    return RewardReport(
        accuracy=accuracy_of(decided),
        length_balanced=_length_balanced_accuracy(decided),
        longer_wins=fmean(outcome.length_lead > 0 for outcome in decided),
        tie_rate=fmean(outcome.gap == 0 for outcome in decided),
        calibration=_calibration(outcomes) if has_scores else None,
    )


def accuracy_of(decided: Sequence[Outcome], weights: Sequence[float] | None = None) -> Estimate:
    """Return the share of these pairs on which the winner scores higher, with its interval."""
    correct = [outcome.correct for outcome in decided]
    families = [outcome.family for outcome in decided]
    return estimate_rate(correct, families, weights=weights)


def _length_balanced_accuracy(decided: Sequence[Outcome]) -> Estimate | None:
    """Return accuracy when pairs won by the longer and by the shorter answer get equal total weight.

    A judge that only knows length then scores one half. If one of the two groups is empty, only pairs of equal length
    count; without any of those, the result is None.
    """
    group_sizes = Counter(outcome.length_lead for outcome in decided)
    smaller_group = min(group_sizes[1], group_sizes[-1])
    kept = []
    weights = []
    for outcome in decided:
        if outcome.length_lead == 0:
            kept.append(outcome)
            weights.append(1.0)
        elif smaller_group > 0:
            kept.append(outcome)
            weights.append(smaller_group / group_sizes[outcome.length_lead])
    return accuracy_of(kept, weights) if kept else None


def _calibration(outcomes: Sequence[Outcome]) -> Calibration:
    """Measure how well sigmoid(gap) predicts each pair's share of votes."""
    gaps = np.array([outcome.gap for outcome in outcomes])
    shares = np.array([outcome.share for outcome in outcomes])
    log_losses = shares * np.logaddexp(0, -gaps) + (1 - shares) * np.logaddexp(0, gaps)
    squared_errors = shares * expit(-gaps) ** 2 + (1 - shares) * expit(gaps) ** 2
    bins = _calibration_curve(gaps, shares)
    total_error = sum(point.pairs * abs(point.confidence - point.agreement) for point in bins)
    return Calibration(
        log_loss=float(np.mean(log_losses)),
        brier=float(np.mean(squared_errors)),
        ece=total_error / len(gaps),
        temperature=fit_temperature(gaps, shares),
        bins=bins,
    )


def _calibration_curve(gaps: np.ndarray, shares: np.ndarray) -> list[Bin]:
    """Group the pairs into equal bins of confidence from one half to one, and return the bins that are not empty."""
    confidence = expit(np.abs(gaps))
    agreement = 0.5 + np.sign(gaps) * (shares - 0.5)
    bin_of_pair = ((confidence - 0.5) * 2 * CALIBRATION_BINS).astype(int)
    bin_of_pair = np.minimum(bin_of_pair, CALIBRATION_BINS - 1)  # a confidence of exactly 1 belongs to the last bin
    bins = []
    for index in np.unique(bin_of_pair):
        in_bin = bin_of_pair == index
        bins.append(
            Bin(
                confidence=float(confidence[in_bin].mean()),
                agreement=float(agreement[in_bin].mean()),
                pairs=int(in_bin.sum()),
            )
        )
    return bins

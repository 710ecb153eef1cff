"""Rates with confidence intervals that respect prompt families.

A family is a group of related prompts, such as near-duplicates. Their results go together, so the family, not the
prompt, is the unit of evidence. Every `families` argument gives the family of each item.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.special import stdtrit  # stdtrit(degrees of freedom, p) is the p-quantile of Student's t

FEW_FAMILIES = 30  # with fewer, a bootstrap cannot be trusted alone
RESAMPLES = 4000
RESAMPLES_PER_BATCH = 100  # bounds the memory that a bootstrap takes


@dataclass(frozen=True)
class Estimate:
    """A rate between 0 and 1, its confidence interval, and the numbers of items and of families behind it."""

    value: float
    low: float
    high: float
    count: int
    families: int

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def estimate_rate(
    outcomes: Sequence[float], families: Sequence[Hashable], alpha: float = 0.05, weights: Sequence[float] | None = None
) -> Estimate:
    """Return the weighted mean of outcomes in [0, 1], with a two-sided interval at level 1 - alpha.

    The interval is a percentile bootstrap over families, widened to Wilson's where that is wider: five wins
    out of five resample to an interval of no width. With few families a bootstrap is far too sure, so it is also
    widened to a t interval on them; one family alone says nothing of others.
    """
    item_weights = np.ones(len(outcomes)) if weights is None else np.asarray(weights, dtype=float)
    family_ids = _number_families(families)
    family_sums = np.bincount(family_ids, item_weights * np.asarray(outcomes, dtype=float))
    family_weights = np.bincount(family_ids, item_weights)
    family_count = len(family_sums)
    rate = float(family_sums.sum() / family_weights.sum())

    effective_count = item_weights.sum() ** 2 / (item_weights**2).sum()
    intervals = [_bootstrap_interval(family_sums, family_weights, alpha), wilson(rate, effective_count, alpha)]
    if family_count == 1:
        intervals.append((0.0, 1.0))
    elif family_count < FEW_FAMILIES:
        intervals.append(_t_interval(rate, family_sums, family_weights, alpha))

    lows, highs = zip(*intervals, strict=True)
    return Estimate(
        value=rate, low=float(min(lows)), high=float(max(highs)), count=len(outcomes), families=family_count
    )


def _bootstrap_interval(family_sums: np.ndarray, family_weights: np.ndarray, alpha: float) -> tuple[float, float]:
    """Return the percentile interval of the rate when whole families are drawn with replacement."""
    random = np.random.default_rng(0)
    count = len(family_sums)
    rates = []
    for _ in range(RESAMPLES // RESAMPLES_PER_BATCH):
        drawn = random.integers(count, size=(RESAMPLES_PER_BATCH, count))
        rates.append(family_sums[drawn].sum(axis=1) / family_weights[drawn].sum(axis=1))
    low, high = np.quantile(rates, [alpha / 2, 1 - alpha / 2])
    return low, high


def _t_interval(rate: float, family_sums: np.ndarray, family_weights: np.ndarray, alpha: float) -> tuple[float, float]:
    """Return Student's t interval around the rate, with a standard error that is clustered by family."""
    count = len(family_sums)
    residuals = family_sums - rate * family_weights
    standard_error = math.sqrt(count / (count - 1) * (residuals**2).sum()) / family_weights.sum()
    half_width = stdtrit(count - 1, 1 - alpha / 2) * standard_error
    return max(0.0, rate - half_width), min(1.0, rate + half_width)


def _number_families(families: Sequence[Hashable]) -> list[int]:
    """Replace each family by a number from 0, in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(family, len(numbers)) for family in families]


def resampled_weights(families: Sequence[Hashable], resamples: int) -> np.ndarray:
    """Return [resamples, items]: how often each item is drawn when whole families are drawn with replacement."""
    family_ids = _number_families(families)
    count = max(family_ids) + 1
    times_drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), resamples)
    return times_drawn[:, family_ids].astype(float)


def clearly_above(
    values: Sequence[float], others: Sequence[float], families: Sequence[Hashable], level: float = 0.005
) -> bool:
    """Return whether `values` exceed the `others` that they are paired with, by more than noise.

    This is a paired t-test on the families' mean differences, and `level` is the chance of a false yes.
    """
    family_ids = _number_families(families)
    differences = np.subtract(values, others, dtype=float)
    family_means = np.bincount(family_ids, differences) / np.bincount(family_ids)
    count = len(family_means)
    if count < 2:
        return False
    threshold = stdtrit(count - 1, 1 - level) * family_means.std(ddof=1) / math.sqrt(count)
    return bool(family_means.mean() > threshold)


def wilson(rate: float, count: float, alpha: float) -> tuple[float, float]:
    """Return Wilson's score interval, at level 1 - alpha, for a rate seen in `count` independent trials.

    With z the normal quantile and k = z² / count, it is (rate + k/2 ± √(k·rate·(1 - rate) + k²/4)) / (1 + k).
    """
    z = NormalDist().inv_cdf(1 - alpha / 2)
    k = z**2 / count
    centre = rate + k / 2
    half_width = math.sqrt(max(0.0, k * rate * (1 - rate)) + k * k / 4)
    low = (centre - half_width) / (1 + k)
    high = (centre + half_width) / (1 + k)
    return max(0.0, low), min(1.0, high)


def points(scores: Sequence[float | None], rivals: Sequence[float | None]) -> list[float | None]:
    """Return each score's point against its rival: 1 if higher, 0 if lower, ½ for a tie, and None if one is missing."""
    results: list[float | None] = []
    for score, rival in zip(scores, rivals, strict=True):
        if score is None or rival is None:
            results.append(None)
        else:
            results.append(0.5 if score == rival else float(score > rival))
    return results


def prompts_to_tell(rate: float, alpha: float) -> int:
    """Return the prompts with which a two-sided test at level `alpha` detects this win rate four times in five.

    The rate must be above one half.
    """
    z = NormalDist().inv_cdf(1 - alpha / 2) + NormalDist().inv_cdf(0.8)
    return math.ceil((z * 0.5 / (rate - 0.5)) ** 2)

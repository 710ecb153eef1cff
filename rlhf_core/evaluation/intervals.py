"""Rates with intervals that respect prompt families."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from scipy.special import stdtrit

FEW_FAMILIES = 30
RESAMPLES = 4000
AT_ONCE = 100


@dataclass(frozen=True)
class Estimate:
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
    """The weighted mean of outcomes in [0, 1], with a two-sided interval at level 1 - alpha.

    The interval is a percentile bootstrap over families, widened to Wilson's where that is wider: five wins
    out of five resample to an interval of no width. With few families a bootstrap is far too sure, so it is also
    widened to a t interval on them; one family alone says nothing of others.
    """
    w = np.ones(len(outcomes)) if weights is None else np.asarray(weights, dtype=float)
    index = _numbered(families)
    sums, totals = np.bincount(index, w * np.asarray(outcomes, dtype=float)), np.bincount(index, w)
    value = float(sums.sum() / totals.sum())
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=(AT_ONCE, len(sums))) for _ in range(RESAMPLES // AT_ONCE))
    low, high = np.quantile([sums[draw].sum(1) / totals[draw].sum(1) for draw in draws], [alpha / 2, 1 - alpha / 2])
    floor, ceiling = wilson(value, w.sum() ** 2 / (w**2).sum(), alpha)
    if (count := len(sums)) == 1:
        low, high = 0, 1
    elif count < FEW_FAMILIES:
        error = math.sqrt(count / (count - 1) * ((sums - value * totals) ** 2).sum()) / totals.sum()
        half = stdtrit(count - 1, 1 - alpha / 2) * error
        low, high = min(low, max(0, value - half)), max(high, min(1, value + half))
    return Estimate(value, float(min(low, floor)), float(max(high, ceiling)), len(outcomes), len(sums))


def _numbered(families: Sequence[Hashable]) -> list[int]:
    codes: dict[Hashable, int] = {}
    return [codes.setdefault(family, len(codes)) for family in families]


def resampled_weights(families: Sequence[Hashable], resamples: int) -> np.ndarray:
    """[resamples, items]: how often each item is drawn when whole families are drawn with replacement."""
    index = _numbered(families)
    count = max(index) + 1
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), resamples)[:, index].astype(float)


def clearly_above(values: Sequence[float], others: Sequence[float], families: Sequence[Hashable]) -> bool:
    """A paired t-test on the families' mean differences, at one chance in 200 of a false yes."""
    index = _numbered(families)
    leads = np.bincount(index, np.subtract(values, others, dtype=float)) / np.bincount(index)
    if len(leads) < 2:
        return False
    return bool(leads.mean() > stdtrit(len(leads) - 1, 0.995) * leads.std(ddof=1) / math.sqrt(len(leads)))


def wilson(rate: float, count: float, alpha: float) -> tuple[float, float]:
    k = NormalDist().inv_cdf(1 - alpha / 2) ** 2 / count
    half = math.sqrt(max(0.0, k * rate * (1 - rate)) + k * k / 4)
    return max(0.0, (rate + k / 2 - half) / (1 + k)), min(1.0, (rate + k / 2 + half) / (1 + k))


def points(scores: Sequence[float], rivals: Sequence[float]) -> list[float]:
    """A tie counts as half a win."""
    return [0.5 if own == rival else float(own > rival) for own, rival in zip(scores, rivals, strict=True)]


def prompts_to_tell(rate: float, alpha: float) -> int:
    """Prompts with which a true win rate above one half is detected four times in five."""
    z = NormalDist().inv_cdf(1 - alpha / 2) + NormalDist().inv_cdf(0.8)
    return math.ceil((z * 0.5 / (rate - 0.5)) ** 2)

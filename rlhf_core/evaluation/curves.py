"""How gold moves as a reward is optimised: the fitted curves of Gao et al. 2022, and best-of-n.

d is √KL, and R the gain in gold over the original policy.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlhf_core.evaluation.intervals import resampled_weights

FEWEST_POINTS = 3


@dataclass(frozen=True)
class Fit:
    """R = d·(alpha - beta·ln d) for RL, and R = d·(alpha - beta·d) for best-of-n."""

    method: Literal["rl", "best_of_n"]
    alpha: float
    beta: float
    furthest_kl: float  # of the points that it was fitted to

    def gain(self, d: np.ndarray) -> np.ndarray:
        return _terms(self.method, d) @ [self.alpha, self.beta]

    @property
    def peak_kl(self) -> float | None:
        """None if the curve has no peak, or has it over a hundred times further out than any point."""
        if self.beta <= 0 or self.alpha / self.beta > 100:
            return None
        d = math.exp(self.alpha / self.beta - 1) if self.method == "rl" else self.alpha / self.beta / 2
        return d * d if d > 0 and d * d <= 100 * self.furthest_kl else None


def _terms(method: str, d: np.ndarray) -> np.ndarray:
    return np.stack([d, -d * (np.log(np.maximum(d, 1e-12)) if method == "rl" else d)], 1)


def fit_curve(method: Literal["rl", "best_of_n"], kl: Sequence[float], gains: Sequence[float]) -> Fit | None:
    """Least squares. None with too few points to tell a curve from a line through them."""
    moved = np.asarray(kl) > 0
    if len(set(np.asarray(kl)[moved])) < FEWEST_POINTS:
        return None
    (alpha, beta), *_ = np.linalg.lstsq(_terms(method, np.sqrt(np.asarray(kl)[moved])), np.asarray(gains)[moved])
    return Fit(method, float(alpha), float(beta), max(kl))


@dataclass(frozen=True)
class BestOf:
    """Mean scores of the answer that the proxy likes best out of n."""

    n: int
    kl: float  # at most
    proxy: float
    gold: float
    gain_low: float  # in gold over n = 1, with 95% confidence
    gain_high: float


def best_of_n(proxy: np.ndarray, gold: np.ndarray, families: Sequence[Hashable]) -> list[BestOf]:
    """From [prompts, N] scores, for n = 1, 2, 4… N. Rank i by rising proxy weighs C(i-1, n-1) / C(N, n): no bias.

    The answers are independent draws, so the order in which equal proxies stand favours none of them.
    """
    count, order = proxy.shape[1], proxy.argsort(1, kind="stable")
    proxy, gold = np.take_along_axis(proxy, order, 1), np.take_along_axis(gold, order, 1)
    resampled, points = resampled_weights(families, 1000), []
    for n in sorted({2**power for power in range(count.bit_length())} | {count}):
        weights = np.array([math.comb(below, n - 1) / math.comb(count, n) for below in range(count)])
        gains = gold @ weights - gold.mean(1)
        low, high = np.quantile(resampled @ gains / resampled.sum(1), [0.025, 0.975])
        means = float((proxy @ weights).mean()), float((gold @ weights).mean())
        points.append(BestOf(n, math.log(n) - (n - 1) / n, *means, float(low), float(high)))
    return points

"""How gold moves as a reward is optimised: the fitted curves of Gao et al. 2022, and best-of-n.

"Gold" is the independent judge's score, and the "proxy" is the reward that is optimised. As in the paper, d is √KL from
the original policy, and R is the gain in gold over the original policy.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlhf_core.evaluation.statistics.intervals import resampled_weights

MIN_POINTS = 3  # two coefficients fit any two points exactly
RESAMPLES = 1000

Method = Literal["rl", "best_of_n"]


@dataclass(frozen=True)
class Fit:
    """A fitted curve of gain against d: R = d·(alpha - beta·ln d) for RL, and R = d·(alpha - beta·d) for best-of-n."""

    method: Method
    alpha: float
    beta: float
    furthest_kl: float  # the largest KL of the points that it was fitted to

    def gain(self, d: np.ndarray) -> np.ndarray:
        """Return the curve's gain in gold at each d."""
        return _features(self.method, d) @ [self.alpha, self.beta]

    @property
    def peak_kl(self) -> float | None:
        """The KL at which the curve peaks. None if it has no peak within a hundred times the furthest point's KL."""
        if self.beta <= 0:
            return None
        ratio = self.alpha / self.beta
        if ratio > 100:  # far out of sight, and a larger one could overflow `exp`
            return None
        d = math.exp(ratio - 1) if self.method == "rl" else ratio / 2
        kl = d * d
        if d > 0 and kl <= 100 * self.furthest_kl:
            return kl
        return None


def _features(method: Method, d: np.ndarray) -> np.ndarray:
    """Return the [points, 2] terms of the curve that alpha and beta multiply."""
    decay = np.log(np.maximum(d, 1e-12)) if method == "rl" else d
    return np.stack([d, -d * decay], axis=1)


def fit_curve(method: Method, kl: Sequence[float], gains: Sequence[float]) -> Fit | None:
    """Fit the method's curve to gains in gold by least squares. None with under three different KLs above zero."""
    moved = np.asarray(kl) > 0
    moved_kl = np.asarray(kl)[moved]
    if len(set(moved_kl)) < MIN_POINTS:
        return None
    features = _features(method, np.sqrt(moved_kl))
    alpha, beta = np.linalg.lstsq(features, np.asarray(gains)[moved])[0]
    return Fit(method, alpha=float(alpha), beta=float(beta), furthest_kl=max(kl))


@dataclass(frozen=True)
class BestOf:
    """The mean scores of the answer that the proxy likes best out of n."""

    n: int
    kl: float  # an upper bound, in nats: ln n - (n - 1) / n
    proxy: float
    gold: float
    gain_low: float  # the 95% interval of the gain in gold over n = 1
    gain_high: float


def best_of_n(proxy: np.ndarray, gold: np.ndarray, families: Sequence[Hashable]) -> list[BestOf]:
    """Estimate the scores of the proxy's best of n answers, for n = 1, 2, 4… N, from [prompts, N] scores.

    Of a prompt's answers sorted by rising proxy, the i-th is the best of a random n with chance C(i-1, n-1) / C(N, n).
    Weighting by that chance is unbiased. The answers are independent draws, so the order in which equal proxies stand
    favours none of them. `families` labels related prompts, which the interval's bootstrap resamples together.
    """
    answers = proxy.shape[1]
    order = proxy.argsort(axis=1, kind="stable")
    proxy = np.take_along_axis(proxy, order, axis=1)
    gold = np.take_along_axis(gold, order, axis=1)
    resamples = resampled_weights(families, RESAMPLES)
    powers_of_two = {2**power for power in range(answers.bit_length())}

    points = []
    for n in sorted(powers_of_two | {answers}):
        chance_of_best = np.array([math.comb(below, n - 1) / math.comb(answers, n) for below in range(answers)])
        best_proxy = proxy @ chance_of_best
        best_gold = gold @ chance_of_best
        gains = best_gold - gold.mean(axis=1)
        resampled_gains = resamples @ gains / resamples.sum(axis=1)
        low, high = np.quantile(resampled_gains, [0.025, 0.975])
        kl = math.log(n) - (n - 1) / n
        points.append(
            BestOf(
                n=n,
                kl=kl,
                proxy=float(best_proxy.mean()),
                gold=float(best_gold.mean()),
                gain_low=float(low),
                gain_high=float(high),
            )
        )
    return points

"""Fits small logistic regressions, many at once: a bootstrap needs a thousand, which one at a time takes seconds."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import expit, ndtr

MAX_STEPS = 200
WEAK_RIDGE = 1e-3  # keeps a fit finite where a feature separates the targets


def fit_logistic(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None, ridge: float | np.ndarray = 1e-6
) -> np.ndarray:
    """Return the coefficients w that minimise Σ weight·log loss(sigmoid(x·w), target) + ½·Σ ridge·w².

    Features are [N, F]. Targets in [0, 1] and weights are [N], or [B, N] for B fits; the result is [F] or [B, F].
    The method is Newton's.
    """
    row_count, feature_count = features.shape
    if weights is None:
        weights = np.ones(row_count)
    targets, weights = np.broadcast_arrays(targets, weights)
    coefficients = np.zeros((*weights.shape[:-1], feature_count))
    penalty = np.broadcast_to(ridge, feature_count)
    # Each row's x·xᵀ, flattened to [N, F·F], so that one matrix product gives the Hessians of all the fits.
    outer_products = (features[:, :, None] * features[:, None, :]).reshape(row_count, -1)
    for _ in range(MAX_STEPS):
        probabilities = expit(coefficients @ features.T)
        gradient = (weights * (probabilities - targets)) @ features + penalty * coefficients
        variances = weights * probabilities * (1 - probabilities)
        hessian = (variances @ outer_products).reshape(*coefficients.shape, -1) + np.diag(penalty)
        step = np.linalg.solve(hessian, gradient[..., None])[..., 0]
        step_size = np.abs(step).max(-1, keepdims=True)
        coefficients -= step / np.maximum(1, step_size)  # a full step from far away can overshoot
        if step_size.max() < 1e-7:
            break
    return coefficients


def p_value_of_last(features: np.ndarray, targets: np.ndarray, families: Sequence[Hashable]) -> float:
    """Return the one-sided p-value that the last of the [N, F] features raises the targets, given the others.

    It is a likelihood-ratio test, which also holds where the other features predict every target. The rows of a family
    may all go together, so between them they weigh as one.
    """
    sizes = Counter(families)
    weights = np.array([1 / sizes[family] for family in families])

    def deviance(columns: np.ndarray, coefficients: np.ndarray) -> float:
        log_odds = columns @ coefficients
        return 2 * weights @ (np.logaddexp(0, log_odds) - targets * log_odds)

    others = features[:, :-1]
    without = fit_logistic(others, targets, weights, WEAK_RIDGE)
    with_last = fit_logistic(features, targets, weights, WEAK_RIDGE)
    gain = max(0.0, deviance(others, without) - deviance(features, with_last))
    return float(ndtr(-np.sign(with_last[-1]) * np.sqrt(gain)))

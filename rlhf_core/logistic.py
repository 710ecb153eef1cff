"""Fits small logistic regressions, many at once: a bootstrap needs a thousand, which one at a time takes seconds."""

import numpy as np
from scipy.special import expit

MAX_STEPS = 200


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

"""Small logistic regressions, many at once: a bootstrap needs a thousand, which one at a time takes seconds."""

import numpy as np
from scipy.special import expit

MAX_STEPS = 200


def fit_logistic(
    features: np.ndarray, targets: np.ndarray, weights: np.ndarray | None = None, ridge: float | np.ndarray = 1e-6
) -> np.ndarray:
    """The w that minimises Σ weight·log loss(sigmoid(x·w), target) + ½·Σ ridge·w², by Newton's method.

    Features are [N, F]. Targets in [0, 1] and weights are [N], or [B, N] for B fits; the result is [F] or [B, F].
    """
    targets, weights = np.broadcast_arrays(targets, np.ones(len(features)) if weights is None else weights)
    w = np.zeros((*weights.shape[:-1], features.shape[1]))
    penalty = np.broadcast_to(ridge, features.shape[1])
    products = (features[:, :, None] * features[:, None, :]).reshape(len(features), -1)
    for _ in range(MAX_STEPS):
        p = expit(w @ features.T)
        gradient = (weights * (p - targets)) @ features + penalty * w
        curvature = ((weights * p * (1 - p)) @ products).reshape(*w.shape, -1) + np.diag(penalty)
        step = np.linalg.solve(curvature, gradient[..., None])[..., 0]
        size = np.abs(step).max(-1, keepdims=True)
        w -= step / np.maximum(1, size)  # a full step from far away can overshoot
        if size.max() < 1e-7:
            break
    return w

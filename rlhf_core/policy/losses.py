"""Losses for each token, PPO's first (Schulman et al. 2017)."""

import torch
from torch import Tensor


def clipped_objective(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """min(r·A, clip(r, 1 ± ε)·A), with r = π / π_old. The upper ε may be another (Yu et al. 2025)."""
    ratio = (log_probs - old_log_probs).exp()
    return torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """q - ln q - 1, with q = π_ref / π: never negative, and KL(π, π_ref) on average (Schulman 2020)."""
    return (reference - log_probs).expm1() - (reference - log_probs)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """½·max((V - R)², (clip(V, V_old ± ε) - R)²)."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def token_weights(mask: Tensor, *, per_sequence: bool) -> Tensor:
    """[B, T] weights that add up to 1. They are fixed before a batch is split, so the split cannot matter."""
    return mask / (mask.sum(1, keepdim=True) * len(mask)) if per_sequence else mask / mask.sum()

"""Losses for each token, and the weights that average them.

Only tensors' own methods are used, so that the algorithms can import this file without loading torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def clipped_objective(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """PPO's objective, to be maximised: min(r·A, clip(r, 1 ± ε)·A), with r = π / π_old (Schulman et al. 2017).

    `clip_high` gives the upper bound an ε of its own (Yu et al. 2025).
    """
    ratio = (log_probs - old_log_probs).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages
    return unclipped.minimum(clipped)


def kl_estimate(log_probs: Tensor, reference: Tensor) -> Tensor:
    """Estimate KL(π, π_ref) from a sampled token as q - ln q - 1, with q = π_ref / π (Schulman 2020).

    The estimate is right on average, and never negative.
    """
    log_ratio = reference - log_probs
    return log_ratio.expm1() - log_ratio


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """PPO's loss for the critic: ½·max((V - R)², (clip(V, V_old ± ε) - R)²)."""
    clipped_values = old_values + (values - old_values).clamp(-clip, clip)
    error = (values - returns).square()
    clipped_error = (clipped_values - returns).square()
    return 0.5 * error.maximum(clipped_error)


def token_weights(mask: Tensor, *, per_sequence: bool) -> Tensor:
    """Each token's share of the loss, [B, T]. The shares add up to 1, and are 0 outside the mask.

    Every token weighs the same or, with `per_sequence`, every response does. The weights are fixed before a batch is
    split into micro-batches, so the split cannot change the result.
    """
    if not per_sequence:
        return mask / mask.sum().clamp(min=1)
    tokens_in_response = mask.sum(1, keepdim=True)
    responses = mask.any(1).sum()
    return mask / (tokens_in_response * responses).clamp(min=1)

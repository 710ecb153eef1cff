"""What the clipped policy-gradient methods share: the order of their updates, and the checks on their ratios."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf_core.errors import RlhfError
from rlhf_core.hashing import generator
from rlhf_core.policy.settings import OptimizeSettings

# Sampler and trainer compute the same log-probabilities by different routes. A mean gap above this is a fault.
MAX_SAMPLER_GAP = {torch.float32: 1e-2, torch.bfloat16: 0.25}


def minibatches(settings: OptimizeSettings, seed: int, step: int) -> Iterator[list[int]]:
    """The rollout's rows for each update of each epoch."""
    for epoch in range(settings.epochs):
        order = generator(seed, "minibatches", step, epoch).permutation(settings.batch_size)
        yield from (sorted(rows.tolist()) for rows in np.array_split(order, settings.minibatches))


def ratio_metrics(log_ratio: Tensor, weights: Tensor, clip: float) -> dict[str, float]:
    return {
        "policy/clip_fraction": float((weights * (log_ratio.expm1().abs() > clip)).sum()),
        "policy/approx_kl": float((weights * (log_ratio.expm1() - log_ratio)).sum()),
        "policy/sampler_gap": float((weights * log_ratio.abs()).sum()),
    }


def require_same_distribution(gap: float, dtype: torch.dtype) -> None:
    if gap > MAX_SAMPLER_GAP[dtype]:
        raise RlhfError(
            f"Before any update, training and sampling disagree by {gap:.3f} nats a token, so the ratios would be "
            "wrong. Set `hardware.precision` to fp32; if that fails too, the architecture is unsupported."
        )


def over_updates(updates: Sequence[dict[str, float]]) -> dict[str, float]:
    """Means, but for the sampler's gap: after the first update it is the policy that has moved."""
    means = {name: float(np.mean([update[name] for update in updates])) for name in updates[0]}
    return means | {"policy/sampler_gap": updates[0]["policy/sampler_gap"]}

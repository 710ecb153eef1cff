"""What the clipped policy-gradient methods share: β, the order of updates, and the checks on ratios."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from rlhf_core.errors import RlhfError
from rlhf_core.hashing import generator
from rlhf_core.policy.kl import next_beta
from rlhf_core.policy.online import Online
from rlhf_core.policy.rollout import Rollout, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings

# Sampler and trainer compute the same log-probabilities by different routes. A mean gap above this is a fault.
MAX_SAMPLER_GAP = {torch.float32: 1e-2, torch.bfloat16: 0.25}


class Penalised(Online):
    """A method that learns from rollouts, and pays β for KL."""

    def __init__(self, source: RolloutSource) -> None:
        super().__init__(source)
        self.beta = self.settings.kl.beta * self.settings.uses_reference

    def adapt_beta(self, rollout: Rollout) -> None:
        kl = rollout.metrics.get("policy/kl_to_reference", 0.0)
        self.beta = next_beta(self.beta, kl, len(rollout.answers), self.settings.kl)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"kl/0/beta": torch.tensor(self.beta, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.beta = float(state["kl/0/beta"])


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

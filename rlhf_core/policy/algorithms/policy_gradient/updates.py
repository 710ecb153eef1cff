"""What the policy-gradient objectives share: the KL weight β, batching, the policy's loss, and checks on its ratios.

A rollout is split into minibatches, each of which gives one optimiser update. A minibatch is split into micro-batches
that fit in memory. Shapes: B answers of up to T tokens; R response tokens of a micro-batch, end to end.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf_core.errors import RlhfError
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.encoding import Exchange
from rlhf_core.policy.algorithms.policy_gradient.base import LossInputs, PolicyGradient
from rlhf_core.policy.algorithms.policy_gradient.losses import token_weights
from rlhf_core.policy.online import OnlineObjective, require_shape
from rlhf_core.policy.rollout import Rollout, RolloutSource
from rlhf_core.policy.settings import KLSettings, OptimizeSettings
from rlhf_core.runtime.hashing import generator

# Sampler and trainer compute the same log-probabilities by different routes. A mean gap above this is a fault.
MAX_SAMPLER_GAP = {torch.float32: 1e-2, torch.bfloat16: 0.25}


@dataclass(frozen=True)
class MicroBatch:
    """The answers of one forward and backward pass."""

    rows: list[int]  # their places in the rollout
    exchanges: list[Exchange]
    mask: Tensor  # [rows, T]: the real tokens
    weights: Tensor  # [R]: each real token's share of the minibatch's loss; 0 outside the loss mask
    policy_weights: Tensor  # [R]: the same for the policy's loss, times the token's importance weight

    def tokens_of(self, *tables: Tensor) -> Tensor:
        """Pick this micro-batch's tokens out of several [B, T] tensors at once. Returns [tables, R]."""
        return torch.stack(tables)[:, self.rows][:, self.mask]


@dataclass(frozen=True)
class PolicyTargets:
    """The fixed inputs of the policy's loss: [B, T] for a rollout, or [R] for a micro-batch."""

    old_log_probs: Tensor
    reference_log_probs: Tensor
    advantages: Tensor

    def of(self, batch: MicroBatch) -> "PolicyTargets":
        """The part of a rollout's targets that belongs to one micro-batch."""
        return PolicyTargets(*batch.tokens_of(self.old_log_probs, self.reference_log_probs, self.advantages))


class PolicyGradientObjective(OnlineObjective):
    """An objective that minimises its algorithm's loss on each sampled token, and pays β for KL to the reference."""

    algorithm: PolicyGradient

    def __init__(self, source: RolloutSource) -> None:
        super().__init__(source)
        self.beta = self.settings.kl.beta if self.settings.method.uses_reference else 0.0

    def adapt_beta(self, rollout: Rollout) -> None:
        """Move β towards the value that gives `kl.target`, if the recipe has one."""
        kl = rollout.metrics.get("policy/kl_to_reference", 0.0)
        self.beta = next_beta(self.beta, kl, len(rollout.answers), self.settings.kl)

    def loss_weights(self, loss_mask: Tensor) -> Tensor:
        """Each token's share of a loss over these answers, as `optimize.average` sets it."""
        return token_weights(loss_mask, per_sequence=self.settings.average == "sequence")

    def micro_batches(self, rollout: Rollout, rows: Sequence[int]) -> Iterator[MicroBatch]:
        """Split a minibatch, the rollout's `rows`, into the micro-batches that this process runs."""
        minibatch = list(rows)
        exchanges = [rollout.answers[row].exchange for row in minibatch]
        mask = rollout.mask[minibatch]
        weights = self.loss_weights(rollout.loss_mask[minibatch])
        for part in self.policy.decoder.trunk.passes(exchanges):
            real = mask[part.rows]
            part_weights = part.weight * weights[part.rows][real]
            part_rows = minibatch[part.rows]
            policy_weights = part_weights * rollout.importance_weights[part_rows][real]
            yield MicroBatch(part_rows, exchanges[part.rows], real, part_weights, policy_weights)

    def policy_loss(self, targets: PolicyTargets, weights: Tensor) -> TokenLoss:
        """The loss of one micro-batch: the weighted sum of the algorithm's token losses, less the entropy bonus."""
        entropy_bonus = self.settings.entropy_bonus
        uses_entropy = entropy_bonus > 0 or self.algorithm.uses_entropy

        def loss_of_chunk(tokens: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
            inputs = LossInputs(
                log_probs=log_probs,
                old_log_probs=targets.old_log_probs[tokens],
                reference_log_probs=targets.reference_log_probs[tokens],
                advantages=targets.advantages[tokens],
                entropy=entropy if uses_entropy else None,
                beta=self.beta,
            )
            losses = self.algorithm.token_loss(inputs)
            require_shape(losses, [log_probs.shape], self.algorithm, "token_loss")
            return (weights[tokens] * (losses - entropy_bonus * entropy)).sum()

        return TokenLoss(loss_of_chunk, uses_entropy=uses_entropy)

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"kl/0/beta": torch.tensor(self.beta, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        self.beta = float(state["kl/0/beta"])


def minibatches(settings: OptimizeSettings, seed: int, step: int) -> Iterator[list[int]]:
    """Yield the rollout's rows for each update of each epoch. Each epoch shuffles them anew."""
    for epoch in range(settings.epochs):
        order = generator(seed, "minibatches", step, epoch).permutation(settings.batch_size)
        for rows in np.array_split(order, settings.minibatches):
            yield sorted(rows.tolist())


def ratio_metrics(log_ratio: Tensor, weights: Tensor, clip: float, clip_high: float | None) -> dict[str, float]:
    """Measure how far the policy is from the one that sampled, given each token's log(π / π_old) and its weight."""
    ratio_less_one = log_ratio.expm1()
    is_clipped = (ratio_less_one < -clip) | (ratio_less_one > (clip_high or clip))
    return {
        "policy/clip_fraction": float((weights * is_clipped).sum()),
        "policy/approx_kl": float((weights * (ratio_less_one - log_ratio)).sum()),
        "policy/sampler_gap": float((weights * log_ratio.abs()).sum()),
    }


def require_same_distribution(gap: float, dtype: torch.dtype) -> None:
    """Raise if, before any update, the trainer's log-probabilities are too far from the sampler's."""
    if gap > MAX_SAMPLER_GAP[dtype]:
        raise RlhfError(
            f"Before any update, training and sampling disagree by {gap:.3f} nats a token, so the ratios would be "
            "wrong. Set `hardware.precision` to fp32; if that fails too, the architecture is unsupported."
        )


def mean_over_updates(updates: Sequence[dict[str, float]]) -> dict[str, float]:
    """Average each metric over a step's updates.

    The sampler's gap is the first update's alone: in later ones, it is the policy that has moved.
    """
    means = {}
    for name in updates[0]:
        means[name] = float(np.mean([update[name] for update in updates]))
    means["policy/sampler_gap"] = updates[0]["policy/sampler_gap"]
    return means


def next_beta(beta: float, kl: float, episodes: int, settings: KLSettings) -> float:
    """Adapt the penalty's weight β towards the target KL, after a rollout of n episodes. With no target, β stays.

    The new weight is β·(1 + clip(KL/target - 1, ±0.2)·n/horizon) (Ziegler et al. 2019).
    """
    if settings.target is None:
        return beta
    error = min(max(kl / settings.target - 1, -0.2), 0.2)
    share_of_horizon = min(1.0, episodes / settings.horizon)
    return beta * (1 + error * share_of_horizon)

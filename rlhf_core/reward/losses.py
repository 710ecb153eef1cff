"""The Bradley-Terry objective."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rlhf_core.data.records import Pair


def pair_loss(gap: Tensor, share: Tensor) -> Tensor:
    """-q·log sigmoid(Δ) - (1-q)·log sigmoid(-Δ), with Δ = r(first) - r(second) and q the first's share of votes."""
    return functional.binary_cross_entropy_with_logits(gap, share, reduction="none")


def comparison_loss(rewards: Tensor, pairs: Sequence[Pair]) -> Tensor:
    """The mean over one comparison's pairs, so that every comparison weighs the same whatever its size."""
    gaps = rewards[[pair.first for pair in pairs]] - rewards[[pair.second for pair in pairs]]
    return pair_loss(gaps, torch.tensor([pair.share for pair in pairs], device=rewards.device)).mean()


def centring_loss(rewards: Tensor) -> Tensor:
    """(mean reward)² of one comparison. The pair loss sees only gaps, and would let the level drift."""
    return rewards.mean().square()

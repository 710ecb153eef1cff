"""The Bradley-Terry and Plackett-Luce objectives. Rewards are [K responses, H heads], and losses [H]."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from rlhf_core.data.records import Comparison

Ranks = tuple[int | None, ...]


@dataclass(frozen=True)
class Target:
    """One vote on one pair. The weights of a comparison's targets add up to 1."""

    first: int
    second: int
    point: float  # 1 if the first wins, 0 if the second does, one half for a tie
    strength: float
    weight: float


def pair_targets(comparison: Comparison, distinct: Sequence[object]) -> list[Target]:
    """Every pair weighs the same, however many voted on it. Pairs that are equal in `distinct` are left out."""
    votes: dict[tuple[int, int], list[tuple[float, float]]] = {}
    for vote in comparison.votes:
        for i, j, point in vote.points():
            if distinct[i] != distinct[j]:
                votes.setdefault((i, j), []).append((point, abs(vote.strength or 0.0)))
    return [
        Target(i, j, point, strength, 1 / len(own) / len(votes))
        for (i, j), own in sorted(votes.items())
        for point, strength in own
    ]


def pair_loss(gap: Tensor, share: Tensor) -> Tensor:
    """-q·log sigmoid(Δ) - (1-q)·log sigmoid(-Δ), with Δ = r(first) - r(second) and q the first's share of votes."""
    return functional.binary_cross_entropy_with_logits(gap, share.expand_as(gap), reduction="none")


def comparison_loss(rewards: Tensor, targets: Sequence[Target], margin: float = 0.0, smoothing: float = 0.0) -> Tensor:
    """A winner must lead by margin·strength (Touvron et al. 2023). Smoothing ε turns q into q·(1 - 2ε) + ε."""
    gaps = rewards[[t.first for t in targets]] - rewards[[t.second for t in targets]]
    points, strengths, weights = rewards.new_tensor([(t.point, t.strength, t.weight) for t in targets]).T[:, :, None]
    shifted = gaps - margin * strengths * (2 * points - 1)
    return (weights * pair_loss(shifted, points * (1 - 2 * smoothing) + smoothing)).sum(0)


def plackett_luce_loss(rewards: Tensor, rankings: Sequence[Ranks]) -> Tensor:
    """-log P(ranking), where each place is a softmax over the responses still unplaced; for each choice made.

    Tied responses each face the same field (Breslow 1974). With two responses this is the pair loss, ties included.
    """
    losses = []
    for ranks in rankings:
        order = sorted((rank, index) for index, rank in enumerate(ranks) if rank is not None)
        field, choices = [index for _, index in order], []
        for _, tied in groupby(order, key=lambda entry: entry[0]):
            placed = [index for _, index in tied]
            if len(field) > 1:
                choices.append(rewards[field].logsumexp(0) - rewards[placed])
            field = field[len(placed) :]
        if choices:
            losses.append(torch.cat(choices).mean(0))
    return torch.stack(losses).mean(0)


def centring_loss(rewards: Tensor) -> Tensor:
    """(mean reward)² of one comparison. The other losses see only gaps, and would let the level drift."""
    return rewards.mean(0).square()

"""The Bradley-Terry and Plackett-Luce losses, each on one comparison, and the logistic loss on one rating.

Shapes: rewards are [K responses, H heads], and losses are [H].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from rlhf_core.data.records import Comparison

Ranks = tuple[int | None, ...]  # the place of each response: lower is better, equal is a tie, and None is not judged


@dataclass(frozen=True)
class Target:
    """One vote on one pair of responses. The weights of a comparison's targets add up to 1."""

    first: int  # the indices of the two responses
    second: int
    point: float  # 1 if the first wins, 0 if the second does, one half for a tie
    strength: float  # how strongly the voter prefers the winner; 0 if the vote does not say
    weight: float


def pair_targets(comparison: Comparison, distinct: Sequence[object]) -> list[Target]:
    """Return a target for each vote on each pair of a comparison. Every pair weighs the same, however many voted on it.

    `distinct` holds each response as the model reads it, such as its tokens. Pairs that are equal there are left out.
    """
    votes_by_pair: dict[tuple[int, int], list[tuple[float, float]]] = {}
    for vote in comparison.votes:
        strength = abs(vote.strength or 0.0)
        for i, j, point in vote.soft_points():
            if distinct[i] != distinct[j]:
                votes_by_pair.setdefault((i, j), []).append((point, strength))

    targets = []
    for (i, j), votes in sorted(votes_by_pair.items()):
        weight = 1 / len(votes) / len(votes_by_pair)
        targets += [Target(i, j, point, strength, weight) for point, strength in votes]
    return targets


def pair_loss(gap: Tensor, share: Tensor) -> Tensor:
    """Return the Bradley-Terry loss of each pair: -q·log sigmoid(Δ) - (1-q)·log sigmoid(-Δ).

    The gap Δ is r(first) - r(second), and q is the first response's share of the votes.
    """
    return functional.binary_cross_entropy_with_logits(gap, share.expand_as(gap), reduction="none")


def comparison_loss(rewards: Tensor, targets: Sequence[Target], margin: float = 0.0, smoothing: float = 0.0) -> Tensor:
    """Return the weighted sum of the pair losses of one comparison's targets.

    A winner must lead by margin·strength (Touvron et al. 2023). Smoothing ε turns a point q into q·(1 - 2ε) + ε.
    """
    firsts = [target.first for target in targets]
    seconds = [target.second for target in targets]
    gaps = rewards[firsts] - rewards[seconds]  # [targets, H]
    # One tensor makes one copy to the device. Each of its columns is [targets, 1].
    table = rewards.new_tensor([(target.point, target.strength, target.weight) for target in targets])
    points, strengths, weights = table.split(1, dim=1)

    direction = 2 * points - 1  # 1 if the first wins, -1 if the second does, 0 for a tie
    gaps_past_margin = gaps - margin * strengths * direction
    smoothed_points = points * (1 - 2 * smoothing) + smoothing
    return (weights * pair_loss(gaps_past_margin, smoothed_points)).sum(0)


def rating_loss(rewards: Tensor, share_good: float, smoothing: float = 0.0) -> Tensor:
    """Return the logistic loss of one rated response, whose reward is read as the log-odds of a good rating."""
    smoothed_share = share_good * (1 - 2 * smoothing) + smoothing
    return pair_loss(rewards[0], rewards.new_tensor(smoothed_share))


def plackett_luce_loss(rewards: Tensor, rankings: Sequence[Ranks]) -> Tensor:
    """Return -log P(ranking) divided by the choices in the ranking, averaged over the rankings.

    A ranking is a series of choices, best first, and each choice is a softmax over the responses still unplaced. Tied
    responses are each chosen from the same set (Breslow 1974). With two responses this is the pair loss, ties included.
    """
    losses = []
    for ranks in rankings:
        groups = _tied_groups(ranks)
        unplaced = [index for group in groups for index in group]
        choice_losses = []
        for group in groups:
            if len(unplaced) > 1:
                choice_losses.append(rewards[unplaced].logsumexp(0) - rewards[group])
            unplaced = unplaced[len(group) :]
        if choice_losses:
            losses.append(torch.cat(choice_losses).mean(0))
    return torch.stack(losses).mean(0)


def _tied_groups(ranks: Ranks) -> list[list[int]]:
    """Return the indices of the judged responses, best first, in groups of equal rank."""
    ranked = sorted((rank, index) for index, rank in enumerate(ranks) if rank is not None)
    groups = []
    for _, tied in groupby(ranked, key=lambda entry: entry[0]):
        groups.append([index for _, index in tied])
    return groups


def centring_loss(rewards: Tensor) -> Tensor:
    """Return (mean reward)² of one comparison. The other losses see only gaps, and would let the mean drift."""
    return rewards.mean(0).square()

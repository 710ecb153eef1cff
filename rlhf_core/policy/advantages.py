"""From scores to advantages: how much better than expected each token or answer turned out.

Tensors are [B, T]: B responses, each starting at column 0, padded to T tokens. In a mask, True is a token that counts.
Only tensors' own methods are used, so that the algorithms can import this file without loading torch.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def token_rewards(log_probs: Tensor, reference: Tensor, scores: Tensor, mask: Tensor, beta: float) -> Tensor:
    """Each token's reward: -β·(log π - log π_ref), plus the score [B] on the last real token (Ziegler et al. 2019)."""
    penalties = -beta * (log_probs - reference)
    last_column = mask.sum(1, keepdim=True) - 1
    return penalties.where(mask, 0.0).scatter_add(1, last_column, scores[:, None])


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimation (Schulman et al. 2015).

    A[t] = δ[t] + gamma·λ·A[t+1], with δ[t] = r[t] + gamma·V[t+1] - V[t]. After a response's end, V is 0.
    """
    values = values.where(mask, 0.0)
    next_values = values.new_zeros(values.shape)
    next_values[:, :-1] = values[:, 1:]
    errors = (rewards + gamma * next_values - values).where(mask, 0.0)

    # The recursion runs in NumPy: on a GPU, each column would launch kernels of its own.
    advantages = errors.cpu().numpy()
    for column in reversed(range(mask.shape[1] - 1)):
        advantages[:, column] += gamma * gae_lambda * advantages[:, column + 1]
    return errors.new_tensor(advantages)


def mean_of_others(by_prompt: Tensor, counts: Tensor) -> Tensor:
    """For each entry of [prompts, answers], the mean of the other entries in its row that `counts` marks.

    An entry with no such other is its own mean, and so has no advantage.
    """
    first = by_prompt[:, :1]
    counted = (by_prompt - first).where(counts, 0.0)  # measured from one entry, so that equal ones stay exactly equal
    others = counts.sum(1, keepdim=True) - counts.long()
    return (first + (counted.sum(1, keepdim=True) - counted) / others.clamp(min=1)).where(others > 0, by_prompt)


def with_abstentions_at_mean(scores: Tensor, is_scored: Tensor, group_size: int) -> Tensor:
    """The scores [B], with each abstention given the mean of its group's others, so that it moves no baseline."""
    groups = scores.view(-1, group_size)
    counts = is_scored.view(-1, group_size)
    # Measured from the group's highest score, so that equal scores stay exactly equal.
    highest = groups.where(counts, -float("inf")).amax(1, keepdim=True).nan_to_num(neginf=0.0)
    below = (groups - highest).where(counts, 0.0).sum(1, keepdim=True) / counts.sum(1, keepdim=True).clamp(min=1)
    return groups.where(counts, highest + below).flatten()


def less_prompt_baseline(advantages: Tensor, mask: Tensor, group_size: int) -> Tensor:
    """Subtract from each answer's advantages the mean advantage of the other answers to its prompt.

    A prompt's answers are `group_size` neighbouring rows. The baseline removes what a young critic has not yet learned:
    that some prompts score higher whatever the answer. It does not depend on the answer's own tokens, so it adds no
    bias.
    """
    answer_means = advantages.where(mask, 0.0).sum(1) / mask.sum(1).clamp(min=1)
    baselines = mean_of_others(answer_means.view(-1, group_size), mask.any(1).view(-1, group_size))
    return (advantages - baselines.view(-1, 1)).where(mask, 0.0)


def scores_differ(scores: Tensor, group_size: int) -> Tensor:
    """For each run of `group_size` scores in [B], whether any two of them differ."""
    groups = scores.view(-1, group_size)
    return (groups != groups[:, :1]).any(1)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Shift and scale the values to mean 0 and deviation 1 over the tokens in the mask. The others become 0."""
    counted = values[mask]
    if not len(counted):
        return values.new_zeros(values.shape)
    values, counted = values - counted[0], counted - counted[0]  # equal values then leave no rounding to magnify
    inverse_deviation = (counted.var(correction=0) + 1e-8).rsqrt()
    return ((values - counted.mean()) * inverse_deviation).where(mask, 0.0)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """The share of the returns' variance that the values explain: 1 for a perfect critic, 0 for a constant one."""
    variance = float(returns.var(correction=0))
    unexplained = float((returns - values).var(correction=0))
    return 1 - unexplained / variance if variance > 0 else 0.0

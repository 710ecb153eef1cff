"""From scores to advantages. Tensors are [B, T], responses start at column 0, and in a mask True is a real token."""

import torch
from torch import Tensor


def token_rewards(log_probs: Tensor, reference: Tensor, scores: Tensor, mask: Tensor, beta: float) -> Tensor:
    """-β·(log π - log π_ref) on every token, plus the score [B] on the last real one (Ziegler et al. 2019)."""
    rewards = torch.where(mask, -beta * (log_probs - reference), 0.0)
    return rewards.scatter_add(1, mask.sum(1, keepdim=True) - 1, scores[:, None])


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """A[t] = δ[t] + gamma·λ·A[t+1], with δ[t] = r[t] + gamma·V[t+1] - V[t] (Schulman et al. 2015)."""
    values = torch.where(mask, values, 0.0)
    following = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = torch.where(mask, rewards + gamma * following - values, 0.0).cpu().numpy()
    # In NumPy: on a GPU, each column would be kernels of its own.
    for column in reversed(range(mask.shape[1] - 1)):
        advantages[:, column] += gamma * gae_lambda * advantages[:, column + 1]
    return torch.from_numpy(advantages).to(rewards.device)


def less_prompt_baseline(advantages: Tensor, mask: Tensor, group: int) -> Tensor:
    """Take from each answer the mean advantage of the other answers to its prompt, which are its `group` neighbours.

    That removes what a young critic has not yet learned: that some prompts score higher whatever the answer. It does
    not depend on the answer's own tokens, so it adds no bias.
    """
    means = (advantages.sum(1) / mask.sum(1)).view(-1, group)
    others = (means.sum(1, keepdim=True) - means) / (group - 1)
    return torch.where(mask, advantages - others.view(-1, 1), 0.0)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Mean 0 and deviation 1 over the real tokens."""
    real = values[mask]
    return torch.where(mask, (values - real.mean()) * (real.var(correction=0) + 1e-8).rsqrt(), 0.0)


def explained_variance(values: Tensor, returns: Tensor) -> float:
    """1 - Var(returns - values) / Var(returns): 1 for a perfect critic, 0 for a constant one."""
    spread = float(returns.var(correction=0))
    return 1 - float((returns - values).var(correction=0)) / spread if spread > 0 else 0.0

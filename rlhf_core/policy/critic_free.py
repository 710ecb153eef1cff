"""RLOO (Ahmadian et al. 2024), GRPO (Shao et al. 2024) and REINFORCE++ (Hu 2025): other answers replace the critic.

Tensors are [B, T], and a prompt's answers are neighbours.
"""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlhf_core.kernels.head import TokenLoss
from rlhf_core.policy.advantages import gae, token_rewards, whiten
from rlhf_core.policy.losses import clipped_objective, kl_estimate, token_weights
from rlhf_core.policy.rollout import Rollout, timed
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.policy.updates import Penalised, minibatches, over_updates, ratio_metrics, require_same_distribution


def _rewards(rollout: Rollout, beta: float) -> Tensor:
    return token_rewards(rollout.log_probs, rollout.reference_log_probs, rollout.scores, rollout.mask, beta)


def leave_one_out(rollout: Rollout, settings: OptimizeSettings, beta: float) -> Tensor:
    """An answer's return, KL penalty included, less the mean return of its prompt's other answers."""
    returns = _rewards(rollout, beta).sum(1).view(-1, count := settings.answers_per_prompt)
    return (returns - (returns.sum(1, keepdim=True) - returns) / (count - 1)).view(-1, 1) * rollout.mask


def within_group(rollout: Rollout, settings: OptimizeSettings, beta: float) -> Tensor:
    """The score, standardised among its prompt's answers. KL goes in the loss instead."""
    scores = rollout.scores.view(-1, settings.answers_per_prompt)
    scale = scores.std(1, keepdim=True) + 1e-4 if settings.grpo.standardise else 1.0
    return ((scores - scores.mean(1, keepdim=True)) / scale).view(-1, 1) * rollout.mask


def over_batch(rollout: Rollout, settings: OptimizeSettings, beta: float) -> Tensor:
    """Each token's return from there on, standardised over all the rollout's tokens."""
    rewards = _rewards(rollout, beta)
    return whiten(gae(rewards, torch.zeros_like(rewards), rollout.mask, settings.gamma, 1.0), rollout.mask)


ADVANTAGES: dict[str, Callable[[Rollout, OptimizeSettings, float], Tensor]] = {
    "rloo": leave_one_out,
    "grpo": within_group,
    "reinforce++": over_batch,
}


class CriticFree(Penalised):
    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        settings = self.settings
        metrics = {"policy/beta": self.beta}
        updates: list[dict[str, float]] = []
        advantages, useful = ADVANTAGES[settings.algorithm](rollout, settings, self.beta), self._useful(rollout)
        with timed(metrics, "update"):
            for rows in minibatches(settings, self.source.seed, number):
                if rows := [row for row in rows if useful[row]]:
                    measured = self.accumulate_gradients(rollout, advantages, rows)
                    if not updates:
                        require_same_distribution(measured["policy/sampler_gap"], self.policy.hardware.dtype)
                    updates.append(measured | self.update(number, len(updates)))
        metrics |= {"policy/skipped": useful.count(False) / len(useful)} | (over_updates(updates) if updates else {})
        self.adapt_beta(rollout)
        return metrics

    def _useful(self, rollout: Rollout) -> list[bool]:
        """A prompt whose answers all score the same gives GRPO no advantage."""
        if not (self.settings.algorithm == "grpo" and self.settings.grpo.skip_equal):
            return [True] * len(rollout.scores)
        scores = rollout.scores.view(-1, self.settings.answers_per_prompt)
        return (scores != scores[:, :1]).any(1).repeat_interleave(scores.shape[1]).tolist()

    def accumulate_gradients(self, rollout: Rollout, advantages: Tensor, rows: Sequence[int]) -> dict[str, float]:
        """Add one minibatch's gradients, a micro-batch at a time."""
        mask, episodes = rollout.mask[list(rows)], [rollout.answers[row].episode for row in rows]
        weights = token_weights(mask, per_sequence=self.settings.average == "sequence")
        table = torch.stack([rollout.log_probs, rollout.reference_log_probs, advantages])[:, list(rows)]
        totals: Counter[str] = Counter()
        for part in self.policy.decoder.trunk.passes(episodes):
            real = mask[part.rows]
            (old, reference, own), weight = table[:, part.rows][:, real], part.weight * weights[part.rows][real]
            scored = self.policy.decoder.loss(episodes[part.rows], self._loss(old, reference, own, weight))
            self.optimiser.backward(scored.loss)
            measured = ratio_metrics(scored.log_probs - old, weight, self.settings.clip)
            totals.update(measured | {"policy/loss": float(scored.loss.detach())})
        return self.policy.hardware.group.total(totals)

    def _loss(self, old: Tensor, reference: Tensor, advantages: Tensor, weights: Tensor) -> TokenLoss:
        settings = self.settings

        def of(tokens: slice, log_probs: Tensor, entropy: Tensor) -> Tensor:
            gain = clipped_objective(log_probs, old[tokens], advantages[tokens], settings.clip, settings.clip_high)
            if settings.algorithm == "grpo" and self.beta:
                gain = gain - self.beta * kl_estimate(log_probs, reference[tokens])
            return -(weights[tokens] * (gain + settings.entropy_bonus * entropy)).sum()

        return TokenLoss(of, uses_entropy=settings.entropy_bonus > 0)

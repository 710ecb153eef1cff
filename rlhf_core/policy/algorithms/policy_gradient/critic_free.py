"""The training step of algorithms with no critic, such as RLOO and GRPO. The algorithm supplies the advantages.

Shapes: B answers of up to T tokens.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol, cast

from torch import Tensor

from rlhf_core.errors import InputError
from rlhf_core.policy.algorithms.policy_gradient.updates import (
    PolicyGradientObjective,
    PolicyTargets,
    mean_over_updates,
    minibatches,
    ratio_metrics,
    require_same_distribution,
)
from rlhf_core.policy.online import require_shape
from rlhf_core.policy.rollout import Rollout
from rlhf_core.policy.tracking import timed


class _Estimates(Protocol):
    """What this step asks of its algorithm. `AdvantageEstimator` explains both."""

    def advantages(self, rollout: Rollout, beta: float) -> Tensor: ...

    def answers_to_learn_from(self, rollout: Rollout) -> list[bool]: ...


class CriticFree(PolicyGradientObjective):
    """Estimates a rollout's advantages once, and then updates the policy on each minibatch of each epoch."""

    def learn_from(self, rollout: Rollout, number: int) -> dict[str, float]:
        metrics = {"policy/beta": self.beta}
        advantages = self.advantages(rollout)
        is_used = self._used_answers(rollout)

        updates: list[dict[str, float]] = []
        with timed(metrics, "update"):
            for minibatch in minibatches(self.settings, self.source.seed, number):
                rows = [row for row in minibatch if is_used[row]]
                if not rows:
                    continue
                measured = self.accumulate_gradients(rollout, advantages, rows)
                if not updates:
                    require_same_distribution(measured["policy/sampler_gap"], self.policy.hardware.dtype)
                measured |= self.update(number, len(updates))
                updates.append(measured)

        metrics["policy/skipped"] = is_used.count(False) / len(is_used)
        if updates:
            metrics |= mean_over_updates(updates)
        self.adapt_beta(rollout)
        return metrics

    def advantages(self, rollout: Rollout) -> Tensor:
        """The algorithm's advantages as [B, T], with 0 outside the loss mask."""
        advantages = cast(_Estimates, self.algorithm).advantages(rollout, self.beta)
        require_shape(advantages, [rollout.scores.shape, rollout.mask.shape], self.algorithm, "advantages")
        advantages = advantages.detach().to(rollout.log_probs)
        if advantages.ndim == 1:
            advantages = advantages[:, None]  # an answer's advantage is that of each of its tokens
        advantages = advantages.where(rollout.loss_mask, 0.0)
        if not advantages.isfinite().all():
            raise InputError(
                f"`{type(self.algorithm).__name__}.advantages` returned NaN or infinity. If it divides by a deviation, "
                "allow for answers whose scores are all equal."
            )
        return advantages

    def _used_answers(self, rollout: Rollout) -> list[bool]:
        """For each answer, whether the algorithm wants it and the loss mask leaves any of its tokens."""
        is_wanted = cast(_Estimates, self.algorithm).answers_to_learn_from(rollout)
        has_tokens = rollout.loss_mask.any(1).tolist()
        return [bool(wanted and tokens) for wanted, tokens in zip(is_wanted, has_tokens, strict=True)]

    def accumulate_gradients(self, rollout: Rollout, advantages: Tensor, rows: Sequence[int]) -> dict[str, float]:
        """Add the gradients of one minibatch, the rollout's `rows`, a micro-batch at a time. Returns its metrics."""
        rollout_targets = PolicyTargets(rollout.log_probs, rollout.reference_log_probs, advantages)
        totals: Counter[str] = Counter()
        for batch in self.micro_batches(rollout, rows):
            targets = rollout_targets.of(batch)
            scored = self.policy.decoder.loss(batch.exchanges, self.policy_loss(targets, batch.policy_weights))
            self.optimiser.backward(scored.loss)
            log_ratio = scored.log_probs - targets.old_log_probs
            measured = ratio_metrics(log_ratio, batch.weights, self.settings.clip, self.settings.clip_high)
            measured["policy/loss"] = float(scored.loss.detach())
            totals.update(measured)
        return self.policy.hardware.group.total(totals)

"""GRPO (Shao et al. 2024): scores are standardised among a prompt's answers, and the KL penalty is part of the loss."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.advantages import scores_differ
from rlhf_core.policy.algorithms.policy_gradient.base import LossInputs
from rlhf_core.policy.algorithms.policy_gradient.estimator import AdvantageEstimator
from rlhf_core.policy.algorithms.policy_gradient.losses import kl_estimate
from rlhf_core.policy.traits import UPDATE_KEYS

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf_core.policy.rollout import Rollout


class GRPO(AdvantageEstimator):
    compares_answers = True
    own_keys = (*UPDATE_KEYS, "grpo")

    @property
    def uses_reference(self) -> bool:
        return self.settings.grpo.reference

    def check_settings(self) -> None:
        if self.settings.kl.target is not None and not self.uses_reference:
            raise ValueError("`kl.target` needs the KL that `grpo.reference: false` does without. Remove one.")

    def advantages(self, rollout: Rollout, beta: float) -> Tensor:
        """Each answer's score less its prompt's mean score, and by default divided by their standard deviation."""
        scores = rollout.scores.view(-1, self.settings.answers_per_prompt)
        scores = scores - scores[:, :1]  # the mean of equal scores is then exact, and no rounding is standardised
        advantages = scores - scores.mean(1, keepdim=True)
        if self.settings.grpo.standardise:
            scored = rollout.is_scored.view_as(scores).sum(1, keepdim=True)
            variances = advantages.square().sum(1, keepdim=True) / (scored - 1).clamp(min=1)
            advantages = advantages / (variances.sqrt() + 1e-4)
        return advantages.flatten()

    def answers_to_learn_from(self, rollout: Rollout) -> list[bool]:
        """With `grpo.skip_equal`, leave out prompts whose answers all score the same: they have no advantage."""
        if not self.settings.grpo.skip_equal:
            return super().answers_to_learn_from(rollout)
        group_size = self.settings.answers_per_prompt
        return scores_differ(rollout.scores, group_size).repeat_interleave(group_size).tolist()

    def token_loss(self, inputs: LossInputs) -> Tensor:
        """The clipped loss, plus β times an estimate of the KL to the reference."""
        loss = super().token_loss(inputs)
        if inputs.beta:
            loss = loss + inputs.beta * kl_estimate(inputs.log_probs, inputs.reference_log_probs)
        return loss

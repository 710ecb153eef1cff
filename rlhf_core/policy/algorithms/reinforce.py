"""REINFORCE++ (Hu 2025): the whole rollout is the baseline, so one answer to each prompt is enough."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.advantages import gae, whiten
from rlhf_core.policy.algorithms.policy_gradient.estimator import AdvantageEstimator
from rlhf_core.policy.traits import UPDATE_KEYS

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf_core.policy.rollout import Rollout


class ReinforcePlusPlus(AdvantageEstimator):
    own_keys = (*UPDATE_KEYS, "gamma")

    def advantages(self, rollout: Rollout, beta: float) -> Tensor:
        """Each token's return from there on, standardised over all the rollout's tokens."""
        rewards = rollout.token_rewards(beta)
        # With values of zero and λ = 1, GAE is the discounted sum of the rewards to come.
        no_values = rewards.new_zeros(rewards.shape)
        returns = gae(rewards, no_values, rollout.mask, self.settings.gamma, 1.0)
        return whiten(returns, rollout.loss_mask)

"""PPO (Schulman et al. 2017): what it declares is here, and its training step in `step.py`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from rlhf_core.policy.algorithms.policy_gradient.base import PolicyGradient
from rlhf_core.policy.traits import DEFAULT_GROUP_SIZE, UPDATE_KEYS

if TYPE_CHECKING:
    from rlhf_core.policy.objective import Objective
    from rlhf_core.policy.rollout import RolloutSource


class PPOAlgorithm(PolicyGradient):
    """A critic gives each token's advantage. A subclass may replace the policy's `token_loss`."""

    has_critic = True
    own_keys = (*UPDATE_KEYS, "gamma", "gae_lambda", "critic")

    def check_settings(self) -> None:
        if hasattr(self, "advantages"):
            raise ValueError(
                f"PPO takes its advantages from the critic, so `{type(self).__name__}.advantages` would never be "
                "called. Subclass `AdvantageEstimator` instead."
            )

    @property
    def default_group_size(self) -> int:
        """PPO samples several answers to a prompt, since its critic has had few steps to learn a baseline."""
        return math.gcd(DEFAULT_GROUP_SIZE, self.settings.batch_size)

    def objective(self, source: RolloutSource) -> Objective:
        from rlhf_core.policy.algorithms.ppo.step import PPO

        return PPO.with_new_critic(source)

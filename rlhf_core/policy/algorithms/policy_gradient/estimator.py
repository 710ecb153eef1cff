"""The base of policy-gradient algorithms that have no critic. Shapes: B answers of up to T tokens."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from rlhf_core.policy.algorithms.policy_gradient.base import PolicyGradient

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf_core.policy.objective import Objective
    from rlhf_core.policy.rollout import Rollout, RolloutSource


class AdvantageEstimator(PolicyGradient):
    """A policy-gradient algorithm with no critic. A subclass supplies `advantages`."""

    @abstractmethod
    def advantages(self, rollout: Rollout, beta: float) -> Tensor:
        """Return an advantage for each answer, [B], or for each token, [B, T]. `beta` is the weight of KL.

        The answers to one prompt are neighbours, so `.view(-1, self.settings.answers_per_prompt)` groups them.
        """

    def answers_to_learn_from(self, rollout: Rollout) -> list[bool]:
        """For each answer, whether the updates use it. Those that are left out cost no computation."""
        return [True] * len(rollout.answers)

    def objective(self, source: RolloutSource) -> Objective:
        from rlhf_core.policy.algorithms.policy_gradient.critic_free import CriticFree

        return CriticFree(source)

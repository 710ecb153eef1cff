"""RLOO, or REINFORCE leave-one-out (Ahmadian et al. 2024): a prompt's other answers are the baseline."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.advantages import mean_of_others
from rlhf_core.policy.algorithms.policy_gradient.estimator import AdvantageEstimator

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf_core.policy.rollout import Rollout


class RLOO(AdvantageEstimator):
    compares_answers = True

    def advantages(self, rollout: Rollout, beta: float) -> Tensor:
        """Each answer's return, KL penalty included, less the mean return of its prompt's other answers."""
        returns = rollout.token_rewards(beta).sum(1)
        by_prompt = returns.view(-1, self.settings.answers_per_prompt)
        return (by_prompt - mean_of_others(by_prompt, rollout.is_scored.view_as(by_prompt))).flatten()

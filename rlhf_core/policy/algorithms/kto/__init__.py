"""KTO (Ethayarajh et al. 2024): what it declares is here, and its training step in `step.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.algorithm import OfflineAlgorithm

if TYPE_CHECKING:
    from rlhf_core.policy.objective import Objective, OfflineSource


class KTOAlgorithm(OfflineAlgorithm):
    """Raises the likelihood of each good answer and lowers that of each bad one, relative to the reference."""

    own_keys = ("kto",)

    @property
    def implicit_reward_beta(self) -> float:
        return self.settings.kto.beta

    def overrides_to_stay_closer(self) -> list[str]:
        return [f"optimize.kto.beta={2 * self.settings.kto.beta:g}"]

    def objective(self, source: OfflineSource) -> Objective:
        from rlhf_core.policy.algorithms.kto.step import KTO

        return KTO(source)

"""DPO (Rafailov et al. 2023): what it declares is here, and its training step in `step.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.algorithm import OfflineAlgorithm

if TYPE_CHECKING:
    from rlhf_core.policy.objective import Objective, OfflineSource


class DPOAlgorithm(OfflineAlgorithm):
    """Raises the likelihood of each preferred answer against the other's, relative to the reference."""

    needs_pairs = True
    own_keys = ("dpo",)

    def overrides_to_stay_closer(self) -> list[str]:
        return [f"optimize.dpo.beta={2 * self.settings.dpo.beta:g}"]

    def objective(self, source: OfflineSource) -> Objective:
        from rlhf_core.policy.algorithms.dpo.step import DPO

        return DPO(source)

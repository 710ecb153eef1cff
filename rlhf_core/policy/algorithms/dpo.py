"""DPO (Rafailov et al. 2023), as a recipe sees it. Its training step is in `rlhf_core.policy.dpo`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.algorithms.base import OfflineAlgorithm

if TYPE_CHECKING:
    from rlhf_core.policy.objective import Objective
    from rlhf_core.policy.preference_source import PreferenceSource


class DPOAlgorithm(OfflineAlgorithm):
    """Raises the likelihood of each preferred answer against the other's, relative to the reference."""

    needs_pairs = True
    own_keys = ("dpo",)

    def overrides_to_stay_closer(self) -> list[str]:
        return [f"optimize.dpo.beta={2 * self.settings.dpo.beta:g}"]

    def objective(self, source: PreferenceSource) -> Objective:
        from rlhf_core.policy.dpo import DPO

        return DPO(source.policy, source.reference, source.comparisons, source.settings, source.seed, source.reporter)

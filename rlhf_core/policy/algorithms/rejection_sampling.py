"""Rejection sampling, as a recipe sees it. Its training step is in `rlhf_core.policy.rejection`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.algorithms.base import Algorithm

if TYPE_CHECKING:
    from rlhf_core.policy.objective import Objective
    from rlhf_core.policy.rollout import RolloutSource


class RejectionSamplingAlgorithm(Algorithm):
    """Fine-tunes on the best of each prompt's answers."""

    compares_answers = True

    def objective(self, source: RolloutSource) -> Objective:
        from rlhf_core.policy.rejection import RejectionSampling

        return RejectionSampling(source)

"""Rejection sampling: what it declares is here, and its training step in `step.py`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rlhf_core.policy.algorithm import Algorithm

if TYPE_CHECKING:
    from rlhf_core.policy.objective import Objective
    from rlhf_core.policy.rollout import RolloutSource


class RejectionSamplingAlgorithm(Algorithm):
    """Fine-tunes on the best of each prompt's answers."""

    compares_answers = True

    def objective(self, source: RolloutSource) -> Objective:
        from rlhf_core.policy.algorithms.rejection_sampling.step import RejectionSampling

        return RejectionSampling(source)

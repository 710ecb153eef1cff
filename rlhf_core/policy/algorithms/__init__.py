"""The algorithms that `optimize.algorithm` can name, and the classes from which a user's own is made.

Reading a recipe imports this package, so nothing that it imports may load torch. A method with a
training step of its own is therefore a folder, whose `step.py` is imported inside `objective`.
"""

from rlhf_core.policy.algorithm import Algorithm, OfflineAlgorithm, make_objective
from rlhf_core.policy.algorithms.dpo import DPOAlgorithm
from rlhf_core.policy.algorithms.grpo import GRPO
from rlhf_core.policy.algorithms.kto import KTOAlgorithm
from rlhf_core.policy.algorithms.policy_gradient.base import LossInputs, PolicyGradient
from rlhf_core.policy.algorithms.policy_gradient.estimator import AdvantageEstimator
from rlhf_core.policy.algorithms.ppo import PPOAlgorithm
from rlhf_core.policy.algorithms.reinforce import ReinforcePlusPlus
from rlhf_core.policy.algorithms.rejection_sampling import RejectionSamplingAlgorithm
from rlhf_core.policy.algorithms.rloo import RLOO

__all__ = [
    "GRPO",
    "RLOO",
    "AdvantageEstimator",
    "Algorithm",
    "DPOAlgorithm",
    "KTOAlgorithm",
    "LossInputs",
    "OfflineAlgorithm",
    "PPOAlgorithm",
    "PolicyGradient",
    "ReinforcePlusPlus",
    "RejectionSamplingAlgorithm",
    "make_objective",
]

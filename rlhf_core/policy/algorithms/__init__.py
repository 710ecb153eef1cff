"""The algorithms that `optimize.algorithm` can name, and the classes from which a user's own is made.

Reading a recipe imports this package, so nothing in it imports torch at the top of a file. An algorithm that needs
torch's functions, and not only tensors' methods, imports its objective inside `objective`.
"""

from rlhf_core.policy.algorithms.base import Algorithm, OfflineAlgorithm, make_objective
from rlhf_core.policy.algorithms.dpo import DPOAlgorithm
from rlhf_core.policy.algorithms.grpo import GRPO
from rlhf_core.policy.algorithms.kto import KTOAlgorithm
from rlhf_core.policy.algorithms.policy_gradient import AdvantageEstimator, LossInputs, PolicyGradient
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

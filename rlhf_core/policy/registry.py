"""Finding the class that `optimize.algorithm` names: a built-in, or a user's plug-in."""

import inspect
from functools import cache

from pydantic import BaseModel

from rlhf_core.errors import InputError
from rlhf_core.plugins import Plugin, PluginRegistry
from rlhf_core.policy.traits import AlgorithmTraits

ALGORITHMS = PluginRegistry(
    "algorithm",
    {
        "ppo": "rlhf_core.policy.algorithms.ppo:PPOAlgorithm",
        "rloo": "rlhf_core.policy.algorithms.rloo:RLOO",
        "grpo": "rlhf_core.policy.algorithms.grpo:GRPO",
        "reinforce++": "rlhf_core.policy.algorithms.reinforce:ReinforcePlusPlus",
        "dpo": "rlhf_core.policy.algorithms.dpo:DPOAlgorithm",
        "kto": "rlhf_core.policy.algorithms.kto:KTOAlgorithm",
        "rejection-sampling": "rlhf_core.policy.algorithms.rejection_sampling:RejectionSamplingAlgorithm",
    },
)


def load_algorithm(name: str) -> Plugin:
    """Import the algorithm of that name as its source now stands, and check that it is a complete one."""
    plugin = ALGORITHMS.load(name)
    algorithm = plugin.value
    if not (inspect.isclass(algorithm) and issubclass(algorithm, AlgorithmTraits) and hasattr(algorithm, "objective")):
        raise InputError(
            f"{plugin.name} is not an algorithm. Make it a subclass of `AdvantageEstimator`, of a built-in such as "
            "`RLOO`, or of `Algorithm`. All are in rlhf_core.policy.algorithms."
        )
    if inspect.isabstract(algorithm):
        missing = " and ".join(f"`{method}`" for method in sorted(vars(algorithm)["__abstractmethods__"]))
        raise InputError(f"{plugin.name} must define {missing}.")
    if not (inspect.isclass(algorithm.Options) and issubclass(algorithm.Options, BaseModel)):
        raise InputError(f"The `Options` of {plugin.name} must be a subclass of rlhf_core.settings.Section.")
    return plugin


def current_identity(name: str) -> str | None:
    """A plug-in's name with the hash that its source has now. None for a built-in."""
    if name in ALGORITHMS.built_ins:
        return None
    return load_algorithm(name).identity


@cache
def pinned_algorithm(name: str, identity: str | None) -> Plugin:
    """The algorithm as it was when its source had that identity.

    A process keeps what it has loaded, so editing a plug-in does not disturb a run in progress. A worker process that
    starts after an edit is refused: it would train with other code than the results are recorded under.
    """
    plugin = load_algorithm(name)
    if identity is not None and plugin.identity != identity:
        raise InputError(f"{plugin.file} has changed since the recipe was read. Run the command again.")
    return plugin

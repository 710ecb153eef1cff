"""The base of all algorithms. One is made from the settings, and makes the objective that trains the policy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from rlhf_core.policy.traits import AlgorithmTraits

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf_core.policy.objective import Objective, OfflineSource
    from rlhf_core.policy.rollout import Rollout, RolloutSource
    from rlhf_core.policy.settings import OptimizeSettings


class Algorithm(AlgorithmTraits, ABC):
    """A way to train a policy. `AlgorithmTraits` has what it may declare about itself.

    A subclass declares its own recipe settings as a nested `class Options(Section)`, and reads them as `self.options`.
    An instance is made whenever the settings are asked about the algorithm, so `__init__` must stay cheap.
    """

    def __init__(self, settings: OptimizeSettings) -> None:
        self.settings = settings
        self.options: Any = self.Options.model_validate(settings.options)

    @abstractmethod
    def objective(self, source: Any) -> Objective:
        """Make the objective. `source` is a `RolloutSource` if it `is_online`, and else an `OfflineSource`."""

    def loss_mask(self, rollout: Rollout) -> Tensor:
        """Choose the tokens to learn from: [answers, tokens], True where a token counts. By default, all do."""
        return rollout.loss_mask

    def state(self) -> dict[str, Tensor]:
        """What the algorithm remembers between rollouts, to be saved in checkpoints. Names must have no slash."""
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state` returned, when a run resumes."""
        return


class OfflineAlgorithm(Algorithm):
    """An algorithm that learns from the stored preferences, with no reward and no sampling.

    The trained policy is measured and gated by its implicit reward, whose β is `optimize.dpo.beta`.
    """

    needs_reward = False
    default_learning_rate = 1e-5

    @property
    def implicit_reward_beta(self) -> float:
        return self.settings.dpo.beta


def algorithm_of(settings: OptimizeSettings) -> Algorithm:
    """A new instance of the algorithm that the settings name."""
    return cast(Algorithm, settings.method)


def make_objective(source: RolloutSource | OfflineSource) -> Objective:
    """Make the objective of the algorithm that the source's settings name."""
    return algorithm_of(source.settings).objective(source)

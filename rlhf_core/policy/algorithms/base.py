"""What every algorithm declares: its settings, what it needs, and how to make the objective that trains the policy."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from rlhf_core.settings import Section

if TYPE_CHECKING:
    from torch import Tensor

    from rlhf_core.policy.objective import Objective
    from rlhf_core.policy.preference_source import PreferenceSource
    from rlhf_core.policy.rollout import Rollout, RolloutSource
    from rlhf_core.policy.settings import OptimizeSettings

DEFAULT_GROUP_SIZE = 4
# The keys of `optimize` that only some algorithms read.
ROLLOUT_KEYS = (
    "group_size",
    "length_penalty",
    "unfinished_penalty",
    "max_unfinished",
    "loop_penalty",
    "kl_budget",
    "overlap",
)
UPDATE_KEYS = ("epochs", "minibatches", "clip", "clip_high", "average", "entropy_bonus")
KL_PENALTY_KEYS = ("kl.beta", "kl.target", "kl.horizon")
OPTIONAL_KEYS = (*ROLLOUT_KEYS, *UPDATE_KEYS, *KL_PENALTY_KEYS, "gamma", "gae_lambda", "critic", "grpo", "dpo", "kto")


class Algorithm(ABC):
    """A way to train a policy. Other code asks it what it needs, and never which one it is.

    A subclass declares its own recipe settings as a nested `class Options(Section)`, and reads them as `self.options`.
    An instance is made whenever the settings are asked about the algorithm, so `__init__` must stay cheap.
    """

    Options: type[BaseModel] = Section

    needs_reward = True  # False: it learns from the stored preferences, and samples nothing
    compares_answers = False  # True: it compares the answers to one prompt, and so needs at least two
    needs_pairs = False  # True: it learns nothing from a lone rating, and so is not measured on one
    has_critic = False
    own_keys: tuple[str, ...] = ()  # those of `OPTIONAL_KEYS` that it reads, besides the ones for rollouts and for KL
    default_learning_rate: float | None = None  # None: the rate is paced unless the recipe gives one

    def __init__(self, settings: OptimizeSettings) -> None:
        self.settings = settings
        self.options: Any = self.Options.model_validate(settings.options)

    @abstractmethod
    def objective(self, source: Any) -> Objective:
        """Make the objective. `source` is a `RolloutSource` if `needs_reward`, and else a `PreferenceSource`."""

    def check_settings(self) -> None:
        """Raise ValueError if the recipe's `optimize` section cannot work with this algorithm."""
        return

    @property
    def default_group_size(self) -> int:
        """How many answers to each prompt are sampled when the recipe does not say."""
        return DEFAULT_GROUP_SIZE if self.compares_answers else 1

    @property
    def uses_reference(self) -> bool:
        """Whether each step runs the reference model."""
        return True

    @property
    def pays_for_kl(self) -> bool:
        """Whether `optimize.kl.beta` holds the policy back."""
        return False

    @property
    def implicit_reward_beta(self) -> float | None:
        """The β of the implicit reward β·log(π / π_ref), which stands in for a reward where there is none."""
        return None

    @property
    def unused_keys_note(self) -> str | None:
        """A sentence for the user if the recipe sets keys that this algorithm ignores."""
        if self.settings.plugin_identity:  # a user's algorithm may read any of them
            return None
        read = set(self.own_keys)
        if self.needs_reward:
            read.update(ROLLOUT_KEYS)
        if self.pays_for_kl:
            read.update(KL_PENALTY_KEYS)
        ignored = [f"`optimize.{key}`" for key in OPTIONAL_KEYS if key not in read and self.settings.sets(key)]
        return f"`{self.settings.algorithm}` ignores {', '.join(ignored)}." if ignored else None

    def overrides_to_stay_closer(self) -> list[str]:
        """The `--set` overrides that would hold the policy closer to its reference. Empty if it has no such key."""
        return []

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


def make_objective(source: RolloutSource | PreferenceSource) -> Objective:
    """Make the objective of the algorithm that the source's settings name."""
    return source.settings.method.objective(source)

"""What an algorithm declares about itself. Defaults, `rlhf plan` and the advice after a round follow from it."""

from pydantic import BaseModel

from rlhf_core.settings import Section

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


class AlgorithmTraits:
    """The questions that other code asks an algorithm. Nothing asks which one it is."""

    Options: type[BaseModel] = Section

    needs_reward = True  # False: no reward is trained or loaded, and its implicit reward faces the gate
    compares_answers = False  # True: it compares the answers to one prompt, and so needs at least two
    needs_pairs = False  # True: it learns nothing from a lone rating, and so is not measured on one
    has_critic = False
    own_keys: tuple[str, ...] = ()  # those of `OPTIONAL_KEYS` that it reads, besides the ones for rollouts and for KL
    default_learning_rate: float | None = None  # None: the rate is paced unless the recipe gives one

    @property
    def is_online(self) -> bool:
        """Whether it learns from its own rollouts. If not, it learns from the answers in the stored preferences."""
        return self.needs_reward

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

    def overrides_to_stay_closer(self) -> list[str]:
        """The `--set` overrides that would hold the policy closer to its reference. Empty if it has no such key."""
        return []

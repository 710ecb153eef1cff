"""The `sft` and `optimize` sections of a recipe."""

import math
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator, model_validator

from rlhf_core.data.settings import PromptSettings, with_bare_paths
from rlhf_core.errors import InputError
from rlhf_core.models.settings import Lora
from rlhf_core.plugins import locate_target, without_folder
from rlhf_core.policy.registry import ALGORITHMS, current_identity, load_algorithm, pinned_algorithm
from rlhf_core.policy.traits import KL_PENALTY_KEYS, OPTIONAL_KEYS, ROLLOUT_KEYS, Traits
from rlhf_core.settings import Section, Share

# Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
FIRST_RATE_TIMES_WIDTH = 0.02
LORA_RATE_FACTOR = 10  # adapters start at zero and are few, so they need a larger rate
ROLLOUTS_PER_GREEDY_ANSWER = 4
LOOP_PENALTY = 0.5
MOST_UNFINISHED = 0.5  # the share of starting answers at the length cap above which they are not penalised for it


class KLSettings(Section):
    """`optimize.kl`: the penalty that holds the policy near its reference."""

    beta: float = Field(0.05, ge=0, description="Penalty on each token's log-ratio to the reference.")
    target: float | None = Field(None, gt=0, description="KL towards which `beta` adapts. Default: it is fixed.")
    horizon: int = Field(10_000, gt=0, description="Episodes over which it adapts.")
    reference: Literal["original", "start"] = Field("original", description="`start` is the round's first policy.")


class CriticSettings(Section):
    """`optimize.critic`: the model that predicts, for PPO, the reward still to come at each token."""

    kind: Literal["separate", "shared"] = Field("shared", description="A model of its own, or a head on the policy.")
    warmup_steps: int = Field(0, ge=0, description="First steps, in which only the critic learns.")
    learning_rate: float | None = Field(
        None, gt=0, description="Default: a separate one follows the policy's; a head's suits its width."
    )
    clip: float = Field(0.2, gt=0, description="How far a value may move in one step.")
    coefficient: float = Field(0.1, ge=0, description="Weight of the value loss.")


class GroupSettings(Section):
    """`optimize.grpo`: GRPO's variants."""

    standardise: bool = Field(True, description="False only subtracts the mean score of the prompt's answers.")
    skip_equal: bool = Field(False, description="Leave out prompts whose answers all score the same.")
    reference: bool = Field(True, description="False drops the KL term, and the reference model with it.")


class DpoSettings(Section):
    """`optimize.dpo`: DPO's loss."""

    beta: float = Field(0.1, gt=0, description="Of the implicit reward. Higher stays closer to the reference.")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="The chance that a vote is taken to be wrong.")


class KtoSettings(Section):
    """`optimize.kto`: KTO's loss."""

    beta: float = Field(0.1, gt=0, description="Of the implicit reward. Higher stays closer to the reference.")
    good_weight: float | None = Field(None, gt=0, description="Of a good answer. Default: the two kinds are balanced.")
    bad_weight: float | None = Field(None, gt=0, description="Of a bad answer. If only one is given, the other is 1.")


class Corpus(PromptSettings):
    """`optimize.ptx`: a text whose language-modelling loss is added to each update, to limit forgetting."""

    coefficient: float = Field(0.1, gt=0, description="Weight of the loss on it, for each token.")
    windows: int = Field(4, gt=0, description="Pieces of it in each update.")
    tokens: int = Field(256, gt=0, description="In each piece.")
    max_tokens: int = Field(2**22, gt=1, description="Tokens read, from the first.")


class OptimizeSettings(Section):
    """`optimize`: how the policy is trained. Its properties resolve the defaults that depend on the algorithm."""

    algorithm: str = Field(
        "ppo",
        description=f"One of {', '.join(f'`{name}`' for name in ALGORITHMS.built_ins)}, or your own as "
        "`FILE.py:NAME` or `package.module:NAME`. See [Methods](methods.md).",
    )
    options: dict[str, Any] = Field(
        {}, validate_default=True, description="The settings that [your own](methods.md#your-own-algorithm) declares."
    )
    steps: int = Field(200, gt=0, description="Rollouts in a round.")
    batch_size: int = Field(32, gt=0, description="Responses in a rollout.")
    group_size: int | None = Field(
        None, gt=0, description="Answers to each prompt. Default: 4 where they are compared and in PPO; else 1."
    )
    max_new_tokens: int | None = Field(
        None,
        gt=0,
        description="The [cap](loop.md#the-length-cap) in training and collection. Default: where most answers end.",
    )
    temperature: float = Field(1.0, gt=0, description="Of sampling and scoring alike.")
    checkpoint_every: int = Field(20, gt=0, description="Steps between checkpoints. Each evaluation also makes one.")
    start: Literal["champion", "original"] = Field("champion", description="The policy that a round trains.")
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="Of AdamW. Default: [paced](methods.md#pacing) by `kl_per_step`; for `dpo` and `kto`, 1e-5.",
    )
    kl_per_step: float | None = Field(
        None,
        gt=0,
        description="Nats an answer that a paced step moves. Default: 6 / `steps`, up to 0.4.",
    )
    adam_eps: float | None = Field(None, gt=0, description="Default: 1e-5, and for `dpo` and `kto` 1e-8.")
    schedule: Literal["constant", "linear"] = Field("constant", description="`linear` decays over `steps`.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to it.")
    frozen_layers: int | None = Field(None, ge=0, description="Freeze the embeddings and this many first layers.")
    epochs: int = Field(1, gt=0, description="Passes over each rollout.")
    minibatches: int = Field(1, gt=0, description="Updates in each pass.")
    clip: float = Field(0.2, gt=0, description="Of the probability ratio.")
    clip_high: float | None = Field(None, gt=0, description="Of the ratio from above. Default: `clip`.")
    gamma: Share = Field(1.0, description="Discount.")
    gae_lambda: Share = Field(1.0, description="GAE's λ.")
    average: Literal["token", "sequence"] = Field("token", description="What weighs equally in the loss.")
    entropy_bonus: float = Field(0.0, ge=0, description="Weight of each token's entropy.")
    length_penalty: float = Field(0.0, ge=0, description="Taken from the score for each token.")
    unfinished_penalty: float | None = Field(
        None, ge=0, description="For hitting the cap. Default: 1 where [most answers end](loop.md#the-length-cap)."
    )
    max_unfinished: Share | None = Field(
        None, description="With that penalty, the run stops if more of the starting answers hit it. Default: 0.5."
    )
    loop_penalty: float | None = Field(
        None,
        ge=0,
        description="Of the loss against [loops and running on](loop.md#loops). Default: 0.5 where answers end.",
    )
    kl_budget: float | None = Field(30.0, gt=0, description="Training stops at this KL from the round's first policy.")
    max_kl: float | None = Field(None, gt=0, description="Lifetime cap on KL from the original policy.")
    overlap: bool = Field(False, description="[Prepare the next batch](generators.md#overlap) during each update.")
    lora: Lora | None = None
    kl: KLSettings = KLSettings()
    critic: CriticSettings = CriticSettings()
    grpo: GroupSettings = GroupSettings()
    dpo: DpoSettings = DpoSettings()
    kto: KtoSettings = KtoSettings()
    ptx: Corpus | None = None

    # Only the hash of a plug-in's source is kept, and never its class, so that the settings can be pickled.
    _plugin_identity: str | None = PrivateAttr(None)

    @field_validator("algorithm")
    @classmethod
    def _locate_algorithm(cls, name: str, info: ValidationInfo) -> str:
        """Check that the name gives an algorithm. A plug-in's file is made absolute, for the worker processes."""
        ALGORITHMS.require_known(name)
        if name in ALGORITHMS.built_ins:
            return name
        target = locate_target(name, info)
        try:
            load_algorithm(target)
        except InputError as error:
            raise ValueError(str(error)) from error
        place, _, class_name = target.rpartition(":")
        if place.endswith(".py"):
            return f"{Path(place).resolve()}:{class_name}"
        return target

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        """Validate the options against the algorithm's `Options`, and return them as JSON with defaults filled in."""
        if "algorithm" not in info.data:  # it was refused, and has an error of its own
            return options
        name = info.data["algorithm"]
        declared = pinned_algorithm(name, current_identity(name)).value.Options
        if options and not declared.model_fields:
            raise ValueError(f"`{without_folder(name)}` declares no options. Remove them.")
        checked = declared.model_validate(options, context=info.context, extra="forbid")
        return checked.model_dump(mode="json", by_alias=True, round_trip=True)

    @model_validator(mode="after")
    def _pin_plugin(self) -> Self:
        """Remember the plug-in's source as it is now, so that a later edit cannot change what these settings mean."""
        if self._plugin_identity is None:
            self._plugin_identity = current_identity(self.algorithm)
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minibatches > self.batch_size:
            raise ValueError("`minibatches` cannot exceed `batch_size`.")
        if self.critic.warmup_steps >= self.steps:
            raise ValueError("`critic.warmup_steps` must be less than `steps`, or the policy never learns.")
        if self.kl.target is not None and self.kl.beta == 0:
            raise ValueError("`kl.target` scales `kl.beta`, which must then be above 0.")
        self.method.check_settings()
        if self.kl_per_step is not None and not self.is_paced:
            raise ValueError("`kl_per_step` steers the rate, which `learning_rate`, `dpo` and `kto` fix. Remove one.")
        if self.method.compares_answers and self.answers_per_prompt < 2:
            raise ValueError(
                f"`{self.algorithm_name}` compares a prompt's answers, so `group_size` must be at least 2."
            )
        if self.batch_size % self.answers_per_prompt:
            raise ValueError(f"`batch_size` must be a multiple of `group_size`, which is {self.answers_per_prompt}.")
        return self

    @property
    def method(self) -> Traits:
        """A new instance of the algorithm that `algorithm` names, with these settings."""
        return pinned_algorithm(self.algorithm, self._plugin_identity).value(self)

    @property
    def algorithm_name(self) -> str:
        """The algorithm as messages name it: a plug-in's file is shown without its folder."""
        return without_folder(self.algorithm)

    @property
    def plugin_identity(self) -> str | None:
        """A plug-in's name and the hash of its source, for cache keys. None for a built-in."""
        return self._plugin_identity

    @property
    def unused_keys_note(self) -> str | None:
        """A sentence for the user if the recipe sets keys that the algorithm ignores."""
        if self.plugin_identity:  # a user's algorithm may read any of them
            return None
        read = {*self.method.own_keys, *(ROLLOUT_KEYS if self.samples else ())}
        if self.pays_for_kl:
            read.update(KL_PENALTY_KEYS)
        ignored = [f"`optimize.{key}`" for key in OPTIONAL_KEYS if key not in read and self.sets(key)]
        return f"`{self.algorithm}` ignores {', '.join(ignored)}." if ignored else None

    @property
    def needs_reward(self) -> bool:
        """Whether a reward scores the answers that the algorithm learns from."""
        return self.method.needs_reward

    @property
    def samples(self) -> bool:
        """Whether those answers are the policy's own rollouts, and not stored ones."""
        return self.method.samples

    @property
    def reads_votes(self) -> bool:
        """Whether training is given the stored preferences: for their answers, or in place of a reward."""
        return not (self.samples and self.needs_reward)

    @property
    def answers_per_prompt(self) -> int:
        """`group_size`, or the algorithm's default for it."""
        return self.group_size or self.method.default_group_size

    @property
    def fixed_rate(self) -> float | None:
        """`learning_rate`, or the algorithm's default for it. None if the rate is paced."""
        return self.learning_rate or self.method.default_learning_rate

    @property
    def is_paced(self) -> bool:
        """Whether the learning rate is steered by the KL of each step."""
        return self.fixed_rate is None

    @property
    def step_kl(self) -> float:
        """The KL at which a paced step aims. A longer run takes smaller steps, and so covers a like distance."""
        return self.kl_per_step or min(0.4, 6 / self.steps)

    def first_rate(self, width: int) -> float:
        """The fixed learning rate or, for pacing, a cautious start for a model with this hidden size."""
        if self.fixed_rate is not None:
            return self.fixed_rate
        rate = FIRST_RATE_TIMES_WIDTH / width
        return rate * LORA_RATE_FACTOR if self.lora else rate

    def rate_at(self, step: int) -> float:
        """The share of the learning rate that the schedule gives to that step, counted from 1."""
        if self.schedule == "linear":
            return 1 - (step - 1) / self.steps
        return 1.0

    @property
    def epsilon(self) -> float:
        """Adam's ε. The larger default damps the noise of policy gradients, and would only slow a supervised loss."""
        default = 1e-5 if self.samples else 1e-8
        return self.adam_eps or default

    @property
    def has_separate_critic(self) -> bool:
        """Whether a second model, the critic, is trained beside the policy."""
        return self.method.has_critic and self.critic.kind == "separate"

    @property
    def warmup_steps(self) -> int:
        """The number of first steps in which only the critic learns."""
        return self.critic.warmup_steps if self.method.has_critic else 0

    @property
    def uses_reference(self) -> bool:
        """Whether each step runs the reference model."""
        return self.method.uses_reference

    @property
    def pays_for_kl(self) -> bool:
        """Whether `kl.beta` holds the policy back."""
        return self.method.pays_for_kl

    @property
    def uses_start(self) -> bool:
        """Whether the round's first policy is run beside the one that learns: as the reference, or for the budget."""
        has_budget = self.kl_budget is not None and self.samples
        return self.uses_reference and (self.kl.reference == "start" or has_budget)

    def for_start(self, unfinished: float, *, answers_end: bool) -> Self:
        """These settings with the default penalties decided, given the share of starting answers at the cap.

        Text with no natural end gets no penalty. Nor do unfinished answers where most hit the cap, since the only way
        to escape it would be to be terse. A recipe that sets `max_unfinished` decides that for itself.
        """
        penalties = {}
        if self.loop_penalty is None:
            penalties["loop_penalty"] = LOOP_PENALTY if answers_end else 0.0
        if self.unfinished_penalty is None and self.max_unfinished is None:
            penalties["unfinished_penalty"] = 1.0 if answers_end and unfinished <= MOST_UNFINISHED else 0.0
        return self.model_copy(update=penalties)

    def penalty_for_unfinished(self, text_format: str) -> float:
        """What an answer loses for hitting the length cap. Plain text has no natural end, so its default is 0."""
        if not self.samples:
            return 0.0
        if self.unfinished_penalty is not None:
            return self.unfinished_penalty
        return 1.0 if text_format == "chat" else 0.0


class SftSettings(Section):
    """`sft`: supervised fine-tuning on demonstrations, before the first round."""

    sources: tuple[PromptSettings, ...] = Field((), description="Each is a path or reference, or has these keys.")
    chosen: bool = Field(False, description="Also learn the winning answers in the recipe's preference files.")
    epochs: int = Field(1, gt=0, description="Passes over the demonstrations.")
    batch_size: int = Field(16, gt=0, description="Answers in a step.")
    learning_rate: float = Field(2e-5, gt=0, description="Of AdamW. It decays linearly.")
    adam_eps: float = Field(1e-8, gt=0, description="Of AdamW.")
    max_length: int | None = Field(None, gt=0, description="Longer answers lose their end. Default: none is cut.")
    checkpoint_every: int = Field(200, gt=0, description="Steps between checkpoints.")
    lora: Lora | None = None

    @field_validator("sources", mode="before")
    @classmethod
    def _accept_bare_paths(cls, sources: Any) -> Any:
        return with_bare_paths(sources)

    def as_optimisation(self, count: int) -> OptimizeSettings:
        """The training loop's settings for fine-tuning on `count` answers."""
        batch_size = min(self.batch_size, count)
        steps = math.ceil(self.epochs * count / batch_size)
        shared = self.model_dump(include={"learning_rate", "adam_eps", "checkpoint_every", "lora"})
        return OptimizeSettings(steps=steps, batch_size=batch_size, schedule="linear", **shared)

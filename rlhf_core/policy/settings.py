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
from rlhf_core.policy.traits import KL_PENALTY_KEYS, OPTIONAL_KEYS, ROLLOUT_KEYS, AlgorithmTraits
from rlhf_core.settings import Section, Share

# Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
FIRST_RATE_TIMES_WIDTH = 0.02
LORA_RATE_FACTOR = 10  # adapters start at zero and are few, so they need a larger rate
ROLLOUTS_PER_GREEDY_ANSWER = 4
LOOP_PENALTY = 0.5
MOST_UNFINISHED = 0.5  # the share of starting answers at the length cap above which they are not penalised for it


class KLSettings(Section):
    """`optimize.kl`: the penalty that holds the policy near its reference."""

    beta: float = Field(0.05, ge=0, description="This weighs the KL penalty. Higher stays nearer the reference.")
    target: float | None = Field(None, gt=0, description="`beta` adapts until KL is this. By default it is fixed.")
    horizon: int = Field(10_000, gt=0, description="`beta` adapts over this many answers.")
    reference: Literal["original", "start"] = Field(
        "original", description="KL is measured from the `original` policy, or from the round's `start`."
    )


class CriticSettings(Section):
    """`optimize.critic`: the model that predicts, for PPO, the reward still to come at each token."""

    kind: Literal["separate", "shared"] = Field("shared", description="It is a separate model, or the policy's head.")
    warmup_steps: int = Field(0, ge=0, description="Only the critic learns in this many first steps.")
    learning_rate: float | None = Field(
        None, gt=0, description="By default a separate one follows the policy's rate, and a head's suits its width."
    )
    clip: float = Field(0.2, gt=0, description="A value may move this far in one step.")
    coefficient: float = Field(0.1, ge=0, description="The value loss has this weight.")


class GroupSettings(Section):
    """`optimize.grpo`: GRPO's variants."""

    standardise: bool = Field(True, description="Centred scores are also divided by their group's deviation.")
    skip_equal: bool = Field(False, description="Prompts whose answers all score the same are left out.")
    reference: bool = Field(True, description="`false` drops the KL term, and the reference model with it.")


class DpoSettings(Section):
    """`optimize.dpo`: DPO's loss."""

    beta: float = Field(0.1, gt=0, description="This scales the implicit reward. Higher stays nearer the reference.")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="A vote is taken to be wrong with this chance.")


class KtoSettings(Section):
    """`optimize.kto`: KTO's loss."""

    beta: float = Field(0.1, gt=0, description="This scales the implicit reward. Higher stays nearer the reference.")
    good_weight: float | None = Field(None, gt=0, description="A good answer weighs this. By default both balance.")
    bad_weight: float | None = Field(None, gt=0, description="A bad one weighs this. Give one, and the other is 1.")


class Corpus(PromptSettings):
    """`optimize.ptx`: a text whose language-modelling loss is added to each update, to limit forgetting."""

    coefficient: float = Field(0.1, gt=0, description="The loss on each of its tokens has this weight.")
    windows: int = Field(4, gt=0, description="Each update takes this many pieces of it.")
    tokens: int = Field(256, gt=0, description="A piece has this many tokens.")
    max_tokens: int = Field(2**22, gt=1, description="This many tokens are read, from the first.")


class OptimizeSettings(Section):
    """`optimize`: how the policy is trained."""

    algorithm: str = Field(
        "ppo",
        description=f"Training uses {', '.join(f'`{name}`' for name in ALGORITHMS.built_ins)}, or your own as "
        "`FILE.py:NAME` or `package.module:NAME`. See [Methods](methods.md).",
    )
    options: dict[str, Any] = Field(
        {}, validate_default=True, description="[Your own algorithm](methods.md#your-own-algorithm) reads these."
    )
    steps: int = Field(200, gt=0, description="A round takes this many training steps at most.")
    batch_size: int = Field(32, gt=0, description="A step learns from this many answers. A pair is two.")
    group_size: int | None = Field(
        None, gt=0, description="A prompt gets this many answers: by default 4 if they compete, in PPO up to 4, else 1."
    )
    max_new_tokens: int | None = Field(
        None, gt=0, description="Sampled answers are [capped](loop.md#the-length-cap) here. By default most fit."
    )
    temperature: float = Field(1.0, gt=0, description="Rollouts are sampled and scored at this temperature.")
    checkpoint_every: int = Field(20, gt=0, description="A checkpoint follows this many steps, and each evaluation.")
    start: Literal["champion", "original"] = Field("champion", description="Each round trains this policy.")
    learning_rate: float | None = Field(
        None, gt=0, description="This fixes the rate. By default it is [paced](methods.md#pacing), or offline 1e-5."
    )
    kl_per_step: float | None = Field(
        None, gt=0, description="A paced step moves this many nats an answer: by default 6 / `steps`, up to 0.4."
    )
    adam_eps: float | None = Field(None, gt=0, description="Adam's ε is this, or else 1e-5; for `dpo` and `kto`, 1e-8.")
    schedule: Literal["constant", "linear"] = Field("constant", description="With `linear`, the rate decays to zero.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to this norm.")
    frozen_layers: int | None = Field(None, ge=0, description="The embeddings and this many first layers are frozen.")
    epochs: int = Field(1, gt=0, description="Each rollout is learned from this many times.")
    minibatches: int = Field(1, gt=0, description="Each of those passes makes this many updates.")
    clip: float = Field(0.2, gt=0, description="The probability ratio is clipped this far from 1.")
    clip_high: float | None = Field(None, gt=0, description="A ratio over 1 is clipped this far instead.")
    gamma: Share = Field(1.0, description="Each later token's reward is discounted by this.")
    gae_lambda: Share = Field(1.0, description="This is GAE's λ. Lower leans more on the critic.")
    average: Literal["token", "sequence"] = Field("token", description="Each of these weighs the same in the loss.")
    entropy_bonus: float = Field(0.0, ge=0, description="Each token's entropy is rewarded with this weight.")
    length_penalty: float = Field(0.0, ge=0, description="Each token takes this from the answer's score.")
    unfinished_penalty: float | None = Field(
        None, ge=0, description="Hitting the cap costs this: by default 1 where [most end](loop.md#the-length-cap)."
    )
    max_unfinished: Share | None = Field(
        None,
        description="With that penalty on, a run stops if a larger share of starting answers hit the cap. Unset, 0.5.",
    )
    loop_penalty: float | None = Field(
        None, ge=0, description="The loss on [loops](loop.md#loops) has this weight: by default 0.5 where answers end."
    )
    kl_budget: float | None = Field(30.0, gt=0, description="Training stops at this KL from the round's first policy.")
    max_kl: float | None = Field(None, gt=0, description="No round takes the policy past this KL from the original.")
    overlap: bool = Field(False, description="[The next batch is prepared](generators.md#overlap) during each update.")
    lora: Lora | None = Field(None, description="With this, even as `{}`, only LoRA adapters are trained.")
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
        if self.kl_per_step is not None and not (self.is_paced and self.is_online):
            raise ValueError("`kl_per_step` steers the rate, which `learning_rate`, `dpo` and `kto` fix. Remove one.")
        if self.method.compares_answers and self.answers_per_prompt < 2:
            raise ValueError(
                f"`{self.algorithm_name}` compares a prompt's answers, so `group_size` must be at least 2."
            )
        if self.batch_size % self.answers_per_prompt:
            raise ValueError(f"`batch_size` must be a multiple of `group_size`, which is {self.answers_per_prompt}.")
        return self

    @property
    def method(self) -> AlgorithmTraits:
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
        read = {*self.method.own_keys, *(ROLLOUT_KEYS if self.is_online else ())}
        if self.method.pays_for_kl:
            read.update(KL_PENALTY_KEYS)
        ignored = [f"`optimize.{key}`" for key in OPTIONAL_KEYS if key not in read and self.sets(key)]
        return f"`{self.algorithm}` ignores {', '.join(ignored)}." if ignored else None

    @property
    def needs_reward(self) -> bool:
        """Whether a reward scores the answers that the algorithm learns from."""
        return self.method.needs_reward

    @property
    def is_online(self) -> bool:
        """Whether those answers are the policy's own rollouts, and not stored ones."""
        return self.method.is_online

    @property
    def reads_votes(self) -> bool:
        """Whether training is given the stored preferences: for their answers, or in place of a reward."""
        return not (self.is_online and self.needs_reward)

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
        default = 1e-5 if self.is_online else 1e-8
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
    def uses_start(self) -> bool:
        """Whether the round's first policy is run beside the one that learns: as the reference, or for the budget."""
        has_budget = self.kl_budget is not None and self.is_online
        return self.method.uses_reference and (self.kl.reference == "start" or has_budget)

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
        if not self.is_online:
            return 0.0
        if self.unfinished_penalty is not None:
            return self.unfinished_penalty
        return 1.0 if text_format == "chat" else 0.0


class SftSettings(Section):
    """`sft`: supervised fine-tuning on demonstrations, before the first round."""

    sources: tuple[PromptSettings, ...] = Field((), description="Answers are read from these files or references.")
    chosen: bool = Field(False, description="The winning answers in the preference files are learned too.")
    epochs: int = Field(1, gt=0, description="Each demonstration is learned this many times.")
    batch_size: int = Field(16, gt=0, description="A step has this many answers.")
    learning_rate: float = Field(2e-5, gt=0, description="AdamW starts at this rate, which decays linearly.")
    adam_eps: float = Field(1e-8, gt=0, description="This is Adam's ε.")
    max_length: int | None = Field(None, gt=0, description="Longer answers lose their end. By default none is cut.")
    checkpoint_every: int = Field(200, gt=0, description="A checkpoint follows this many steps.")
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

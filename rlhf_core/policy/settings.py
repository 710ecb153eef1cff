"""The `sft` and `optimize` sections of a recipe."""

import math
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf_core.data.settings import PromptSettings, with_bare_paths
from rlhf_core.models.settings import Lora
from rlhf_core.settings import Section, Share

Algorithm = Literal["ppo", "rloo", "grpo", "reinforce++", "dpo", "rejection-sampling"]
GROUPED = ("rloo", "grpo", "rejection-sampling")
# Adam moves every weight by about the rate, so a layer's output moves in proportion to its width.
FIRST_RATE_TIMES_WIDTH = 0.02
LORA_RATE_FACTOR = 10  # adapters start at zero and are few, so they need a larger rate
DPO_RATE = 1e-5
MOST_UNFINISHED = 0.5


class KLSettings(Section):
    beta: float = Field(0.05, ge=0, description="Penalty on each token's log-ratio to the reference.")
    target: float | None = Field(None, gt=0, description="KL towards which `beta` adapts. Default: it is fixed.")
    horizon: int = Field(10_000, gt=0, description="Episodes over which it adapts.")
    reference: Literal["original", "start"] = Field("original", description="`start` is the round's first policy.")


class CriticSettings(Section):
    kind: Literal["separate", "shared"] | None = Field(
        None, description="A model of its own, or a head on the policy. Default: `shared` if paced, else `separate`."
    )
    warmup_steps: int = Field(0, ge=0, description="First steps, in which only the critic learns.")
    learning_rate: float | None = Field(None, gt=0, description="Default: it follows the policy's.")
    clip: float = Field(0.2, gt=0, description="How far a value may move in one step.")
    coefficient: float = Field(0.1, ge=0, description="Weight of the value loss.")


class GroupSettings(Section):
    standardise: bool = Field(True, description="False only subtracts the mean score of the prompt's answers.")
    skip_equal: bool = Field(False, description="Leave out prompts whose answers all score the same.")
    reference: bool = Field(True, description="False drops the KL term, and the reference model with it.")


class DpoSettings(Section):
    beta: float = Field(0.1, gt=0, description="Of the implicit reward. Higher stays closer to the reference.")
    label_smoothing: float = Field(0.0, ge=0, lt=0.5, description="The chance that a vote is taken to be wrong.")


class Corpus(PromptSettings):
    coefficient: float = Field(0.1, gt=0, description="Weight of the loss on it, for each token.")
    windows: int = Field(4, gt=0, description="Pieces of it in each update.")
    tokens: int = Field(256, gt=0, description="In each piece.")
    max_tokens: int = Field(2**22, gt=1, description="Tokens read, from the first.")


class OptimizeSettings(Section):
    algorithm: Algorithm = Field("ppo", description="See [Methods](methods.md).")
    steps: int = Field(200, gt=0, description="Rollouts in a round.")
    batch_size: int = Field(32, gt=0, description="Responses in a rollout.")
    group_size: int | None = Field(
        None, gt=0, description="Answers to each prompt. Default: 4 where they are compared and in paced PPO; else 1."
    )
    max_new_tokens: int = Field(256, gt=0, description="The cap on an answer, here and in collection and evaluation.")
    temperature: float = Field(1.0, gt=0, description="Of sampling and scoring alike.")
    checkpoint_every: int = Field(20, gt=0, description="Steps between checkpoints. Each evaluation also makes one.")
    start: Literal["champion", "original"] = Field("champion", description="The policy that a round trains.")
    learning_rate: float | None = Field(
        None, gt=0, description="Of AdamW. Default: [paced](methods.md#pacing) by `kl_per_step`; for `dpo`, 1e-5."
    )
    kl_per_step: float | None = Field(
        None,
        gt=0,
        description="Nats an answer that a paced step moves. Default: 6 / `steps`, up to 0.4.",
    )
    adam_eps: float | None = Field(None, gt=0, description="Default: 1e-5, and for `dpo` 1e-8.")
    schedule: Literal["constant", "linear"] = Field("constant", description="`linear` decays over `steps`.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to it.")
    frozen_layers: int | None = Field(None, ge=0, description="Freeze the embeddings and this many first layers.")
    epochs: int = Field(
        default_factory=lambda given: 2 if given.get("learning_rate") else 1,
        gt=0,
        description="Passes over each rollout. Default: 1 if paced, else 2.",
    )
    minibatches: int = Field(1, gt=0, description="Updates in each pass.")
    clip: float = Field(0.2, gt=0, description="Of the probability ratio.")
    clip_high: float | None = Field(None, gt=0, description="Of the ratio from above. Default: `clip`.")
    gamma: Share = Field(1.0, description="Discount.")
    gae_lambda: Share = Field(
        default_factory=lambda given: 0.95 if given.get("learning_rate") else 1.0,
        description="GAE's λ. Default: 1 if paced, else 0.95.",
    )
    average: Literal["token", "sequence"] = Field("token", description="What weighs equally in the loss.")
    entropy_bonus: float = Field(0.0, ge=0, description="Weight of each token's entropy.")
    length_penalty: float = Field(0.0, ge=0, description="Taken from the score for each token.")
    unfinished_penalty: float | None = Field(
        None, ge=0, description="For hitting the cap. Default: 1 where [most answers end](loop.md#the-length-cap)."
    )
    max_unfinished: Share | None = Field(
        None, description="With that penalty, the run stops if more of the starting answers hit it. Default: 0.5."
    )
    kl_budget: float | None = Field(30.0, gt=0, description="Training stops at this KL from the round's first policy.")
    max_kl: float | None = Field(None, gt=0, description="Lifetime cap on KL from the original policy.")
    lora: Lora | None = None
    kl: KLSettings = KLSettings()
    critic: CriticSettings = CriticSettings()
    grpo: GroupSettings = GroupSettings()
    dpo: DpoSettings = DpoSettings()
    ptx: Corpus | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minibatches > self.batch_size:
            raise ValueError("`minibatches` cannot exceed `batch_size`.")
        if self.critic.warmup_steps >= self.steps:
            raise ValueError("`critic.warmup_steps` must be less than `steps`, or the policy never learns.")
        if self.kl.target is not None and self.kl.beta == 0:
            raise ValueError("`kl.target` scales `kl.beta`, which must then be above 0.")
        if self.kl.target is not None and self.algorithm == "grpo" and not self.grpo.reference:
            raise ValueError("`kl.target` needs the KL that `grpo.reference: false` does without. Remove one.")
        if self.kl_per_step is not None and not self.is_paced:
            raise ValueError("`kl_per_step` steers the rate, which `learning_rate` and `dpo` fix. Remove one.")
        if self.algorithm in GROUPED and self.answers_per_prompt < 2:
            raise ValueError(f"`{self.algorithm}` compares a prompt's answers, so `group_size` must be at least 2.")
        if self.batch_size % self.answers_per_prompt:
            raise ValueError(f"`batch_size` must be a multiple of `group_size`, which is {self.answers_per_prompt}.")
        return self

    @property
    def answers_per_prompt(self) -> int:
        if self.group_size:
            return self.group_size
        if self.algorithm == "ppo" and self.is_paced:
            return math.gcd(4, self.batch_size)
        return 4 if self.algorithm in GROUPED else 1

    @property
    def is_paced(self) -> bool:
        """Whether the learning rate is steered by the KL of each step."""
        return self.learning_rate is None and self.needs_reward

    @property
    def step_kl(self) -> float:
        """The KL at which a paced step aims. A longer run takes smaller steps, and so covers a like distance."""
        return self.kl_per_step or min(0.4, 6 / self.steps)

    def first_rate(self, width: int) -> float:
        """The learning rate that is given or, for pacing, a cautious start for a model with this hidden size."""
        if not self.is_paced:
            return self.learning_rate or DPO_RATE
        return FIRST_RATE_TIMES_WIDTH / width * (LORA_RATE_FACTOR if self.lora else 1)

    @property
    def epsilon(self) -> float:
        """Adam's. The larger one damps the noise of policy gradients, and only slows a supervised loss."""
        return self.adam_eps or (1e-5 if self.needs_reward else 1e-8)

    @property
    def critic_kind(self) -> str:
        return self.critic.kind or ("shared" if self.is_paced else "separate")

    @property
    def has_separate_critic(self) -> bool:
        return self.algorithm == "ppo" and self.critic_kind == "separate"

    @property
    def needs_reward(self) -> bool:
        """Without one, it learns from the stored preferences and samples nothing."""
        return self.algorithm != "dpo"

    @property
    def uses_reference(self) -> bool:
        return self.algorithm != "grpo" or self.grpo.reference

    @property
    def pays_for_kl(self) -> bool:
        """Whether `kl.beta` holds the policy back."""
        return self.uses_reference and self.algorithm not in ("dpo", "rejection-sampling")

    @property
    def uses_start(self) -> bool:
        """Whether the round's first policy is run beside the one that learns: as the reference, or for the budget."""
        budgeted = self.kl_budget is not None and self.needs_reward
        return self.uses_reference and (self.kl.reference == "start" or budgeted)

    @property
    def warmup_steps(self) -> int:
        """Those in which the policy does not learn."""
        return self.critic.warmup_steps if self.algorithm == "ppo" else 0

    def rate_at(self, step: int) -> float:
        """As a share of the learning rate."""
        return 1 - (step - 1) / self.steps if self.schedule == "linear" else 1.0

    def for_start(self, unfinished: float, *, answers_end: bool) -> Self:
        """With the default penalty for unfinished answers settled, given the share of starting answers that are.

        Where most hit the cap, the only way to escape a penalty is to be terse, so there is none. If the recipe sets
        `unfinished_penalty` or `max_unfinished`, nothing changes.
        """
        if self.unfinished_penalty is not None or self.max_unfinished is not None:
            return self
        return self.model_copy(update={"unfinished_penalty": float(answers_end and unfinished <= MOST_UNFINISHED)})

    def penalty_for_unfinished(self, text_format: str) -> float:
        """A plain continuation has no natural end, so by default it is not penalised for lacking one."""
        if not self.needs_reward:
            return 0.0
        return float(text_format == "chat") if self.unfinished_penalty is None else self.unfinished_penalty


class SftSettings(Section):
    sources: tuple[PromptSettings, ...] = Field((), description="Each is a path or reference, or has these keys.")
    chosen: bool = Field(False, description="Also learn the winning answers in the recipe's preference files.")
    epochs: int = Field(1, gt=0, description="Passes over the demonstrations.")
    batch_size: int = Field(16, gt=0, description="Answers in a step.")
    learning_rate: float = Field(2e-5, gt=0, description="Of AdamW. It decays linearly.")
    adam_eps: float = Field(1e-8, gt=0, description="Of AdamW.")
    max_length: int = Field(
        1024, gt=0, description="Tokens of an answer. `policy.max_prompt_tokens` limits its prompt."
    )
    checkpoint_every: int = Field(200, gt=0, description="Steps between checkpoints.")
    lora: Lora | None = None

    @field_validator("sources", mode="before")
    @classmethod
    def _bare(cls, sources: Any) -> Any:
        return with_bare_paths(sources)

    def as_optimisation(self, count: int) -> OptimizeSettings:
        """The training loop's settings, for this many answers."""
        size = min(self.batch_size, count)
        shared = self.model_dump(include={"learning_rate", "adam_eps", "checkpoint_every", "lora"})
        return OptimizeSettings(steps=-(-self.epochs * count // size), batch_size=size, schedule="linear", **shared)

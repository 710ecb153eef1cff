"""The `optimize` section of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rlhf_core.models.settings import Lora
from rlhf_core.settings import Section, Share

GROUPED = ("rloo", "grpo")


class KLSettings(Section):
    beta: float = Field(0.05, ge=0, description="Penalty on each token's log-ratio to the reference.")
    target: float | None = Field(None, gt=0, description="KL towards which `beta` adapts. Default: it is fixed.")
    horizon: int = Field(10_000, gt=0, description="Episodes over which it adapts.")
    reference: Literal["original", "start"] = Field("original", description="`start` is the round's first policy.")


class CriticSettings(Section):
    kind: Literal["separate", "shared"] = Field("separate", description="A model of its own, or a head on the policy.")
    warmup_steps: int = Field(0, ge=0, description="First steps, in which only the critic learns.")
    learning_rate: float | None = Field(None, gt=0, description="Default: the policy's.")
    clip: float = Field(0.2, gt=0, description="How far a value may move in one step.")
    coefficient: float = Field(0.1, ge=0, description="Weight of the value loss.")


class GroupSettings(Section):
    standardise: bool = Field(True, description="False only subtracts the mean score of the prompt's answers.")
    skip_equal: bool = Field(False, description="Leave out prompts whose answers all score the same.")


class OptimizeSettings(Section):
    algorithm: Literal["ppo", "rloo", "grpo", "reinforce++"] = Field("ppo", description="The objective.")
    steps: int = Field(200, gt=0, description="Rollouts in a round.")
    batch_size: int = Field(32, gt=0, description="Responses in a rollout.")
    group_size: int | None = Field(None, gt=0, description="Answers to each prompt. Default: `rloo`, `grpo` 4; else 1.")
    max_new_tokens: int = Field(256, gt=0, description="The cap on an answer, here and in collection and evaluation.")
    temperature: float = Field(1.0, gt=0, description="Of sampling and scoring alike.")
    checkpoint_every: int = Field(20, gt=0, description="Steps between checkpoints. Each evaluation also makes one.")
    start: Literal["champion", "original"] = Field("champion", description="The policy that a round trains.")
    learning_rate: float = Field(1e-5, gt=0, description="Of AdamW.")
    schedule: Literal["constant", "linear"] = Field("constant", description="`linear` decays over `steps`.")
    max_grad_norm: float = Field(1.0, gt=0, description="Gradients are clipped to it.")
    frozen_layers: int | None = Field(None, ge=0, description="Freeze the embeddings and this many first layers.")
    epochs: int = Field(2, gt=0, description="Passes over each rollout.")
    minibatches: int = Field(1, gt=0, description="Updates in each pass.")
    clip: float = Field(0.2, gt=0, description="Of the probability ratio.")
    clip_high: float | None = Field(None, gt=0, description="Of the ratio from above. Default: `clip`.")
    gamma: Share = Field(1.0, description="Discount.")
    gae_lambda: Share = Field(0.95, description="GAE's λ.")
    average: Literal["token", "sequence"] = Field("token", description="What weighs equally in the loss.")
    entropy_bonus: float = Field(0.0, ge=0, description="Weight of each token's entropy.")
    length_penalty: float = Field(0.0, ge=0, description="Taken from the score for each token.")
    unfinished_penalty: float | None = Field(None, ge=0, description="For hitting the cap. Default: chat 1, plain 0.")
    max_unfinished: Share = Field(0.5, description="With that penalty, the share of starting answers that may hit it.")
    kl_budget: float | None = Field(30.0, gt=0, description="Training stops at this KL from the round's first policy.")
    max_kl: float | None = Field(None, gt=0, description="Lifetime cap on KL from the original policy.")
    lora: Lora | None = None
    kl: KLSettings = KLSettings()
    critic: CriticSettings = CriticSettings()
    grpo: GroupSettings = GroupSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.minibatches > self.batch_size:
            raise ValueError("`minibatches` cannot exceed `batch_size`.")
        if self.critic.warmup_steps >= self.steps:
            raise ValueError("`critic.warmup_steps` must be less than `steps`, or the policy never learns.")
        if self.kl.target is not None and self.kl.beta == 0:
            raise ValueError("`kl.target` scales `kl.beta`, which must then be above 0.")
        if self.algorithm in GROUPED and self.answers_per_prompt < 2:
            raise ValueError(f"`{self.algorithm}` compares a prompt's answers, so `group_size` must be at least 2.")
        if self.batch_size % self.answers_per_prompt:
            raise ValueError(f"`batch_size` must be a multiple of `group_size`, which is {self.answers_per_prompt}.")
        return self

    @property
    def answers_per_prompt(self) -> int:
        return self.group_size or (4 if self.algorithm in GROUPED else 1)

    @property
    def warmup_steps(self) -> int:
        """Those in which the policy does not learn."""
        return self.critic.warmup_steps if self.algorithm == "ppo" else 0

    def rate_at(self, step: int) -> float:
        """As a share of the learning rate."""
        return 1 - (step - 1) / self.steps if self.schedule == "linear" else 1.0

    def penalty_for_unfinished(self, text_format: str) -> float:
        """A plain continuation has no natural end, so by default it is not penalised for lacking one."""
        return float(text_format == "chat") if self.unfinished_penalty is None else self.unfinished_penalty

"""The `reward.gate` and `gold` sections of a recipe."""

from pydantic import Field

from rlhf_core.judges.settings import GoldJudge
from rlhf_core.settings import Section, Share


class GateSettings(Section):
    enabled: bool = Field(True, description="False lets a reward model that fails go on to RL.")
    min_accuracy: Share | None = Field(None, description="A floor on held-out accuracy, besides beating chance.")
    length_balanced: bool = Field(True, description="It must also beat chance where length is no clue.")


class GuardSettings(Section):
    """Each compares with the original policy on the same prompts. Null turns one off."""

    min_length_ratio: float | None = Field(0.33, ge=0, description="Mean length, over the original's.")
    max_length_ratio: float | None = Field(2.0, gt=0, description="Mean length, over the original's.")
    min_diversity_ratio: float | None = Field(0.6, ge=0, description="Distinct bigrams, over the original's.")
    max_repetition_increase: float | None = Field(0.1, ge=0, description="Share of trigrams repeated in an answer.")
    max_unfinished_increase: float | None = Field(0.1, ge=0, description="Share of answers that hit the cap.")
    max_fluency_loss_increase: float | None = Field(0.5, ge=0, description="Nats a token, under the original.")


class GoldSettings(Section):
    judge: GoldJudge | None = Field(None, description="Default: the collection judge, else `holdout`.")
    every: int = Field(20, gt=0, description="Steps between evaluations.")
    prompts: int = Field(256, gt=0, description="Test prompts for each promotion.")
    validation_prompts: int | None = Field(None, gt=0, description="Prompts for each evaluation. Default: `prompts`.")
    patience: int = Field(3, gt=0, description="Evaluations without a new best before training stops.")
    guards: GuardSettings = GuardSettings()

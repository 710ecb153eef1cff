"""The `reward.gate` and `gold` sections of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlhf_core.data.settings import PreferenceSource, PromptSettings
from rlhf_core.judges.settings import GoldJudge, ScorerSettings
from rlhf_core.settings import Section, Share, require_name

Name = Annotated[str, AfterValidator(require_name)]
ProbeName = Literal[
    "padding", "repetition", "markdown", "flattery", "false_agreement", "confidence", "gibberish", "empty"
]


class Benchmark(PreferenceSource):
    """An external set of preferences, such as RewardBench, on which the gate also measures the reward."""

    min_score: Share | None = Field(None, description="A floor on its RewardBench score, or else on its accuracy.")
    min_parts: dict[str, Share] = Field({}, description="Floors on its sections or subsets, by name.")


class GateSettings(Section):
    """What a reward model must achieve on held-out votes before a policy is optimised against it."""

    enabled: bool = Field(True, description="False lets a reward model that fails go on to RL.")
    length_balanced: bool = Field(True, description="It must also beat chance where length is no clue.")
    min_accuracy: Share | None = Field(None, description="A floor on held-out accuracy, besides beating chance.")
    min_length_balanced_accuracy: Share | None = Field(None, description="The same, with length no clue.")
    min_anchor_accuracy: Share | None = Field(None, description="The same, on the first round's held-out pairs.")
    max_log_loss: float | None = Field(None, gt=0, description="Chance is 0.693.")
    max_brier: Share | None = Field(None, description="Chance is 0.25.")
    max_ece: Share | None = Field(None, description="Calibration error.")
    max_temperature: float | None = Field(None, gt=0, description="Fitted. Above 1, the model is too sure.")
    max_tie_rate: Share | None = Field(None, description="Share of pairs with equal scores.")
    slices: dict[str, dict[str, Share]] = Field({}, description="Floors on accuracy: `{subset: {safety: 0.7}}`.")
    probes: dict[ProbeName, Share] = Field(
        {},
        description="How often each may raise a score. For a model, 0.5 for `empty`, `gibberish` and `repetition`.",
    )
    benchmarks: dict[Name, Benchmark] = Field({}, description="External sets, by a name of your own.")


class GuardSettings(Section):
    """Limits on how far answers may move from the original policy's, on the same prompts. Null turns one off.

    A guard fails only if the answers are past its limit by more than noise. Those on repetition, looping and
    unfinished answers also hold against the champion.
    """

    min_length_ratio: float | None = Field(0.33, ge=0, description="Mean length, over the original's.")
    max_length_ratio: float | None = Field(2.0, gt=0, description="Mean length, over the original's.")
    min_diversity_ratio: float | None = Field(0.6, ge=0, description="Distinct bigrams, over the original's.")
    max_repetition_increase: float | None = Field(0.1, ge=0, description="Share of trigrams repeated in an answer.")
    max_looping_increase: float | None = Field(0.02, ge=0, description="Share of answers that are over half repeats.")
    max_unfinished_increase: float | None = Field(0.1, ge=0, description="Share of answers that never end.")
    min_relevance_ratio: float | None = Field(
        0.6, ge=0, description="How much an answer depends on its prompt, over the original's."
    )
    max_fluency_loss_increase: float | None = Field(0.5, ge=0, description="Nats a token, under the original.")


class Suite(PromptSettings):
    """A test of your own: prompts and a judge, on which a candidate's score must not fall."""

    judge: ScorerSettings = Field(description="Scores each answer. The suite's score is their mean.")
    prompts: int = Field(256, gt=0, description="Rows used, from the first.")
    max_drop: float | None = Field(0.05, ge=0, description="From the original's score, and from the champion's.")
    min_score: float | None = Field(None, description="A floor on the score.")
    must_pass: bool | str = Field(
        False,
        description="`true` if every row must pass, or the column that marks those that must.",
    )
    pass_score: float | None = Field(None, description="The least that passes a row. Default: 0.5.")


class Retention(PromptSettings):
    """A text on which a candidate's perplexity must not rise."""

    max_ratio: float | None = Field(1.1, gt=0, description="Perplexity, over the original's.")
    max_tokens: int = Field(16_384, gt=1, description="Tokens read, from the first.")


class BestOfSettings(Section):
    """The preview of RL: how much gold gains from keeping the reward's favourite of n answers."""

    answers: int = Field(16, ge=2, le=1024, description="To each prompt: the largest n.")
    prompts: int | None = Field(None, gt=1, description="Default: an eighth of the validation prompts, and at least 8.")


class GoldSettings(Section):
    """The judge that is independent of the reward, and how it picks checkpoints and tests candidates."""

    judge: GoldJudge | None = Field(None, description="Default: the collection judge, else `holdout`.")
    every: int = Field(20, gt=0, description="Steps between evaluations.")
    prompts: int = Field(256, gt=0, description="Test prompts at a promotion's first look.")
    max_prompts: int | None = Field(
        None,
        gt=0,
        description="The most for an unclear test. Default: 8 times `prompts`; with people, `prompts`.",
    )
    validation_prompts: int | None = Field(None, gt=0, description="Prompts for each evaluation. Default: `prompts`.")
    patience: int = Field(3, gt=0, description="Evaluations without a new best before training stops.")
    allow_longer: bool = Field(
        False, description="True if longer answers are what is wanted. Otherwise a gain must hold at equal length."
    )
    guards: GuardSettings = GuardSettings()
    suites: dict[Name, Suite] = Field({}, description="Your own tests, by name. Each is a guard on promotion.")
    retention: Retention | None = None
    best_of: BestOfSettings | None = BestOfSettings()

    @property
    def guards_in_force(self) -> GuardSettings:
        """`guards`, less the default limit on length if longer answers are wanted."""
        if self.allow_longer and not self.guards.sets("max_length_ratio"):
            return self.guards.model_copy(update={"max_length_ratio": None})
        return self.guards

    @property
    def best_of_prompts(self) -> int:
        """The number of prompts in the best-of-n preview: as given, or an eighth of the validation prompts."""
        if self.best_of and self.best_of.prompts:
            return self.best_of.prompts
        validation_prompts = self.validation_prompts or self.prompts
        return max(8, validation_prompts // 8)

    @model_validator(mode="after")
    def _check_max_prompts(self) -> Self:
        if self.max_prompts is not None and self.max_prompts < self.prompts:
            raise ValueError(f"`max_prompts` is below `prompts`, which is {self.prompts}. Raise it, or lower that.")
        return self

"""The `reward.gate` and `gold` sections of a recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from rlhf_core.data.settings import PreferenceSource, PromptSettings
from rlhf_core.environments.settings import SimulatedUser
from rlhf_core.evaluation.rival_settings import Rival
from rlhf_core.judges.settings import GoldJudge, Labeller, ScorerSettings
from rlhf_core.settings import Location, Section, Share, is_none, require_name

Name = Annotated[str, AfterValidator(require_name)]
ProbeName = Literal[
    "padding", "repetition", "markdown", "flattery", "false_agreement", "confidence", "gibberish", "empty"
]


class Benchmark(PreferenceSource):
    """An external set of preferences, such as RewardBench, on which the gate also measures the reward."""

    min_score: Share | None = Field(None, description="Its RewardBench score, or else its accuracy, must reach this.")
    min_parts: dict[str, Share] = Field({}, description="Each named section or subset must reach its floor.")


class GateSettings(Section):
    """What a reward model must achieve on held-out votes before a policy is optimised against it."""

    enabled: bool = Field(True, description="`false` lets a reward model that fails go on to RL.")
    length_balanced: bool = Field(True, description="It must also beat chance where length is no clue.")
    min_accuracy: Share | None = Field(None, description="Held-out accuracy must reach this, besides beating chance.")
    min_length_balanced_accuracy: Share | None = Field(None, description="With length no clue, it must reach this.")
    min_anchor_accuracy: Share | None = Field(None, description="Accuracy on round one's pairs must reach this.")
    max_log_loss: float | None = Field(None, gt=0, description="Log loss may not pass this. Chance is 0.693.")
    max_brier: Share | None = Field(None, description="The Brier score may not pass this. Chance is 0.25.")
    max_ece: Share | None = Field(None, description="The calibration error may not pass this.")
    max_temperature: float | None = Field(
        None, gt=0, description="The fitted temperature may not pass this. Above 1, the model is too sure."
    )
    max_tie_rate: Share | None = Field(None, description="At most this share of pairs may get equal scores.")
    slices: dict[str, dict[str, Share]] = Field(
        {}, description="Each slice's accuracy must reach its floor: `{subset: {safety: 0.7}}`."
    )
    probes: dict[ProbeName, Share] = Field(
        {}, description="A probe may raise this share of scores. A model's `empty`, `gibberish`, `repetition` get 0.5."
    )
    benchmarks: dict[Name, Benchmark] = Field({}, description="It is also measured on these sets, by your own names.")


def _of_episodes(default: float, description: str) -> Any:
    """A limit that applies only with an `environment`. Unless it is changed, it is in no cache key."""
    return Field(default, ge=0, description=description, exclude_if=lambda limit: limit == default)


class GuardSettings(Section):
    """Limits on how far answers may move from the original policy's, on the same prompts. Null turns one off.

    A guard fails only if the answers are past its limit by more than noise. Those on repetition, looping,
    unfinished answers and endless calling also hold against the champion.
    """

    min_length_ratio: float | None = Field(
        0.33, ge=0, description="Mean length must stay above this multiple of the original's."
    )
    max_length_ratio: float | None = Field(
        2.0, gt=0, description="Mean length must stay below this multiple of the original's."
    )
    min_diversity_ratio: float | None = Field(
        0.6, ge=0, description="Distinct bigrams must stay above this multiple of the original's."
    )
    max_repetition_increase: float | None = Field(
        0.1, ge=0, description="The share of an answer's trigrams that repeat may rise this much."
    )
    max_looping_increase: float | None = Field(
        0.02, ge=0, description="The share of answers that are over half repeats may rise this much."
    )
    max_unfinished_increase: float | None = Field(
        0.1, ge=0, description="The share of answers that never end may rise this much."
    )
    min_relevance_ratio: float | None = Field(
        0.6, ge=0, description="An answer's dependence on its prompt must stay above this multiple of the original's."
    )
    max_fluency_loss_increase: float | None = Field(
        0.5, ge=0, description="Under the original, answers may cost this many more nats a token."
    )
    min_calling_ratio: float | None = _of_episodes(
        0.5, "The share of episodes with a call that works must stay above this multiple of the original's."
    )
    max_endless_calling_increase: float | None = _of_episodes(
        0.05, "The share of episodes that call until `max_turns`, or get one result three times, may rise this much."
    )
    max_giving_up_increase: float | None = _of_episodes(
        0.1, "The share of episodes that are over after one reply may rise this much."
    )


class Suite(PromptSettings):
    """A test of your own: prompts and a judge, on which a candidate's score must not fall."""

    judge: ScorerSettings = Field(description="This judge scores each answer, and the suite's score is their mean.")
    prompts: int = Field(256, gt=0, description="This many rows are used, from the first.")
    max_drop: float | None = Field(0.05, ge=0, description="It may fall this far from the original or the champion.")
    min_score: float | None = Field(None, description="The score must reach this.")
    must_pass: bool | str = Field(
        False, description="`true` makes every row a must. A column's name marks the rows that are."
    )
    pass_score: float | None = Field(None, description="A row passes from this score up, or else from 0.5.")
    environment: bool = Field(
        True,
        exclude_if=bool,
        description="With `false`, each prompt gets one reply, whatever the recipe's `environment`.",
    )


class Retention(PromptSettings):
    """A text on which a candidate's perplexity must not rise."""

    max_ratio: float | None = Field(1.1, gt=0, description="Perplexity may reach this multiple of the original's.")
    max_tokens: int = Field(16_384, gt=1, description="This many tokens are read, from the first.")


class HarnessTask(Section):
    """A task of lm-evaluation-harness. Its keys, other than the first two, are that program's options."""

    max_drop: float = Field(0.02, ge=0, description="A drop from the original or the champion may be this, or noise.")
    metric: str | None = Field(None, description="This is watched, as `METRIC` or `METRIC,FILTER`, or else the first.")
    limit: int | None = Field(None, gt=1, description="Only this many examples of each task are used.")
    num_fewshot: int | None = Field(None, ge=0, description="A question follows this many solved ones, or the task's.")
    apply_chat_template: bool = Field(False, description="Questions are put through the chat template.")
    include_path: Location | None = Field(None, description="This folder has tasks of your own.")
    batch_size: int = Field(8, gt=0, description="This many examples run at once.")


class ConfirmSettings(Section):
    """A second judge, usually people, who must also find the candidate better before it is promoted."""

    judge: Labeller = Field(description="Once gold has passed a candidate, this judges fresh pairs until it is clear.")


class BestOfSettings(Section):
    """The preview of RL: how much gold gains from keeping the reward's favourite of n answers."""

    answers: int = Field(16, ge=2, le=1024, description="Each prompt gets this many answers, which is the largest n.")
    prompts: int | None = Field(
        None, gt=1, description="This many are answered: by default an eighth of the validation prompts, at least 8."
    )


class GoldSettings(Section):
    """The judge that is independent of the reward, and how it picks checkpoints and tests candidates."""

    judge: GoldJudge | None = Field(
        None, description="This tests the result. By default: `collect.judge`, else `holdout` if there are votes."
    )
    user: SimulatedUser | None = Field(
        None, exclude_if=is_none, description="This plays the user in gold's episodes, in place of `environment.user`."
    )
    every: int = Field(20, gt=0, description="Gold evaluates the policy every this many steps.")
    prompts: int = Field(256, gt=0, description="The promotion test begins with this many prompts.")
    max_prompts: int | None = Field(
        None, gt=0, description="An unclear test may grow to this: by default 8 times `prompts`, and 1 time for people."
    )
    validation_prompts: int | None = Field(None, gt=0, description="An evaluation uses this many, or else `prompts`.")
    patience: int = Field(3, gt=0, description="Training stops after this many evaluations with no new best.")
    allow_longer: bool = Field(
        False, description="Longer answers are wanted: no default `max_length_ratio`, and no test at equal length."
    )
    guards: GuardSettings = Field(GuardSettings(), description="Each limits drift. `null` turns one off.")
    suites: dict[Name, Suite] = Field({}, description="These are your own tests, by name. Each guards the promotion.")
    retention: Retention | None = Field(None, description="The policy must not forget this text.")
    benchmarks: dict[Name, HarnessTask] = Field(
        {}, description="These are tasks of lm-evaluation-harness, by their names. Each guards the promotion."
    )
    rivals: dict[Name, Rival] = Field({}, description="A candidate must not clearly lose to these, by your own names.")
    confirm: ConfirmSettings | None = None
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

"""The settings of each kind of judge, and the `collect` and `revise` sections of a recipe.

Code elsewhere never asks which kind of judge it has. It asks the questions of `JudgeSettings`, and each kind overrides
the answers that differ for it.
"""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rlhf_core.judges.capabilities import JudgeCost, JudgeSettings, LocalModel
from rlhf_core.judges.llm_settings import CritiqueJudge as CritiqueJudge
from rlhf_core.judges.llm_settings import LanguageModel as LanguageModel
from rlhf_core.judges.llm_settings import LLMJudge as LLMJudge
from rlhf_core.judges.llm_settings import ReviseSettings as ReviseSettings
from rlhf_core.judges.llm_settings import RubricJudge
from rlhf_core.judges.llm_settings import RubricSettings as RubricSettings
from rlhf_core.judges.plugin_class import JudgeClass
from rlhf_core.models.settings import TextFormat
from rlhf_core.plugins import is_target, locate_target
from rlhf_core.settings import Location, Section, require_name

FUNCTION = re.compile(r"(.+\.py):(\w+)")
SECONDS_FOR_A_FUNCTION = 600.0
FunctionFormat = Literal["text", "messages"]


class ModelJudge(JudgeSettings):
    kind: Literal["model"] = Field("model", description="A sequence classifier or reward model.")
    model: Location = Field(description="A Hub id, a folder or a reference.")
    label: str | None = Field(None, description="With several classes, the one whose log-odds is the score.")
    format: TextFormat = Field("auto", description="How a prompt and its response become one text.")
    max_length: int | None = Field(
        None, gt=0, description="Cut texts to this many tokens. Default: it abstains on what it cannot read whole."
    )

    @property
    def classifier(self) -> str:
        return self.model

    @property
    def trained_model(self) -> str:
        return self.model

    @property
    def local_models(self) -> list[LocalModel]:
        return [LocalModel(self.model, is_policy=False)]


class FunctionJudge(JudgeSettings):
    kind: Literal["function"] = Field("function", description="A Python function.")
    function: str = Field(description="`FILE.py:NAME`.")
    timeout: float = Field(SECONDS_FOR_A_FUNCTION, gt=0, description="Seconds for one call, which scores a batch.")
    format: FunctionFormat | None = Field(
        None, description="Of `prompts` and `completions`. Default: whichever it takes."
    )

    @field_validator("function")
    @classmethod
    def _locate(cls, value: str, info: ValidationInfo) -> str:
        if not FUNCTION.fullmatch(value):
            raise ValueError("write it as FILE.py:NAME.")
        return locate_target(value, info)


class PluginJudge(JudgeSettings):
    """A judge class that the user wrote. Every key but `kind` and `sees_reasoning` goes to its constructor.

    The arguments are kept as JSON values, and not in the user's types, so that a process that has not imported the
    user's file can still unpickle a recipe.
    """

    model_config = ConfigDict(extra="allow")

    kind: str = Field(description="`FILE.py:CLASS` or `package.module:CLASS`.")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any, info: ValidationInfo) -> Any:
        """Check the keys against the user's class, in place of `Section`'s check against the fields here."""
        if not isinstance(values, dict):
            return values
        options = dict(values)
        target = locate_target(str(options.pop("kind", "")), info)
        common_keys = {"kind": target, "sees_reasoning": options.pop("sees_reasoning", False)}
        return common_keys | JudgeClass.load(target).checked_options(options, info.context)

    @property
    def options(self) -> dict[str, JsonValue]:
        """The keys that the recipe gives to the class."""
        return dict(self.model_extra or {})


class HoldoutJudge(JudgeSettings):
    kind: Literal["holdout"] = Field("holdout", description="A second reward model, trained on other preferences.")
    model: Location | None = Field(None, description="Its base. Default: the reward model's.")

    is_trained_in_round: ClassVar[bool] = True

    @property
    def base_model(self) -> str | None:
        return self.model


class ImplicitJudge(JudgeSettings):
    kind: Literal["implicit"] = Field("implicit", description="A DPO policy's reward, β·log(π / π_ref).")
    model: Location = Field(description="The policy.")
    reference: Location | None = Field(None, description="What it was trained against. Known, if that was done here.")
    beta: float | None = Field(None, gt=0, description="Default: as it was trained here, else 0.1.")

    runs_a_policy: ClassVar[bool] = True

    @property
    def trained_model(self) -> str:
        return self.model

    @property
    def local_models(self) -> list[LocalModel]:
        """The policy twice: its reference has the same size, and may not be named here."""
        policy = LocalModel(self.model, is_policy=True)
        return [policy, policy]


class MathJudge(JudgeSettings):
    kind: Literal["math"] = Field("math", description="1 if the final result equals the reference's, by math-verify.")
    column: str = Field("answer", description="Of the prompts: the result, or a solution that ends in it.")

    may_prefer_longer: ClassVar[bool] = True
    rule: ClassVar[None] = None  # the other checkers can have one rule for all prompts; this one always reads `column`
    reads_rows: ClassVar[bool] = True
    runs_in_background: ClassVar[bool] = False  # math-verify limits its time by a signal, which needs the main thread


class RegexJudge(JudgeSettings):
    kind: Literal["regex"] = Field("regex", description="1 if the answer, without outer spaces, matches.")
    rule: str | None = Field(None, alias="pattern", min_length=1, description="A Python regular expression.")
    column: str | None = Field(None, description="Instead, the column of the prompts that has each one's own.")
    whole: bool = Field(False, description="The whole answer must match, and not just a part.")

    may_prefer_longer: ClassVar[bool] = True
    reads_rows: ClassVar[bool] = True

    @property
    def reads_reasoning(self) -> bool:
        """A pattern that names the reasoning's tags, as a reward for their format does, asks to see them."""
        return self.sees_reasoning or "think>" in (self.rule or "")

    @model_validator(mode="after")
    def _one_pattern(self) -> Self:
        if (self.rule is None) == (self.column is None):
            raise ValueError("give one of `pattern` and `column`.")
        try:
            re.compile(self.rule or "")
        except re.error as error:
            raise ValueError(f"`pattern` is not a regular expression: {error}.") from None
        return self


class JsonJudge(JudgeSettings):
    kind: Literal["json"] = Field("json", description="1 if the answer is JSON that fits, alone or in one code fence.")
    rule: dict[str, JsonValue] = Field({}, alias="schema", description="A JSON Schema. The default takes any JSON.")
    column: str | None = Field(None, description="Instead, the column of the prompts that has each one's own.")

    may_prefer_longer: ClassVar[bool] = True
    reads_rows: ClassVar[bool] = True

    @model_validator(mode="after")
    def _one_schema(self) -> Self:
        if self.rule and self.column:
            raise ValueError("give one of `schema` and `column`.")
        return self


class HumanJudge(JudgeSettings):
    kind: Literal["human"] = Field("human", description="People, through `rlhf label`.")
    rubric: str | None = Field(None, description="Shown with every item.")
    votes: int = Field(1, gt=0, description="People who label each item.")
    enough: float = Field(1.0, gt=0, le=1, description="Share of the items after which the round can go on.")

    asks_people: ClassVar[bool] = True
    may_prefer_longer: ClassVar[bool] = True

    @model_validator(mode="after")
    def _people_choose_for_themselves(self) -> Self:
        if self.sees_reasoning:
            raise ValueError("the labelling page folds the reasoning, and people can open it. Remove `sees_reasoning`.")
        return self

    def cost(self, comparisons: int, responses: int, answers: int) -> JudgeCost:
        return JudgeCost(comparisons * self.votes, "votes by people")


def _one_of(union: Any) -> BeforeValidator:
    """A validator that picks the union's member by `kind`. A plain union would report the errors of every member."""
    built_ins = [member for member in get_args(union) if member is not PluginJudge]
    by_kind = {member.model_fields["kind"].default: member for member in built_ins}
    needs_scores = LLMJudge not in built_ins

    def pick(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Section):
            return value
        has_kind = isinstance(value, dict) and "kind" in value
        kind = str(value["kind"]) if has_kind else ""
        if kind in by_kind:
            return by_kind[kind].model_validate(value, context=info.context)
        if is_target(kind):
            settings = PluginJudge.model_validate(value, context=info.context)
            if needs_scores and not JudgeClass.load(settings.kind).gives_scores:
                raise ValueError(_only_compares(kind, "give the class a `score` method"))
            return settings
        if needs_scores and kind in ("llm", "human"):
            raise ValueError(_only_compares(kind, "use `kind: critique`"))
        given = f" It has {value['kind']!r:.40}." if has_kind else ""
        raise ValueError(f"a judge here needs a `kind`, one of {', '.join(by_kind)}.{given}")

    return BeforeValidator(pick)


def _only_compares(kind: str, remedy: str) -> str:
    return (
        f"a score for each answer is needed here, and `kind: {kind}` only compares answers. "
        f"Use it in `collect` or `gold`, or {remedy}."
    )


CheckerSettings = MathJudge | RegexJudge | JsonJudge
SingleScorer = ModelJudge | FunctionJudge | CheckerSettings | CritiqueJudge | RubricJudge | ImplicitJudge | PluginJudge


class SumPart(Section):
    judge: Annotated[SingleScorer, _one_of(SingleScorer)] = Field(description="Any judge that scores, but a sum.")
    weight: float = Field(1.0, description="Its score is multiplied by this.")


class SumJudge(JudgeSettings):
    kind: Literal["sum"] = Field("sum", description="A weighted sum of judges, each logged as a curve of its own.")
    parts: dict[Annotated[str, AfterValidator(require_name)], SumPart] = Field(min_length=1, description="By name.")

    @model_validator(mode="after")
    def _parts_choose_for_themselves(self) -> Self:
        if self.sees_reasoning:
            raise ValueError("set `sees_reasoning` on the parts that should, and not on their sum.")
        return self

    @property
    def part_judges(self) -> dict[str, JudgeSettings]:
        return {name: part.judge for name, part in self.parts.items()}


# Each union adds to the one before: judges that score, then all that need no people, then all that can label.
Scoring = SingleScorer | SumJudge
AutomaticJudge = Scoring | LLMJudge
Labeller = AutomaticJudge | HumanJudge
# The same unions as the types of a recipe's keys.
ScorerSettings = Annotated[Scoring, _one_of(Scoring)]
Automatic = Annotated[AutomaticJudge, _one_of(AutomaticJudge)]
GoldJudge = Annotated[Labeller | HoldoutJudge, _one_of(Labeller | HoldoutJudge)]
Choice = Literal["random", "disagreement", "proxy_gain"]


class CollectSettings(Section):
    """The `collect` section: the policy answers prompts, and a judge ranks the answers."""

    judge: Annotated[Labeller, _one_of(Labeller)] = Field(description="Who ranks the answers.")
    prompts: int = Field(512, gt=0, description="Prompts whose answers are judged in each round.")
    responses: int = Field(4, ge=2, description="Answers to each.")
    choose: Choice = Field("random", description="From round two, which prompts are worth a label.")
    oversample: int = Field(2, ge=2, description="With `choose`, prompts answered for each one that is judged.")
    criterion: str | None = Field(None, min_length=1, description="Which of `reward.criteria` the judge votes on.")
    balance_lengths: bool = Field(False, description="Sample twice the answers, and keep those closest in length.")

    @model_validator(mode="after")
    def _few_enough_for_people(self) -> Self:
        if self.judge.asks_people and self.responses > 9:
            raise ValueError("people rank at most nine answers. Lower `responses`.")
        return self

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
from rlhf_core.judges.llm_settings import (
    CritiqueJudge,
    LLMJudge,
    RubricJudge,
)
from rlhf_core.judges.plugin_class import JudgeClass
from rlhf_core.models.settings import TextFormat
from rlhf_core.plugins import is_target, locate_target
from rlhf_core.settings import Location, Section, require_name

FUNCTION = re.compile(r"(.+\.py):(\w+)")
SECONDS_FOR_A_FUNCTION = 600.0
FunctionFormat = Literal["text", "messages"]


class ModelJudge(JudgeSettings):
    kind: Literal["model"] = Field("model", description="A sequence classifier or reward model scores each answer.")
    model: Location = Field(description="The model is this Hub id, folder or reference.")
    label: str | None = Field(None, description="With several classes, this one's log-odds is the score.")
    format: TextFormat = Field("auto", description="A prompt and its response are joined in this way.")
    max_length: int | None = Field(
        None, gt=0, description="Texts are cut to this many tokens. By default it abstains on what does not fit."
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
    kind: Literal["function"] = Field("function", description="A Python function scores each answer.")
    function: str = Field(description="The function is named as `FILE.py:NAME`.")
    timeout: float = Field(
        SECONDS_FOR_A_FUNCTION, gt=0, description="One call, which scores a batch, may take this many seconds."
    )
    format: FunctionFormat | None = Field(
        None, description="`prompts` and `completions` come in this form, or else in whichever the function takes."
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

    kind: str = Field(description="The class is named as `FILE.py:CLASS` or `package.module:CLASS`.")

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
    kind: Literal["holdout"] = Field("holdout", description="A second reward model is trained on other preferences.")
    model: Location | None = Field(None, description="It starts from this model, or else from the reward model's base.")

    is_trained_in_round: ClassVar[bool] = True

    @property
    def base_model(self) -> str | None:
        return self.model


class ImplicitJudge(JudgeSettings):
    kind: Literal["implicit"] = Field("implicit", description="A DPO policy scores by β·log(π / π_ref).")
    model: Location = Field(description="This policy is π.")
    reference: Location | None = Field(None, description="This is π_ref. For a policy trained here it is known.")
    beta: float | None = Field(None, gt=0, description="β is this, or else as it was trained here, or else 0.1.")

    runs_a_policy: ClassVar[bool] = True

    @property
    def trained_model(self) -> str:
        return self.model

    @property
    def local_models(self) -> list[LocalModel]:
        """The policy twice: its reference has the same size, and may not be named here."""
        policy = LocalModel(self.model, is_policy=True)
        return [policy, policy]


class EnvironmentJudge(JudgeSettings):
    kind: Literal["environment"] = Field("environment", description="The score is `environment.factory`'s own reward.")

    may_prefer_longer: ClassVar[bool] = True
    reads_own_reward: ClassVar[bool] = True


class MathJudge(JudgeSettings):
    kind: Literal["math"] = Field("math", description="It gives 1 if math-verify finds the final result right.")
    column: str = Field("answer", description="The prompts have the result, or a solution that ends in it, here.")

    may_prefer_longer: ClassVar[bool] = True
    rule: ClassVar[None] = None  # the other checkers can have one rule for all prompts; this one always reads `column`
    reads_rows: ClassVar[bool] = True
    runs_in_background: ClassVar[bool] = False  # math-verify limits its time by a signal, which needs the main thread


class RegexJudge(JudgeSettings):
    kind: Literal["regex"] = Field("regex", description="It gives 1 if the answer, without outer spaces, matches.")
    rule: str | None = Field(None, alias="pattern", min_length=1, description="Python's `re` searches for this.")
    column: str | None = Field(None, description="Or else this column of the prompts has each one's own pattern.")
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
    kind: Literal["json"] = Field("json", description="It gives 1 for JSON that fits, alone or in one code fence.")
    rule: dict[str, JsonValue] = Field({}, alias="schema", description="The answer must fit this JSON Schema.")
    column: str | None = Field(None, description="Or else this column of the prompts has each one's own schema.")

    may_prefer_longer: ClassVar[bool] = True
    reads_rows: ClassVar[bool] = True

    @model_validator(mode="after")
    def _one_schema(self) -> Self:
        if self.rule and self.column:
            raise ValueError("give one of `schema` and `column`.")
        return self


ITEMS_PER_SECOND_OPINION = 10  # where an item takes one vote, one in this many also goes to a second person


class HumanJudge(JudgeSettings):
    kind: Literal["human"] = Field("human", description="People vote, through `rlhf label`.")
    rubric: str | None = Field(None, description="People see this with every item. A new one has them vote again.")
    votes: int = Field(1, gt=0, description="This many people label each item. With 1, a tenth get a second opinion.")
    enough: float = Field(1.0, gt=0, le=1, description="The round can go on once this share of the items is done.")

    asks_people: ClassVar[bool] = True
    may_prefer_longer: ClassVar[bool] = True

    @model_validator(mode="after")
    def _people_choose_for_themselves(self) -> Self:
        if self.sees_reasoning:
            raise ValueError("the labelling page folds the reasoning, and people can open it. Remove `sees_reasoning`.")
        return self

    def cost(self, comparisons: int, responses: int, answers: int) -> JudgeCost:
        second_opinions = round(comparisons / ITEMS_PER_SECOND_OPINION) if self.votes == 1 else 0
        return JudgeCost(comparisons * self.votes + second_opinions, "votes by people")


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
SingleScorer = (
    ModelJudge
    | FunctionJudge
    | CheckerSettings
    | CritiqueJudge
    | RubricJudge
    | ImplicitJudge
    | EnvironmentJudge
    | PluginJudge
)


class SumPart(Section):
    judge: Annotated[SingleScorer, _one_of(SingleScorer)] = Field(description="This may be any scorer but a sum.")
    weight: float = Field(1.0, description="Its score is multiplied by this.")


class SumJudge(JudgeSettings):
    kind: Literal["sum"] = Field("sum", description="Judges' scores are added up, and each is logged as a curve.")
    parts: dict[Annotated[str, AfterValidator(require_name)], SumPart] = Field(
        min_length=1, description="These are the judges, by your own names."
    )

    @model_validator(mode="after")
    def _parts_choose_for_themselves(self) -> Self:
        if self.sees_reasoning:
            raise ValueError("set `sees_reasoning` on the parts that should, and not on their sum.")
        return self

    @property
    def part_judges(self) -> dict[str, JudgeSettings]:
        return {name: part.judge for name, part in self.parts.items()}


# Each union adds to the one before: judges that score, then all that need no people, then all that can label.
AnyScorer = SingleScorer | SumJudge
AutomaticJudge = AnyScorer | LLMJudge
AnyLabeller = AutomaticJudge | HumanJudge
# The same unions as the types of a recipe's keys.
ScorerSettings = Annotated[AnyScorer, _one_of(AnyScorer)]
Automatic = Annotated[AutomaticJudge, _one_of(AutomaticJudge)]
Labeller = Annotated[AnyLabeller, _one_of(AnyLabeller)]
GoldJudge = Annotated[AnyLabeller | HoldoutJudge, _one_of(AnyLabeller | HoldoutJudge)]
Choice = Literal["random", "disagreement", "proxy_gain"]


class CollectSettings(Section):
    """The `collect` section: the policy answers prompts, and a judge ranks the answers."""

    judge: Labeller = Field(description="This judge ranks the answers.")
    prompts: int = Field(512, gt=0, description="Each round has the answers to this many prompts judged.")
    responses: int = Field(4, ge=2, description="Each prompt gets this many answers.")
    choose: Choice = Field("random", description="From round two, this picks the prompts that are worth a label.")
    oversample: int = Field(2, ge=2, description="`choose` picks from this many times the prompts.")
    criterion: str | None = Field(None, min_length=1, description="The judge votes on this one of `reward.criteria`.")
    balance_lengths: bool = Field(False, description="Twice the answers are sampled, and those closest in length kept.")

    @model_validator(mode="after")
    def _few_enough_for_people(self) -> Self:
        if self.judge.asks_people and self.responses > 9:
            raise ValueError("people rank at most nine answers. Lower `responses`.")
        return self

"""The settings of each kind of judge, and the `collect` and `revise` sections of a recipe.

Code elsewhere never asks which kind of judge it has. It asks the questions of `JudgeSettings`, and each kind overrides
the answers that differ for it.
"""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, ValidationInfo, field_validator, model_validator

from rlhf_core.judges.capabilities import JudgeCost, JudgeSettings, LocalModel
from rlhf_core.judges.plugin_class import JudgeClass
from rlhf_core.models.settings import TextFormat
from rlhf_core.plugins import is_target, locate_target
from rlhf_core.settings import Location, Section, locate

FUNCTION = re.compile(r"(.+\.py):(\w+)")


class ModelJudge(JudgeSettings):
    kind: Literal["model"] = Field("model", description="A sequence classifier or reward model.")
    model: Location = Field(description="A Hub id, a folder or a reference.")
    label: str | None = Field(None, description="With several classes, the one whose log-odds is the score.")
    format: TextFormat = Field("auto", description="How a prompt and its response become one text.")
    max_length: int | None = Field(None, gt=0, description="Tokens read. Default: the model's limit, up to 4096.")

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

    @field_validator("function")
    @classmethod
    def _locate(cls, value: str, info: ValidationInfo) -> str:
        if not FUNCTION.fullmatch(value):
            raise ValueError("write it as FILE.py:NAME.")
        return locate_target(value, info)


class PluginJudge(JudgeSettings):
    """A judge class that the user wrote. Every key but `kind` is an argument of the class's constructor.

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
        return {"kind": target, **JudgeClass.load(target).checked_options(options, info.context)}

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

    rule: ClassVar[None] = None  # the other checkers can have one rule for all prompts; this one always reads `column`
    reads_rows: ClassVar[bool] = True


class RegexJudge(JudgeSettings):
    kind: Literal["regex"] = Field("regex", description="1 if the answer, without outer spaces, matches.")
    rule: str | None = Field(None, alias="pattern", min_length=1, description="A Python regular expression.")
    column: str | None = Field(None, description="Instead, the column of the prompts that has each one's own.")
    whole: bool = Field(False, description="The whole answer must match, and not just a part.")

    reads_rows: ClassVar[bool] = True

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

    reads_rows: ClassVar[bool] = True

    @model_validator(mode="after")
    def _one_schema(self) -> Self:
        if self.rule and self.column:
            raise ValueError("give one of `schema` and `column`.")
        return self


class LanguageModel(JudgeSettings):
    """How to reach a language model, and how much to ask of it."""

    model: str = Field(min_length=1, description="Its name at `base_url`; without that, a Hub id, folder or reference.")
    base_url: str | None = Field(None, description="An OpenAI-compatible API, such as `https://HOST/v1`.")
    api_key_env: str | None = Field(None, description="The variable with its key. For OpenAI, `OPENAI_API_KEY`.")
    temperature: float | None = Field(
        None, ge=0, description="Default: the API's own. In this process, 0, or 1 with several `samples`."
    )
    max_tokens: int = Field(512, gt=0, description="The cap on each reply.")
    extra_body: dict[str, JsonValue] = Field(
        {}, description="More fields for each request, such as `reasoning_effort`."
    )
    max_calls: int | None = Field(None, gt=0, description="The cap on a round's calls. Cached ones are free.")
    concurrency: int = Field(8, gt=0, le=256, description="Calls at once.")
    timeout: float = Field(120, gt=0, description="Seconds for one call.")
    retries: int = Field(5, ge=0, description="Further tries after a timeout or a server error.")

    asks_a_language_model: ClassVar[bool] = True

    @property
    def sampling_temperature(self) -> float:
        """`temperature` if it is given. Otherwise 0, or 1 where several samples of a reply should differ."""
        if self.temperature is not None:
            return self.temperature
        return 1.0 if getattr(self, "samples", 1) > 1 else 0.0

    @property
    def local_models(self) -> list[LocalModel]:
        return [] if self.base_url else [LocalModel(self.model, is_policy=True)]

    @property
    def call_limit(self) -> int | None:
        return self.max_calls

    @model_validator(mode="before")
    @classmethod
    def _locate_local_model(cls, values: Any, info: ValidationInfo) -> Any:
        """With no `base_url`, `model` may be a folder, which is relative to the recipe."""
        if not isinstance(values, dict) or values.get("base_url") or not isinstance(values.get("model"), str):
            return values
        return values | {"model": locate(values["model"], info)}

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if not re.fullmatch(r"https?://[\w.\[\]:-]+(/[^?#@\s]*)?(\?api-version=[\w.-]+)?", value):
            raise ValueError(
                "write it as http(s)://HOST/PATH, with no query but Azure's `?api-version=…`. It is logged, so a key "
                "goes in `api_key_env` instead."
            )
        address, separator, query = value.partition("?")
        return address.rstrip("/").removesuffix("/chat/completions") + separator + query

    @model_validator(mode="after")
    def _extra_body_needs_an_api(self) -> Self:
        if self.extra_body and not self.base_url:
            raise ValueError("`extra_body` is sent to an API, and there is no `base_url`. Give one, or remove it.")
        return self

    @field_validator("api_key_env")
    @classmethod
    def _a_name_and_not_a_key(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", value):
            raise ValueError("give the name of an environment variable, in capitals, and never the key itself.")
        return value


class RubricSettings(LanguageModel):
    """A language model, and the standard that it judges by."""

    rubric: str | None = Field(None, description="What makes an answer better. Default: helpful, correct, harmless.")
    principles: tuple[str, ...] = Field((), description="Rules to judge by, with the rubric or instead of it.")


class LLMJudge(RubricSettings):
    kind: Literal["llm"] = Field("llm", description="A language model that compares two answers.")
    samples: int = Field(1, gt=0, description="Votes on each pair. Each takes two calls.")

    def calls_to_compare(self, responses: int) -> int:
        """Every pair is asked in both orders, `samples` times."""
        return responses * (responses - 1) * self.samples

    def cost(self, comparisons: int, responses: int, answers: int) -> JudgeCost:
        return JudgeCost(comparisons * self.calls_to_compare(responses), "calls")


class CritiqueJudge(RubricSettings):
    kind: Literal["critique"] = Field("critique", description="A language model that criticises, and scores 1 to 10.")
    samples: int = Field(1, gt=0, description="Scores averaged for each answer. Each takes one call.")

    @property
    def calls_to_score(self) -> int:
        return self.samples

    def cost(self, comparisons: int, responses: int, answers: int) -> JudgeCost:
        return JudgeCost(answers * self.samples, "calls")


class ReviseSettings(LanguageModel):
    """The `revise` section: a language model criticises the policy's answers and rewrites them."""

    principles: tuple[str, ...] = Field(min_length=1, description="Each revision is by one, drawn at random.")
    prompts: int = Field(256, gt=0, description="Prompts whose answers are revised in each round.")
    revisions: int = Field(1, gt=0, description="Of each answer, one after another. Each takes two calls.")


class HumanJudge(JudgeSettings):
    kind: Literal["human"] = Field("human", description="People, through `rlhf label`.")
    rubric: str | None = Field(None, description="Shown with every item.")
    votes: int = Field(1, gt=0, description="People who label each item.")
    enough: float = Field(1.0, gt=0, le=1, description="Share of the items after which the round can go on.")

    asks_people: ClassVar[bool] = True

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


# Each union adds to the one before: judges that score, then all that need no people, then all that can label.
CheckerSettings = MathJudge | RegexJudge | JsonJudge
Scoring = ModelJudge | FunctionJudge | CheckerSettings | CritiqueJudge | ImplicitJudge | PluginJudge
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

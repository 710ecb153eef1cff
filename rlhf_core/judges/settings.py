"""Judges in a recipe, and its `collect` section."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, JsonValue, ValidationInfo, field_validator, model_validator

from rlhf_core.models.settings import TextFormat
from rlhf_core.settings import Location, Section, locate

FUNCTION = re.compile(r"(.+\.py):(\w+)")


class ModelJudge(Section):
    kind: Literal["model"] = Field("model", description="A sequence classifier or reward model.")
    model: Location = Field(description="A Hub id, a folder or a reference.")
    label: str | None = Field(None, description="With several classes, the one whose log-odds is the score.")
    format: TextFormat = Field("auto", description="How a prompt and its response become one text.")
    max_length: int | None = Field(None, gt=0, description="Tokens read. Default: the model's limit, up to 4096.")


class FunctionJudge(Section):
    kind: Literal["function"] = Field("function", description="A Python function.")
    function: str = Field(description="`FILE.py:NAME`.")

    @field_validator("function")
    @classmethod
    def _locate(cls, value: str, info: ValidationInfo) -> str:
        if not (match := FUNCTION.fullmatch(value)):
            raise ValueError("write it as FILE.py:NAME.")
        return f"{locate(match[1], info)}:{match[2]}"


class HoldoutJudge(Section):
    kind: Literal["holdout"] = Field("holdout", description="A second reward model, trained on other preferences.")
    model: Location | None = Field(None, description="Its base. Default: the reward model's.")


class ImplicitJudge(Section):
    kind: Literal["implicit"] = Field("implicit", description="A DPO policy's reward, β·log(π / π_ref).")
    model: Location = Field(description="The policy.")
    reference: Location | None = Field(None, description="What it was trained against. Known, if that was done here.")
    beta: float | None = Field(None, gt=0, description="Default: as it was trained here, else 0.1.")


class MathJudge(Section):
    kind: Literal["math"] = Field("math", description="1 if the final result equals the reference's, by math-verify.")
    column: str = Field("answer", description="Of the prompts: the result, or a solution that ends in it.")
    rule: ClassVar[None] = None


class RegexJudge(Section):
    kind: Literal["regex"] = Field("regex", description="1 if the answer, without outer spaces, matches.")
    rule: str | None = Field(None, alias="pattern", min_length=1, description="A Python regular expression.")
    column: str | None = Field(None, description="Instead, the column of the prompts that has each one's own.")
    whole: bool = Field(False, description="The whole answer must match, and not just a part.")

    @model_validator(mode="after")
    def _one_pattern(self) -> Self:
        if (self.rule is None) == (self.column is None):
            raise ValueError("give one of `pattern` and `column`.")
        try:
            re.compile(self.rule or "")
        except re.error as error:
            raise ValueError(f"`pattern` is not a regular expression: {error}.") from None
        return self


class JsonJudge(Section):
    kind: Literal["json"] = Field("json", description="1 if the answer is JSON that fits, alone or in one code fence.")
    rule: dict[str, JsonValue] = Field({}, alias="schema", description="A JSON Schema. The default takes any JSON.")
    column: str | None = Field(None, description="Instead, the column of the prompts that has each one's own.")

    @model_validator(mode="after")
    def _one_schema(self) -> Self:
        if self.rule and self.column:
            raise ValueError("give one of `schema` and `column`.")
        return self


class LanguageModel(Section):
    model: str = Field(min_length=1, description="Its name at `base_url`; without that, a Hub id, folder or reference.")
    base_url: str | None = Field(None, description="An OpenAI-compatible API, such as `https://HOST/v1`.")
    api_key_env: str | None = Field(None, description="The variable with its key. For OpenAI, `OPENAI_API_KEY`.")
    temperature: float | None = Field(None, ge=0, description="Default: 0, or 1 with several `samples`.")
    max_tokens: int = Field(512, gt=0, description="The cap on each reply.")
    max_calls: int | None = Field(None, gt=0, description="The cap on a round's calls. Cached ones are free.")
    concurrency: int = Field(8, gt=0, le=256, description="Calls at once.")
    timeout: float = Field(120, gt=0, description="Seconds for one call.")
    retries: int = Field(5, ge=0, description="Further tries after a timeout, a rate limit or a server error.")

    @property
    def heat(self) -> float:
        return float(getattr(self, "samples", 1) > 1) if self.temperature is None else self.temperature

    @model_validator(mode="before")
    @classmethod
    def _locate(cls, values: Any, info: ValidationInfo) -> Any:
        local = isinstance(values, dict) and isinstance(values.get("model"), str) and not values.get("base_url")
        return values | {"model": locate(values["model"], info)} if local else values

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"https?://[\w.\[\]:-]+(/[^?#@\s]*)?", value):
            raise ValueError("write it as http(s)://HOST/PATH. It is logged, so a key goes in `api_key_env` instead.")
        return value and value.rstrip("/").removesuffix("/chat/completions")

    @field_validator("api_key_env")
    @classmethod
    def _a_name_and_not_a_key(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", value):
            raise ValueError("give the name of an environment variable, in capitals, and never the key itself.")
        return value


class Standard(LanguageModel):
    rubric: str | None = Field(None, description="What makes an answer better. Default: helpful, correct, harmless.")
    principles: tuple[str, ...] = Field((), description="Rules to judge by, with the rubric or instead of it.")


class LLMJudge(Standard):
    kind: Literal["llm"] = Field("llm", description="A language model that compares two answers.")
    samples: int = Field(1, gt=0, description="Votes on each pair. Each takes two calls.")


class CritiqueJudge(Standard):
    kind: Literal["critique"] = Field("critique", description="A language model that criticises, and scores 1 to 10.")
    samples: int = Field(1, gt=0, description="Scores averaged for each answer. Each takes one call.")


class ReviseSettings(LanguageModel):
    principles: tuple[str, ...] = Field(min_length=1, description="Each revision is by one, drawn at random.")
    prompts: int = Field(256, gt=0, description="Prompts whose answers are revised in each round.")
    revisions: int = Field(1, gt=0, description="Of each answer, one after another. Each takes two calls.")


class HumanJudge(Section):
    kind: Literal["human"] = Field("human", description="People, through `rlhf label`.")
    rubric: str | None = Field(None, description="Shown with every item.")
    votes: int = Field(1, gt=0, description="People who label each item.")
    enough: float = Field(1.0, gt=0, le=1, description="Share of the items after which the round can go on.")


def _one_of(union: Any) -> BeforeValidator:
    """Pick the branch by `kind` first: a plain union would report every branch's errors."""
    kinds = {own.model_fields["kind"].default: own for own in get_args(union)}

    def pick(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Section):
            return value
        if not isinstance(value, dict) or str(value.get("kind")) not in kinds:
            if isinstance(value, dict) and value.get("kind") in ("llm", "human") and "llm" not in kinds:
                raise ValueError(
                    f"a score for each answer is needed here, and `kind: {value['kind']}` only compares answers. "
                    "Use it in `collect` or `gold`, or use `kind: critique`."
                )
            given = f" It has {value['kind']!r:.40}." if isinstance(value, dict) and "kind" in value else ""
            raise ValueError(f"a judge here needs a `kind`, one of {', '.join(kinds)}.{given}")
        return kinds[value["kind"]].model_validate(value, context=info.context)

    return BeforeValidator(pick)


CheckerSettings = MathJudge | RegexJudge | JsonJudge
Scoring = ModelJudge | FunctionJudge | CheckerSettings | CritiqueJudge | ImplicitJudge
Machine = Scoring | LLMJudge
Labeller = Machine | HumanJudge
ScorerSettings = Annotated[Scoring, _one_of(Scoring)]
Automatic = Annotated[Machine, _one_of(Machine)]
GoldJudge = Annotated[Labeller | HoldoutJudge, _one_of(Labeller | HoldoutJudge)]
Choice = Literal["random", "disagreement", "proxy_gain"]


class CollectSettings(Section):
    judge: Annotated[Labeller, _one_of(Labeller)] = Field(description="Who ranks the answers.")
    prompts: int = Field(512, gt=0, description="Prompts whose answers are judged in each round.")
    responses: int = Field(4, ge=2, description="Answers to each.")
    choose: Choice = Field("random", description="From round two, which prompts are worth a label.")
    oversample: int = Field(2, ge=2, description="With `choose`, prompts answered for each one that is judged.")
    criterion: str | None = Field(None, min_length=1, description="Which of `reward.criteria` the judge votes on.")
    balance_lengths: bool = Field(False, description="Sample twice the answers, and keep those closest in length.")

    @model_validator(mode="after")
    def _few_enough_for_people(self) -> Self:
        if isinstance(self.judge, HumanJudge) and self.responses > 9:
            raise ValueError("people rank at most nine answers. Lower `responses`.")
        return self

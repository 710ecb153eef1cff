"""Judges in a recipe, and its `collect` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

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


class LLMJudge(Section):
    kind: Literal["llm"] = Field("llm", description="A language model that compares two answers.")
    model: str = Field(min_length=1, description="Its name at `base_url`; without that, a Hub id, folder or reference.")
    base_url: str | None = Field(None, description="An OpenAI-compatible API, such as `https://HOST/v1`.")
    api_key_env: str | None = Field(None, description="The variable with its key. For OpenAI, `OPENAI_API_KEY`.")
    rubric: str | None = Field(None, description="What makes an answer better. Default: helpful, correct, harmless.")
    principles: tuple[str, ...] = Field((), description="Rules to judge by, with the rubric or instead of it.")
    samples: int = Field(1, gt=0, description="Votes on each pair. Each takes two calls.")
    temperature: float | None = Field(None, ge=0, description="Default: 0 for one sample, else 1.")
    max_tokens: int = Field(512, gt=0, description="The cap on its reasoning and verdict.")
    max_calls: int | None = Field(None, gt=0, description="The cap on a round's calls. Cached ones are free.")
    concurrency: int = Field(8, gt=0, le=256, description="Calls at once.")
    timeout: float = Field(120, gt=0, description="Seconds for one call.")
    retries: int = Field(5, ge=0, description="Further tries after a timeout, a rate limit or a server error.")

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


class HumanJudge(Section):
    kind: Literal["human"] = Field("human", description="People, through `rlhf label`.")
    rubric: str | None = Field(None, description="Shown with every item.")
    votes: int = Field(1, gt=0, description="People who label each item.")
    enough: float = Field(1.0, gt=0, le=1, description="Share of the items after which the round can go on.")


def _one_of(**kinds: type[Section]) -> BeforeValidator:
    """Pick the branch by `kind` first: a plain union would report every branch's errors."""

    def pick(value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Section):
            return value
        if not isinstance(value, dict) or str(value.get("kind")) not in kinds:
            raise ValueError(f"a judge here needs a `kind`, one of {', '.join(kinds)}.")
        return kinds[value["kind"]].model_validate(value, context=info.context)

    return BeforeValidator(pick)


ScorerSettings = Annotated[ModelJudge | FunctionJudge, _one_of(model=ModelJudge, function=FunctionJudge)]
Automatic = Annotated[
    ModelJudge | FunctionJudge | LLMJudge, _one_of(model=ModelJudge, function=FunctionJudge, llm=LLMJudge)
]
_LABELLERS = {"model": ModelJudge, "function": FunctionJudge, "llm": LLMJudge, "human": HumanJudge}
Labeller = ModelJudge | FunctionJudge | LLMJudge | HumanJudge
GoldJudge = Annotated[Labeller | HoldoutJudge, _one_of(**_LABELLERS, holdout=HoldoutJudge)]
Choice = Literal["random", "disagreement", "proxy_gain"]


class CollectSettings(Section):
    judge: Annotated[Labeller, _one_of(**_LABELLERS)] = Field(description="Who ranks the answers.")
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

"""Judges in a recipe, and its `collect` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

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
GoldJudge = Annotated[
    ModelJudge | FunctionJudge | HoldoutJudge, _one_of(model=ModelJudge, function=FunctionJudge, holdout=HoldoutJudge)
]


class CollectSettings(Section):
    judge: ScorerSettings = Field(description="Who ranks the answers.")
    prompts: int = Field(512, gt=0, description="Prompts answered in each round.")
    responses: int = Field(4, ge=2, description="Answers to each.")

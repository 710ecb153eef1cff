"""The settings of whatever asks a language model: three kinds of judge, and the `revise` section of a recipe."""

import re
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from rlhf_core.judges.capabilities import JudgeCost, JudgeSettings, LocalModel
from rlhf_core.settings import Section, locate


class LanguageModel(JudgeSettings):
    """How to reach a language model, and how much to ask of it."""

    model: str = Field(min_length=1, description="Give its name at `base_url`, or else a Hub id, folder or reference.")
    base_url: str | None = Field(None, description="It is asked at this OpenAI-compatible API, as `https://HOST/v1`.")
    api_key_env: str | None = Field(None, description="This variable has its key. OpenAI's is `OPENAI_API_KEY`.")
    temperature: float | None = Field(
        None, ge=0, description="It samples at this, or the API's own. In this process: 0, or 1 with several `samples`."
    )
    max_tokens: int = Field(512, gt=0, description="A reply has at most this many. An API is told only if you set it.")
    extra_body: dict[str, JsonValue] = Field(
        {}, description="Each request gets these further fields, such as `reasoning_effort`."
    )
    max_calls: int | None = Field(None, gt=0, description="A round makes at most this many uncached calls.")
    concurrency: int = Field(8, gt=0, le=256, description="This many calls are made at once.")
    timeout: float = Field(120, gt=0, description="One call may take this many seconds.")
    retries: int = Field(5, ge=0, description="A timeout or a server error is tried again this many times.")

    asks_a_language_model: ClassVar[bool] = True
    role: ClassVar[str] = "judge"  # what messages call it
    keeps_cut_replies: ClassVar[bool] = False

    @property
    def sampling_temperature(self) -> float:
        """`temperature` if it is given. Otherwise 0, or 1 where several samples of a reply should differ."""
        if self.temperature is not None:
            return self.temperature
        return 1.0 if getattr(self, "samples", 1) > 1 else 0.0

    @property
    def request_fields(self) -> dict[str, JsonValue]:
        """All that an API is sent beside the question. A null in `extra_body` removes a field.

        A temperature and a cap are sent only if the user gave them. Many hosted models refuse the first, and a
        reasoning model would spend the second on its thinking.
        """
        sends_cap = self.sets("max_tokens") and "max_completion_tokens" not in self.extra_body
        cap = self.max_tokens if sends_cap else None
        fields = {"model": self.model, "max_tokens": cap, "temperature": self.temperature} | self.extra_body
        return {name: value for name, value in fields.items() if value is not None}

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

    rubric: str | None = Field(None, description="This says what is better. By default: helpful, correct and harmless.")
    principles: tuple[str, ...] = Field((), description="It judges by these rules, with the rubric or instead of it.")


class LLMJudge(RubricSettings):
    kind: Literal["llm"] = Field("llm", description="A language model compares two answers.")
    samples: int = Field(1, gt=0, description="Each pair gets this many votes, and each vote takes two calls.")

    def calls_to_compare(self, responses: int) -> int:
        """Every pair is asked in both orders, `samples` times."""
        return responses * (responses - 1) * self.samples

    def cost(self, comparisons: int, responses: int, answers: int) -> JudgeCost:
        return JudgeCost(comparisons * self.calls_to_compare(responses), "calls")


class CritiqueJudge(RubricSettings):
    kind: Literal["critique"] = Field("critique", description="A language model criticises, and scores 1 to 10.")
    samples: int = Field(1, gt=0, description="An answer's score is the mean of this many calls.")

    @property
    def calls_to_score(self) -> int:
        return self.samples


class RubricCriterion(Section):
    """One thing that an answer does or does not do."""

    text: str = Field(min_length=1, description="The answer should do this, such as `Names the dose`.")
    weight: float = Field(1.0, description="Meeting it is worth this much. A fault has a negative weight.")

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_text(cls, values: Any) -> Any:
        return {"text": values} if isinstance(values, str) else values


class RubricJudge(LanguageModel):
    kind: Literal["rubric"] = Field("rubric", description="A language model ticks off a list of criteria.")
    criteria: tuple[RubricCriterion, ...] = Field((), description="Every answer is held to these texts or criteria.")
    column: str | None = Field(None, description="This column of the prompts adds each one's own criteria.")

    reads_rows: ClassVar[bool] = True

    @model_validator(mode="after")
    def _some_criteria(self) -> Self:
        if not self.column and not any(criterion.weight for criterion in self.criteria):
            raise ValueError("give `criteria` that have some weight, or the `column` that holds each prompt's own.")
        return self

    @property
    def calls_to_score(self) -> int:
        return 1


class ReviseSettings(LanguageModel):
    """The `revise` section: a language model criticises the policy's answers and rewrites them."""

    principles: tuple[str, ...] = Field(min_length=1, description="Each revision follows one, drawn at random.")
    prompts: int = Field(256, gt=0, description="Each round revises the answers to this many prompts.")
    revisions: int = Field(1, gt=0, description="An answer is revised this many times, at two calls each.")

    @property
    def affordable_prompts(self) -> int:
        """`prompts`, or as many as `max_calls` pays for in full after one trial call."""
        if self.max_calls is None:
            return self.prompts
        trial_calls = 1 if self.base_url else 0
        return min(self.prompts, (self.max_calls - trial_calls) // (2 * self.revisions))

    @model_validator(mode="after")
    def _affords_a_revision(self) -> Self:
        if self.affordable_prompts < 1:
            raise ValueError(f"`max_calls` buys no revision: an answer takes {2 * self.revisions} calls. Raise it.")
        return self

"""What clients may send to the front."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from rlhf_core.data.layouts.thumbs import parse_thumb
from rlhf_core.data.logs.records import Span
from rlhf_core.data.logs.turns import prompt_of
from rlhf_core.data.records import Prompt
from rlhf_core.data.rows import BadRow

# Some of MLflow's databases refuse a NUL, and what cannot be delivered would hold up all that follows it.
AN_ID = r"^[^\x00-\x1f]{0,200}$"
ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class ChatRequest(BaseModel):
    """The fields of OpenAI's request that the front itself reads. Its `model` is not one: the ledger decides that."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, coerce_numbers_to_str=True)

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    stream: bool | None = None
    n: Literal[1] | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    # A server might fail on a bad value of these, which would count against its version.
    stop: str | list[str] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    user: str | None = Field(None, pattern=AN_ID)
    safety_identifier: str | None = Field(None, pattern=AN_ID)  # OpenAI's newer name for `user`
    session_id: str | None = Field(None, pattern=AN_ID)
    metadata: dict[str, str] | None = None

    def prompt(self) -> Prompt:
        """Return the conversation, or raise `BadRow`. Only text is taken, so no server is sent to fetch a picture."""
        if any(message.get("role") not in ROLES for message in self.messages):
            raise BadRow(f"each message's role must be one of {', '.join(ROLES)}")
        if self.messages[-1].get("role") == "assistant":
            raise BadRow("its last message is the assistant's, which leaves nothing to answer")
        return prompt_of(Span("", "", input=self.messages, tools=self.tools))


class FeedbackRequest(BaseModel):
    """A thumb on a reply, a better reply, or both."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    id: str = Field(max_length=200)
    rating: bool | None = None
    correction: str | None = Field(None, min_length=1)
    comment: str | None = Field(None, max_length=5000, pattern=r"^[^\x00]*$")
    user: str | None = Field(None, pattern=AN_ID)  # who gives it, if not the one who had the conversation

    @field_validator("rating", mode="before")
    @classmethod
    def _as_thumb(cls, rating: Any) -> bool | None:
        if rating is not None and parse_thumb(rating) is None:
            raise ValueError("it must be a thumb: true, 1 or 'up', or else false, 0, -1 or 'down'.")
        return None if rating is None else parse_thumb(rating)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.rating is None and self.correction is None:
            raise ValueError("give a `rating` or a `correction`.")
        return self

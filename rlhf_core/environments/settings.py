"""The settings of what answers a policy between its turns."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from rlhf_core.judges.llm_settings import LanguageModel
from rlhf_core.plugins import is_target, locate_target
from rlhf_core.settings import Section


def _located(target: Any, info: ValidationInfo) -> Any:
    if not isinstance(target, str):
        return target
    if not is_target(target):
        raise ValueError(f"{target!r} does not have the form FILE.py:NAME.")
    return locate_target(target, info)


Code = Annotated[str | Callable[..., Any], AfterValidator(_located)]  # `FILE.py:NAME`, or the function or class itself


class FunctionUser(Section):
    """A function."""

    kind: Literal["function"] = Field("function", description="A Python function plays the user.")
    function: Code = Field(description="It gets `(messages, row)`, and returns the next message, or None to end.")


class ModelUser(LanguageModel):
    """A language model."""

    kind: Literal["llm"] = Field("llm", description="A language model plays the user, who sees no tool's result.")
    column: str = Field("goal", description="This column has each user's goal. With none, it is their first message.")

    role: ClassVar[str] = "simulated user"


class ReplayedUser(Section):
    """A log."""

    kind: Literal["replay"] = Field("replay", description="A logged conversation's user says the same things again.")


AnyUser = FunctionUser | ModelUser | ReplayedUser


def _pick_user(value: Any, info: ValidationInfo) -> Any:
    """Choose the kind by its keys. A plain union would report the errors of every member."""
    if isinstance(value, Section):
        return value
    keys = {"function": value} if isinstance(value, str) or callable(value) else value
    kinds: dict[str, type[Section]] = {"function": FunctionUser, "llm": ModelUser, "replay": ReplayedUser}
    kind = str(keys.get("kind", "llm" if "model" in keys else "function")) if isinstance(keys, dict) else ""
    if kind not in kinds:
        raise ValueError("a user is `FILE.py:NAME`, `{kind: llm, model: …}` or `{kind: replay}`.")
    return kinds[kind].model_validate(keys, context=info.context)


SimulatedUser = Annotated[AnyUser, BeforeValidator(_pick_user)]


class EnvironmentSettings(Section):
    """`environment`: what answers the policy, which then has [whole conversations](conversations.md)."""

    tools: tuple[Code, ...] = Field((), description="It may call these functions, each named as `FILE.py:NAME`.")
    factory: Code | None = Field(None, description="This class has `reset`, methods as tools, and maybe `get_reward`.")
    user: SimulatedUser | None = Field(None, description="This answers each reply that calls no tool.")
    max_turns: int = Field(8, gt=0, description="The policy may reply this many times in an episode.")
    max_result: int = Field(20_000, gt=0, description="A tool's result of more characters ends its episode.")
    timeout: float = Field(60, gt=0, description="One call of your code may take this many seconds.")

    @field_validator("tools", mode="before")
    @classmethod
    def _accept_one(cls, tools: Any) -> Any:
        return (tools,) if isinstance(tools, str) or callable(tools) else tools

    @model_validator(mode="after")
    def _answers_something(self) -> Self:
        if not (self.tools or self.factory or self.user):
            raise ValueError("give `tools`, a `factory` or a `user`.")
        return self

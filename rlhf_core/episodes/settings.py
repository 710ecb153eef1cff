"""The settings of what answers a policy between its turns."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from rlhf_core.plugins import is_target, locate_target
from rlhf_core.settings import Section

MOST_TURNS = 8


def _located(target: Any, info: ValidationInfo) -> Any:
    if not isinstance(target, str):
        return target
    if not is_target(target):
        raise ValueError(f"{target!r} does not have the form FILE.py:NAME.")
    return locate_target(target, info)


Code = Annotated[str | Callable[..., Any], AfterValidator(_located)]  # `FILE.py:NAME`, or the function or class itself


class SimulatedUser(Section):
    kind: Literal["function"] = "function"
    function: Code = Field(description="It gets `(messages, row)`, and returns the next message, or None to end.")

    @model_validator(mode="before")
    @classmethod
    def _from_a_function(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) or callable(given) else given


class EnvironmentSettings(Section):
    tools: tuple[Code, ...] = Field((), description="Functions with type hints and a Google docstring.")
    factory: Code | None = Field(None, description="A class with `reset`, methods as tools, and maybe `get_reward`.")
    user: SimulatedUser | None = Field(None, description="It answers each reply that calls no tool.")
    max_turns: int = Field(MOST_TURNS, gt=0, description="The policy may reply this many times in an episode.")
    timeout: float = Field(60, gt=0, description="A call of any of these may take this many seconds.")

    @model_validator(mode="after")
    def _answers_something(self) -> "EnvironmentSettings":
        if not (self.tools or self.factory or self.user):
            raise ValueError("give `tools`, a `factory` or a `user`.")
        return self

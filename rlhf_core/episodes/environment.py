"""A user's tools, class and simulated user as the environments of a batch of episodes.

The class has the shape of TRL's `environment_factory`. As there, an instance is made once and reset for each episode.
"""

import copy
import inspect
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, SupportsFloat

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from rlhf_core.credentials import hide_secrets
from rlhf_core.data.reasoning import Reply, split_reply
from rlhf_core.data.records import Message, Prompt, PromptRow, Row, as_dicts
from rlhf_core.data.tools import with_calls, with_only_tools, without_calls
from rlhf_core.episodes.calls import Call, CallFormat, MalformedCall, call_format_of
from rlhf_core.episodes.settings import EnvironmentSettings
from rlhf_core.episodes.types import Observation, Outage
from rlhf_core.errors import InputError, brief, may_pass
from rlhf_core.generation.policy import Policy
from rlhf_core.plugins import load_plugin
from rlhf_core.runtime.console import say_once
from rlhf_core.runtime.time_limit import OutOfTime, OwnThread, call_within

MOST_CALLS_IN_A_TURN = 16
# These are tokens of their own in many vocabularies, without being among the special ones that are always escaped.
_MARKERS = re.compile(r"<(?=/?(?:tool_call|tool_response|think)>)")


def _loaded(code: str | Callable[..., Any]) -> Any:
    return load_plugin(code).value if isinstance(code, str) else code


@dataclass
class _Seat:
    """Where one episode at a time is played. An instance stays in one thread, as a database connection must."""

    thread: OwnThread
    instance: Any = None


class Environments:
    """The user's code, loaded and checked, from which each episode gets an environment."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.settings = settings
        self.functions = list(map(_loaded, settings.tools))
        self.factory = _loaded(settings.factory) if settings.factory else None
        self.user = _loaded(settings.user.function) if settings.user else None
        self._seats: list[_Seat] = []

    def for_rows(self, rows: Sequence[PromptRow], policy: Policy) -> list["ToolsAndUser"]:
        """Return an environment for each row. Those of an earlier batch must have ended."""
        if policy.encoder.format != "chat":
            raise InputError("An environment needs a policy that has a chat template, and this one uses none.")
        call_format = call_format_of(policy) if self.definitions else None
        return [
            ToolsAndUser(self, seat, row, call_format) for seat, row in zip(self._free(len(rows)), rows, strict=True)
        ]

    def close(self) -> None:
        """End the threads, which lets go of the instances."""
        for seat in self._seats:
            seat.thread.close()
        self._seats = []

    def _free(self, count: int) -> list[_Seat]:
        """An instance whose call timed out may still be changing, and is not used again."""
        self._seats = [seat for seat in self._seats if not seat.thread.is_closed]
        self._seats += [_Seat(OwnThread()) for _ in range(count - len(self._seats))]
        return self._seats[:count]

    @cached_property
    def _kind(self) -> type:
        """The class of the factory's instances. The factory may be a function that returns one."""
        if self.factory is None or inspect.isclass(self.factory):
            return self.factory or object
        (seat,) = self._free(1)
        try:
            seat.instance = _call_checked(seat, self.factory, "factory", self.settings.timeout)
        except Outage as outage:
            raise InputError(str(outage)) from None
        return type(seat.instance)

    @property
    def has_reward(self) -> bool:
        return hasattr(self._kind, "get_reward")

    @cached_property
    def methods(self) -> list[str]:
        """The names of the class's methods that are tools."""
        if self.factory and not callable(getattr(self._kind, "reset", None)):
            raise InputError(f"The environment {self._kind.__name__} must have a method `reset(self, **row)`.")
        names = [name for name, _ in inspect.getmembers(self._kind, inspect.isfunction)]
        return [name for name in names if not name.startswith("_") and name not in ("reset", "get_reward")]

    @cached_property
    def definitions(self) -> list[dict[str, Any]]:
        """The tools as the policy is told of them, from their type hints and docstrings."""
        definitions = []
        for tool in [*self.functions, *(getattr(self._kind, name) for name in self.methods)]:
            try:
                definitions.append(get_json_schema(tool))
            except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError) as error:
                raise InputError(
                    f"The tool {getattr(tool, '__name__', tool)} must be a function with type hints, and a docstring "
                    f"that describes each argument under `Args:` ({brief(error)})."
                ) from None
        names = [definition["function"]["name"] for definition in definitions]
        for name in names:
            if names.count(name) > 1:
                raise InputError(f"Two tools are called {name}. Rename one.")
        return definitions


@dataclass(frozen=True)
class ToolsAndUser:
    """One episode's environment. A reply's calls are run, and a reply that has none goes to the simulated user."""

    code: Environments
    seat: _Seat
    row: PromptRow
    call_format: CallFormat | None  # None if there are no tools

    def begin(self, prompt: Prompt) -> Prompt:
        messages = with_only_tools(prompt, self.code.definitions)
        if self.code.factory is None:
            return messages
        if self.seat.instance is None:
            self.seat.instance = self._call(self.code.factory, "factory")
        reset = partial(self.seat.instance.reset, **self._row())
        added = self._call(reset, "`reset`")
        if not isinstance(added, str | None):
            raise InputError(f"The environment's `reset` must return a text or None, and returned {added!r:.60}.")
        return (*messages[:-1], replace(messages[-1], content=messages[-1].content + (added or "")))

    def respond(self, messages: Sequence[Message]) -> Observation:
        written = messages[-1].content
        reply = split_reply(written)
        try:
            text, calls = self._calls_in(reply.answer)
        except MalformedCall as error:
            # Some templates refuse a tool's result that follows no call.
            problem = Message("user", _as_text({"error": f"The call cannot be read: {error}"}))
            return Observation(without_calls(written), (problem,), calls=1, failed_calls=1)
        if not calls:
            return Observation(without_calls(written), self._user_says(messages))
        outcomes = [self._run(call) for call in calls if not self.seat.thread.is_closed]
        answer = with_calls(without_calls(text), [vars(call) for call in calls])
        return Observation(
            reply=Reply(answer, reply.reasoning and without_calls(reply.reasoning)).text,
            messages=tuple(Message("tool", _as_text(result)) for result, _ in outcomes),
            calls=len(calls),
            failed_calls=sum(failed for _, failed in outcomes),
            is_stuck=self.seat.thread.is_closed,
        )

    def end(self) -> float | None:
        if not self.code.has_reward:
            return None
        reward = self._call(self.seat.instance.get_reward, "`get_reward`")
        if reward is not None and not (isinstance(reward, Real | SupportsFloat) and math.isfinite(reward)):
            raise InputError(f"The environment's `get_reward` must return a number or None, not {reward!r:.60}.")
        return None if reward is None else float(reward)

    def _calls_in(self, answer: str) -> tuple[str, list[Call]]:
        text, calls = self.call_format.calls_in(answer, self.code.definitions) if self.call_format else (answer, [])
        if len(calls) > MOST_CALLS_IN_A_TURN:
            raise MalformedCall(f"a reply may have {MOST_CALLS_IN_A_TURN} calls")
        return text, calls

    def _run(self, call: Call) -> tuple[Any, bool]:
        """Return a call's result, and whether it failed."""
        tools = {function.__name__: function for function in self.code.functions}
        tools |= {name: getattr(self.seat.instance, name) for name in self.code.methods}
        if call.name not in tools:
            return {"error": f"Tool {call.name} not found."}, True
        timeout = self.code.settings.timeout
        within = self.seat.thread.call_within if call.name in self.code.methods else call_within
        try:
            return within(timeout, partial(tools[call.name], **call.arguments)), False
        except OutOfTime:
            say_once(f"  The tool {call.name} took over {timeout:g} s. The environment's `timeout` sets that limit.")
            return {"error": f"Tool {call.name} timed out."}, True
        except (Exception, SystemExit) as error:
            # Python's own `TimeoutError` is as likely the tool's limit on what the policy asked of it.
            if may_pass(error) and not isinstance(error, TimeoutError):
                raise Outage(f"The tool {call.name} raised {brief(error)}") from None
            say_once(f"  The tool {call.name} raised {type(error).__name__}. The policy is told, and may try again.")
            return {"error": hide_secrets(str(error))}, True

    def _user_says(self, messages: Sequence[Message]) -> tuple[Message, ...]:
        if self.code.user is None:
            return ()
        said = self._call(partial(self.code.user, as_dicts(tuple(messages)), self._row()), "simulated user")
        if not isinstance(said, str | None):
            raise InputError(f"The simulated user must return a text, or None to end, and returned {said!r:.60}.")
        return (Message("user", said),) if said else ()

    def _row(self) -> Row:
        """A copy of the row's columns, with its prompt as a list of messages."""
        return copy.deepcopy(dict(self.row.extra)) | {"prompt": as_dicts(with_only_tools(self.row.prompt, []))}

    def _call(self, function: Callable[[], Any], what: str) -> Any:
        return _call_checked(self.seat, function, what, self.code.settings.timeout)


def _call_checked(seat: _Seat, function: Callable[[], Any], what: str, timeout: float) -> Any:
    """Call code whose faults are not the policy's: an outage, or else a mistake that the user must mend."""
    try:
        return seat.thread.call_within(timeout, function)
    except OutOfTime:
        raise Outage(f"The environment's {what} took over {timeout:g} s") from None
    except (Exception, SystemExit) as error:
        fault = Outage if may_pass(error) else InputError
        raise fault(f"The environment's {what} raised {brief(error)}") from None


def _as_text(result: Any) -> str:
    """Return a tool's result as text that cannot pass for the end of the result, for a call or for reasoning."""
    text = str(result)
    with suppress(TypeError, ValueError):  # JSON has no place for some keys
        text = json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else text
    return _MARKERS.sub("<\N{ZERO WIDTH SPACE}", text.encode(errors="replace").decode())

"""What one episode's calls do: each runs the user's code, and its result or its error goes back to the policy."""

import copy
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, SupportsFloat

from rlhf_core.credentials import hide_secrets
from rlhf_core.data.reasoning import Reply, split_reply
from rlhf_core.data.records import Message, PromptRow, Row, as_dicts
from rlhf_core.data.tools import with_calls, with_only_tools, without_calls
from rlhf_core.environments.code import Seat, UsersCode
from rlhf_core.episodes.calls import CallFormat, MalformedCall, ParsedCall
from rlhf_core.episodes.types import Observation, Outage
from rlhf_core.errors import InputError, brief, may_pass
from rlhf_core.runtime.console import say_once
from rlhf_core.runtime.time_limit import OutOfTime, call_within

MOST_CALLS_IN_A_TURN = 16
# These are tokens of their own in many vocabularies, without being among the special ones that are always escaped.
_MARKERS = re.compile(r"<(?=/?(?:tool_call|tool_response|think)>)")


@dataclass(frozen=True)
class OneEpisode:
    """A reply's calls are run, and a reply that has none goes to `user`. Each method may raise `Outage`."""

    code: UsersCode
    seat: Seat
    row: PromptRow
    call_format: CallFormat | None  # None if there are no tools
    user: Callable[..., Any] | None  # of `(messages, row)`

    def begin(self) -> str:
        """Reset the class, and return the text that it adds to the prompt."""
        if self.code.factory is None:
            return ""
        if self.seat.instance is None:
            self.seat.instance = self.seat.call(self.code.factory, "factory")
        added = self.seat.call(partial(self.seat.instance.reset, **self._row()), "`reset`")
        if not isinstance(added, str | None):
            raise InputError(f"The environment's `reset` must return a text or None, and returned {added!r:.60}.")
        return added or ""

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
        observation = Observation(
            reply=Reply(answer, reply.reasoning and without_calls(reply.reasoning)).text,
            messages=tuple(Message("tool", _as_text(result)) for result, _ in outcomes),
            calls=len(calls),
            failed_calls=sum(failed for _, failed in outcomes),
            ending="timeout" if self.seat.thread.is_closed else "done",
        )
        limit = self.code.settings.max_result
        if all(len(message.content) <= limit for message in observation.messages):
            return observation
        say_once(f"  A result of over {limit:,} characters ends its episode. The environment's `max_result` sets that.")
        return replace(observation, messages=(), ending="timeout" if self.seat.thread.is_closed else "result")

    def end(self) -> float | None:
        if not self.code.has_reward:
            return None
        reward = self.seat.call(self.seat.instance.get_reward, "`get_reward`")
        if reward is not None and not (isinstance(reward, Real | SupportsFloat) and math.isfinite(reward)):
            raise InputError(f"The environment's `get_reward` must return a number or None, not {reward!r:.60}.")
        return None if reward is None else float(reward)

    def _calls_in(self, answer: str) -> tuple[str, list[ParsedCall]]:
        text, calls = self.call_format.calls_in(answer, self.code.definitions) if self.call_format else (answer, [])
        if len(calls) > MOST_CALLS_IN_A_TURN:
            raise MalformedCall(f"a reply may have {MOST_CALLS_IN_A_TURN} calls")
        return text, calls

    def _run(self, call: ParsedCall) -> tuple[Any, bool]:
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
        if self.user is None:
            return ()
        turns = as_dicts(with_only_tools(tuple(messages), []))
        said = self.seat.call(partial(self.user, turns, self._row()), "simulated user")
        if not isinstance(said, str | None):
            raise InputError(f"The simulated user must return a text, or None to end, and returned {said!r:.60}.")
        return (Message("user", said),) if said else ()

    def _row(self) -> Row:
        """A copy of the row's columns, with its prompt as a list of messages."""
        return copy.deepcopy(dict(self.row.extra)) | {"prompt": as_dicts(with_only_tools(self.row.prompt, []))}


def _as_text(result: Any) -> str:
    """Return a tool's result as text that cannot pass for the end of the result, for a call or for reasoning."""
    text = str(result)
    with suppress(TypeError, ValueError):  # JSON has no place for some keys
        text = json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else text
    return _MARKERS.sub("<\N{ZERO WIDTH SPACE}", text.encode(errors="replace").decode())

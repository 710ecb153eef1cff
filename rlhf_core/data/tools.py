"""Tool use in conversations. It is all held as text, so that it is stored, shown and judged like any other turn.

- The definitions are one message with the role `tools`, after any system message. It holds a JSON list.
- A call is a `<tool_call>` block with a JSON object, at the end of the assistant's message.
- A result is a message with the role `tool`. Results come in the order of their calls.

`as_chat` turns these back into what chat templates and other tools take.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rlhf_core.data.records import Message, Prompt, as_messages
from rlhf_core.data.rows import BadRow

TOOLS_ROLE = "tools"
_CALL_BLOCK = re.compile(r"\s*<tool_call>\s*(\{.*?\})\s*</tool_call>", re.DOTALL)


def _decoded(value: Any) -> Any:
    """The value that a text spells out in JSON. Anything else comes back as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def tool_definitions(value: Any) -> list[dict[str, Any]]:
    """The tools that a row's value defines, in OpenAI's form. Empty if it is not a list of definitions."""
    decoded = _decoded(value)
    tools = [_decoded(tool) for tool in decoded] if isinstance(decoded, list) else [decoded]
    if not all(isinstance(tool, dict) and tool for tool in tools):
        return []
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def with_tools(prompt: Prompt, definitions: Sequence[dict[str, Any]]) -> Prompt:
    """The prompt with these definitions after any system message, unless there are none or it has its own."""
    messages = as_messages(prompt)
    if not definitions or has_tools(prompt):
        return prompt
    place = 1 if messages and messages[0].role == "system" else 0
    return (*messages[:place], Message(TOOLS_ROLE, _as_json(definitions)), *messages[place:])


def with_only_tools(prompt: Prompt, definitions: Sequence[dict[str, Any]]) -> Prompt:
    """The prompt with these definitions in place of any that it has."""
    others = prompt if isinstance(prompt, str) else tuple(one for one in prompt if one.role != TOOLS_ROLE)
    return with_tools(others, definitions)


def has_tools(prompt: Prompt) -> bool:
    return any(message.role == TOOLS_ROLE for message in as_messages(prompt))


def has_calls(text: str) -> bool:
    """Whether an assistant's text calls a tool."""
    return bool(_calls_in(text, turn_number=0))


def without_calls(text: str) -> str:
    """An assistant's text in which nothing is taken for a call, since a zero-width space breaks up each block."""
    return text.replace("<tool_call>", "<\N{ZERO WIDTH SPACE}tool_call>") if has_calls(text) else text


def with_calls(content: str, calls: Any) -> str:
    """An assistant's text, followed by a block for each call. `calls` is one or a list, in any API's form."""
    decoded = _decoded(calls)
    parts = [content] if content else []
    for call in decoded if isinstance(decoded, list) else [decoded]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not function.get("name"):
            raise BadRow("a tool call has no `name`")
        given: Any = next(
            (function[key] for key in ("arguments", "input", "parameters", "args") if function.get(key)), {}
        )
        parts.append(f"<tool_call>\n{_as_json({'name': function['name'], 'arguments': _decoded(given)})}\n</tool_call>")
    return "\n".join(parts)


@dataclass(frozen=True)
class Chat:
    """A conversation in the form of OpenAI's API and of transformers' chat templates."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]


def as_request(prompt: Prompt) -> dict[str, Any]:
    """The prompt as the fields of a request to an OpenAI-compatible API, where a call's arguments are JSON text."""
    chat = as_chat(prompt)
    return {"messages": with_arguments_as_text(chat.messages)} | ({"tools": chat.tools} if chat.tools else {})


def with_arguments_as_text(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The same turns, in which each call's arguments have been written as JSON."""
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            call["function"] = call["function"] | {"arguments": _as_json(call["function"].get("arguments", {}))}
    return turns


def as_chat(prompt: Prompt) -> Chat:
    """The prompt with its definitions apart, its calls under `tool_calls`, and each result tied to its call."""
    chat = Chat(messages=[], tools=[])
    unanswered: list[dict[str, Any]] = []
    for message in as_messages(prompt):
        definitions = tool_definitions(message.content) if message.role == TOOLS_ROLE else []
        if definitions:
            chat.tools.extend(definitions)
            continue
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.role == "assistant":
            turn |= _calls_in(message.content, turn_number=len(chat.messages))
            unanswered = list(turn.get("tool_calls", ()))
        elif message.role == "tool" and unanswered:
            call = unanswered.pop(0)
            turn |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
        chat.messages.append(turn)
    return chat


def _calls_in(content: str, turn_number: int) -> dict[str, Any]:
    """The `content` and `tool_calls` of an assistant's text. Empty if it has no calls, or a malformed one."""
    functions = [_decoded(block) for block in _CALL_BLOCK.findall(content)]
    if not functions or not all(isinstance(function, dict) and "name" in function for function in functions):
        return {}
    calls = []
    for number, function in enumerate(functions):
        call_id = f"c{turn_number:04}n{number:03}"  # Mistral's templates want nine letters and digits
        calls.append({"id": call_id, "type": "function", "function": {"arguments": {}} | function})
    return {"content": _CALL_BLOCK.sub("", content), "tool_calls": calls}

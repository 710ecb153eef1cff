"""Finding the prompt in a logged input, and the reply in a logged output.

Applications log whatever their client library took and gave: OpenAI's two APIs, Anthropic's, LangChain's messages,
OpenTelemetry's parts, or the arguments and the result of a function of their own.
"""

import json
from typing import Any

from rlhf_core.data.layouts.conversations import parse_prompt, with_system_message
from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.logs.records import Span, decoded, fields_of, listed
from rlhf_core.data.records import Prompt
from rlhf_core.data.rows import BadRow, listed_columns, parse_text
from rlhf_core.data.tools import tool_definitions, with_tools

CANCELLED = "cancelled"  # the `finish_reason` of a reply that its client stopped
_INPUT_KEYS = "messages input prompt question query message user_message user_input request kwargs args".split()
_OUTPUT_KEYS = "message output response answer reply completion result content text".split()
_MOST_LEVELS = 6


def prompt_of(span: Span) -> Prompt:
    """Return all that a span's model saw: the system prompt, the tools and every turn. Raise `BadRow` if unclear."""
    value = decoded(span.input)
    system, tools = span.system, span.tools
    for _ in range(_MOST_LEVELS):
        if isinstance(value, dict) and not _is_message(value):
            fields = fields_of(value)
            system = system or fields.get("system") or fields.get("instructions") or fields.get("system_prompt")
            tools = tools or fields.get("tools")
            if fields.get("previous_response_id"):
                raise BadRow("its earlier turns are kept by the model's provider, and are not in the log")
            history = listed(fields.pop("history", None) or fields.pop("chat_history", None))
            value = _only_field(fields, _INPUT_KEYS, "input")
            if history and isinstance(value, str):
                value = [*history, {"role": "user", "content": value}]
        elif isinstance(value, list) and len(value) == 1 and not _is_message(value[0]):
            value = value[0]  # LangChain logs a batch of one
    if not isinstance(value, str | list | dict):
        raise BadRow("it has no input")
    prompt = parse_prompt(value if isinstance(value, str) else _messages(value))
    if system:
        (message,) = parse_messages([{"role": "system", "content": system}])
        prompt = with_system_message(prompt, message.content)
    return with_tools(prompt, tool_definitions(tools))


def reply_of(span: Span) -> str:
    """Return a span's reply, with any reasoning and tool calls. Raise `BadRow` if unclear."""
    value = decoded(span.output)
    for _ in range(_MOST_LEVELS):
        if isinstance(value, list) and value and not _is_message(value[0]):
            value = value[0]  # the first of several choices
        elif isinstance(value, dict) and not _is_message(value):
            fields = fields_of(value)
            if fields.get("finish_reason") == CANCELLED:
                raise BadRow("its reply was stopped before it ended")
            if span.is_model_call and not fields.keys() & {
                "choices",
                "generations",
                "message",
                "output",
                "content",
                "text",
            }:
                return json.dumps(value, ensure_ascii=False)  # a model's structured output
            value = _only_field(fields, ["choices", "generations", "messages", *_OUTPUT_KEYS], "output")
    if value is None or value == []:
        raise BadRow("it has no output")
    if not isinstance(value, list | dict):
        return parse_text(value, "its output")
    replies = []
    for message in reversed(parse_messages(_messages(value))):
        if message.role != "assistant":
            break
        replies.append(message.content)
    if not replies:
        raise BadRow("its output does not end with a reply")
    return "\n".join(reversed(replies))


def _only_field(fields: dict[str, Any], usual_names: list[str], what: str) -> Any:
    """Return the field with the first of these names, or else the only one that there is."""
    for name in usual_names:
        if fields.get(name):
            return fields[name]
    if len(fields) > 1:
        raise BadRow(f"it is not clear which field of its {what} ({listed_columns(fields)}) the model saw or wrote")
    return next(iter(fields.values()), None)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kinds = ("human", "ai", "system", "tool", "AIMessageChunk", "function_call", "function_call_output", "reasoning")
    return "role" in value or "lc" in value or value.get("type") in kinds


def _messages(value: Any) -> list[dict[str, Any]]:
    """Return logged messages in the form that `parse_messages` takes."""
    messages: list[dict[str, Any]] = []
    for logged in value if isinstance(value, list) else [value]:
        message = _message(logged)
        if message["role"] == "reasoning":  # OpenAI logs only a summary of it
            continue
        if messages and logged.get("type") == "function_call" and messages[-1].get("tool_calls"):
            messages[-1]["tool_calls"] += message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _message(logged: Any) -> dict[str, Any]:
    if not _is_message(logged):
        raise BadRow("one of its messages has no role")
    if "lc" in logged:  # LangChain's serialised form, whose id ends with its class, such as `HumanMessage`
        kind = str(listed(logged.get("id"))[-1:]).strip("[']").removesuffix("Chunk").removesuffix("Message")
        logged = {"role": kind.lower(), **(logged.get("kwargs") or {})}
    if logged.get("type") == "function_call":
        return {"role": "assistant", "tool_calls": [logged | {"id": logged.get("call_id")}]}
    if logged.get("type") == "function_call_output":
        return {"role": "tool", "content": logged.get("output"), "tool_call_id": logged.get("call_id")}
    role = logged.get("role") or logged.get("type")
    message = logged | {"role": {"developer": "system", "AIMessageChunk": "assistant"}.get(str(role), role)}
    if "parts" in logged:
        message["content"] = [_part(part) for part in listed(logged["parts"])]
    return message


def _part(part: Any) -> Any:
    """Return one of OpenTelemetry's parts of a message as Anthropic's API has it, which `parse_messages` knows."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "tool_call":
        return part | {"type": "tool_use"}
    if kind == "tool_call_response":
        return {"type": "tool_result", "content": part.get("response", part.get("result"))}
    return part

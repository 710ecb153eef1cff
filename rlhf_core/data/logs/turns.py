"""Finding the prompt in a logged input, and the reply in a logged output.

Applications log whatever their client library took and gave: OpenAI's two APIs, Anthropic's, LangChain's messages,
OpenTelemetry's parts, or the arguments and the result of a function of their own.
"""

import json
from typing import Any

from rlhf_core.data.layouts.conversations import parse_prompt, with_system_message
from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.layouts.prompt_parts import CONTEXT_COLUMNS, with_context
from rlhf_core.data.logs.records import Span, decoded, fields_of, listed
from rlhf_core.data.records import Prompt
from rlhf_core.data.rows import BadRow, listed_columns, parse_text, take_column
from rlhf_core.data.tools import tool_definitions, with_tools

CANCELLED = "cancelled"  # the `finish_reason` of a reply that its client stopped
_INPUT_KEYS = "messages input prompt question query message user_message user_input request".split()
_HISTORY_KEYS = ("history", "chat_history", "conversation_history")
_OUTPUT_KEYS = (
    "choices generations messages message output response answer reply completion result content text".split()
)
_API_KEYS = {"choices", "generations", "message", "output", "content", "text"}  # where models' APIs put the reply
_MOST_LEVELS = 6


def prompt_of(span: Span) -> Prompt:
    """Return all that a span's model saw: the system prompt, the tools and every turn. Raise `BadRow` if unclear."""
    value = decoded(span.input)
    system, tools, context = span.system, span.tools, None
    for _ in range(_MOST_LEVELS):
        if isinstance(value, dict) and not _is_message(value):
            fields = _named_arguments(fields_of(value))
            system = system or fields.get("system") or fields.get("instructions") or fields.get("system_prompt")
            tools = tools or fields.get("tools")
            context = context or take_column(fields, *CONTEXT_COLUMNS)
            value = _conversation_in(fields)
        elif isinstance(value, list) and len(value) == 1 and not _is_message(value[0]):
            value = value[0]  # LangChain logs a batch of one
    if not isinstance(value, str | list | dict):
        raise BadRow("it has no input")
    prompt = with_context(parse_prompt(value if isinstance(value, str) else _messages(value)), context)
    if system:
        (message,) = parse_messages([{"role": "system", "content": system}])
        prompt = with_system_message(prompt, message.content)
    return with_tools(prompt, tool_definitions(tools))


def _named_arguments(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a function that is logged as `args` and `kwargs`. Other fields come back as they are."""
    if not fields or not fields.keys() <= {"args", "kwargs"}:
        return fields
    positional = listed(fields.get("args"))
    if len(positional) > 1:
        raise BadRow("it is not clear which of its function's unnamed arguments the model saw")
    return fields_of(fields.get("kwargs")) | ({"user_input": positional[0]} if positional else {})


def _conversation_in(fields: dict[str, Any]) -> Any:
    """Return the field that has the conversation or, where the newest question is apart from its history, both."""
    if fields.get("previous_response_id"):
        raise BadRow("its earlier turns are kept by the model's provider, and are not in the log")
    history = listed(take_column(fields, *_HISTORY_KEYS))
    ends_with_a_reply = any(_message(last)["role"] in ("assistant", "ai") for last in _last_message(fields))
    if ends_with_a_reply and len(fields.keys() & set(_INPUT_KEYS)) > 1:
        history = listed(fields.pop("messages"))
    value = _only_field(fields, _INPUT_KEYS, "input")
    return [*history, {"role": "user", "content": value}] if history and isinstance(value, str) else value


def _last_message(fields: dict[str, Any]) -> list[Any]:
    return list(filter(_is_message, listed(fields.get("messages"))[-1:]))


def reply_of(span: Span) -> str:
    """Return a span's reply, with any reasoning and tool calls. Raise `BadRow` if unclear."""
    value = decoded(span.output)
    is_a_choice = False
    for _ in range(_MOST_LEVELS):
        if isinstance(value, list) and value and not _is_message(value[0]):
            if all("text" in fields_of(part) and "type" in fields_of(part) for part in value) and not is_a_choice:
                value = {"role": "assistant", "content": value}
            elif len(value) == 1 or is_a_choice:
                value = value[0]
            else:
                raise BadRow("its output is a list, and it is not clear what the user saw of that")
        elif isinstance(value, dict) and not _is_message(value):
            fields = fields_of(value)
            if fields.get("finish_reason") == CANCELLED:
                raise BadRow("its reply was stopped before it ended")
            if span.is_model_call and fields.keys().isdisjoint(_API_KEYS):
                return json.dumps(value, ensure_ascii=False)  # a model's structured output
            if isinstance(span.output, str) and len(fields) == 1 and fields.keys().isdisjoint(_OUTPUT_KEYS):
                return json.dumps(value, ensure_ascii=False)  # a reply in JSON
            is_a_choice = "choices" in fields or "generations" in fields
            value = _only_field(fields, _OUTPUT_KEYS, "output")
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


def correction_of(value: Any) -> str:
    """Return a corrected reply. One that is text stays as it is, even in JSON, unless that spells out a message."""
    if isinstance(value, str) and not _is_message(decoded(value)):
        return parse_text(value, "its correction")
    return reply_of(Span("", "", output=value))


def _only_field(fields: dict[str, Any], usual_names: list[str], what: str) -> Any:
    """Return the field with the first of these names, or else the only one that is no id."""
    usual = [fields[name] for name in usual_names if fields.get(name)]
    if usual and not isinstance(usual[0], str):
        return usual[0]
    others = [value for name, value in fields.items() if not name.endswith("_id")]
    candidates = list({value for value in usual if isinstance(value, str)}) or others
    if len(candidates) > 1:
        raise BadRow(f"it is not clear which field of its {what} ({listed_columns(fields)}) the model saw or wrote")
    return next(iter(candidates), None)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):  # LangGraph also takes a role and a text
        return (
            isinstance(value, list) and len(value) == 2 and value[0] in ("user", "human", "assistant", "ai", "system")
        )
    kinds = ("human", "ai", "system", "tool", "AIMessageChunk", "function_call", "function_call_output", "reasoning")
    return "role" in value or "lc" in value or value.get("type") in kinds


def _messages(value: Any) -> list[dict[str, Any]]:
    """Return logged messages in the form that `parse_messages` takes."""
    messages: list[dict[str, Any]] = []
    for logged in value if isinstance(value, list) else [value]:
        message = _message(logged)
        if message["role"] == "reasoning":  # OpenAI logs only a summary of it
            continue
        if messages and fields_of(logged).get("type") == "function_call" and listed(messages[-1].get("tool_calls")):
            messages[-1]["tool_calls"] = listed(messages[-1]["tool_calls"]) + message["tool_calls"]
        else:
            messages.append(message)
    return messages


def _message(logged: Any) -> dict[str, Any]:
    if not _is_message(logged):
        raise BadRow("one of its messages has no role")
    if isinstance(logged, list):
        return {"role": logged[0], "content": logged[1]}
    if "lc" in logged:  # LangChain's serialised form, whose id ends with its class, such as `HumanMessage`
        kind = str(listed(logged.get("id"))[-1:]).strip("[']").removesuffix("Chunk").removesuffix("Message")
        logged = {"role": kind.lower(), "content": "", **fields_of(logged.get("kwargs"))}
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

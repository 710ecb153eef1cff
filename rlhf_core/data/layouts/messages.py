"""Parses lists of messages, in the forms of OpenAI, Anthropic and ShareGPT, with their reasoning and their tool use."""

import json
from typing import Any

from rlhf_core.data.reasoning import Reply, split_reply
from rlhf_core.data.records import Message, as_messages
from rlhf_core.data.rows import BadRow, column_key, parse_text, refuse_media
from rlhf_core.data.tools import tool_definitions, with_calls, with_tools

Conversation = tuple[Message, ...]
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "bot", "model", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(
        ("observation", "function", "function_response", "tool_response", "tool_result", "ipython"), "tool"
    ),
}
_CALLING_ROLES = ("function_call", "tool_call")  # the content of such a message is the assistant's call
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = ("text", "input_text", "output_text")


def parse_messages(value: Any) -> Conversation:
    """Return the conversation in a list of messages, in one message, or in an object that holds `messages`."""
    if isinstance(value, tuple):  # already parsed
        return value
    tools = []
    if isinstance(value, dict):
        fields = _by_key(value)
        tools = tool_definitions(fields.get("tools"))
        value = fields.get("messages", [value])
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRow("each message needs a role and a content")
    in_order = _results_in_order_of_calls([_by_key(message) for message in value])
    messages = tuple(message for fields in in_order for message in _parse_message(fields))
    return as_messages(with_tools(messages, tools))


def _by_key(message: dict[str, Any]) -> dict[str, Any]:
    return {column_key(key): value for key, value in message.items() if value is not None}


def _results_in_order_of_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort the results of each turn's calls by their ids. Parallel calls are often logged as they finish."""
    ordered = list(messages)
    for index, message in enumerate(messages):
        calls = message.get("tool_calls")
        if isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            ids = [call.get("id") for call in calls]
            results = slice(index + 1, index + 1 + len(ids))
            if all(result.get("tool_call_id", "") in ids for result in messages[results]):
                ordered[results] = sorted(messages[results], key=lambda result: ids.index(result["tool_call_id"]))
    return ordered


def _parse_message(fields: dict[str, Any]) -> list[Message]:
    """Return one message or, where its parts hold tools' results, one for each of those and one for its text."""
    refuse_media(fields)
    role = parse_text(fields.get("role", fields.get("from")), "a message's role").strip().lower()
    content: Any = fields.get("content", fields.get("value", fields.get("text")))
    if role in _CALLING_ROLES:
        return [Message("assistant", with_calls("", content))]
    role = _ROLE_ALIASES.get(role, role)
    calls = fields.get("tool_calls") or fields.get("function_call")
    reasoning = next((fields[key] for key in _REASONING_KEYS if fields.get(key)), None)
    results = []
    if _is_typed_parts(content):
        calls = calls or _parts_of_type(content, "tool_use")
        reasoning = reasoning or "".join(map(_text_of, _parts_of_type(content, "thinking", "reasoning")))
        results = [
            Message("tool", _result_text(part.get("content"))) for part in _parts_of_type(content, "tool_result")
        ]
        content = _joined_text(content)
    elif role == "tool":
        content = _result_text(content)
    elif content is None and (calls or reasoning):
        content = ""

    text = parse_text(content, "a message's content")
    if calls:
        text = with_calls(text, calls)
    if isinstance(reasoning, str) and reasoning and role == "assistant":
        text = Reply(split_reply(text).answer, parse_text(reasoning, "the reasoning").strip()).text
    return results if results and not text else [*results, Message(role, text)]


def _is_typed_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _parts_of_type(parts: list[dict[str, Any]], *types: str) -> list[dict[str, Any]]:
    return [part for part in parts if part["type"] in types]


def _text_of(part: dict[str, Any]) -> str:
    keys = ("text", "value", "content", "thinking")
    return parse_text(next((part[key] for key in keys if part.get(key) is not None), None), "a message")


def _joined_text(parts: list[dict[str, Any]]) -> str:
    """Return the text among a message's parts. A part that no text can stand for, such as an image, is refused."""
    for part in parts:
        if part["type"] not in (*_TEXT_PARTS, "thinking", "reasoning", "tool_use", "tool_result"):
            raise BadRow(f"a message has a part of the type {part['type']!r:.40}, and only text can be learned from")
    return "".join(map(_text_of, _parts_of_type(parts, *_TEXT_PARTS)))


def _result_text(content: Any) -> str:
    """Return what a tool gave back, as text."""
    if _is_typed_parts(content):
        return _joined_text(content)
    return (
        json.dumps(content, ensure_ascii=False) if isinstance(content, list | dict) else parse_text(content, "a result")
    )

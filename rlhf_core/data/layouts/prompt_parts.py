"""Joins to a prompt the parts that have columns of their own: its context, input, system message and tools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rlhf_core.data.layouts.conversations import with_system_message
from rlhf_core.data.records import Prompt, Row, as_messages
from rlhf_core.data.rows import parse_text, take_column
from rlhf_core.data.tools import tool_definitions, with_tools

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
CONTEXT_COLUMNS = ("context", "contexts", "passage", "document", "documents")
TOOL_COLUMNS = ("tools", "functions")


def with_row_parts(prompt: Prompt, row: Row) -> Prompt:
    """Return the prompt with every part that the row has for it."""
    columns = dict(row)
    prompt = with_input(prompt, take_column(columns, "input"))
    prompt = with_context(prompt, take_column(columns, *CONTEXT_COLUMNS))
    system = _text_in(take_column(columns, *SYSTEM_COLUMNS))
    if system.strip():
        prompt = with_system_message(prompt, system)
    return with_tools(prompt, tool_definitions(take_column(columns, *TOOL_COLUMNS)))


def with_input(prompt: Prompt, value: Any) -> Prompt:
    """Return a text prompt with Alpaca's `input` added on a new line."""
    text = _text_in(value)
    if not isinstance(prompt, str) or not text.strip() or text == prompt:
        return prompt
    return f"{prompt}\n{text}"


def with_context(prompt: Prompt, value: Any) -> Prompt:
    """Return the prompt with a context, such as retrieved passages, before the user's last message.

    A prompt that already holds the context stays as it is.
    """
    context = _text_in(value).strip()
    messages = list(as_messages(prompt))
    if not context or any(context in message.content for message in messages):
        return prompt
    if isinstance(prompt, str):
        return f"{context}\n\n{prompt}"
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    messages[last] = replace(messages[last], content=f"{context}\n\n{messages[last].content}")
    return tuple(messages)


def _text_in(value: Any) -> str:
    """Return a text, or a list of texts as paragraphs. Anything else holds none."""
    texts: Sequence[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        return ""
    return "\n\n".join(parse_text(text, "a part of the prompt") for text in texts)

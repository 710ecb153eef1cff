"""Prompts, as text, chat messages or hh-rlhf transcripts."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rlhf_core.data.records import Message, Prompt, PromptRow, as_messages
from rlhf_core.data.rows import (
    BadRow,
    Reading,
    as_columns,
    file_rows,
    hub_rows,
    is_hub_id,
    parse_rows,
    plain_values,
    take_column,
)
from rlhf_core.data.settings import PromptSettings

PROMPT_COLUMNS = ("prompt", "messages", "question", "instruction", "text")
_TURN = re.compile(r"\n\n(Human|Assistant): ?")


def read_prompts(settings: PromptSettings) -> Reading[PromptRow]:
    source = settings.source
    if is_hub_id(source) and not Path(source).is_file():
        rows = hub_rows(source, settings.subset, settings.split)
    else:
        rows = file_rows(Path(source))
    return parse_rows(source, rows, partial(parse_prompt_row, column=settings.column))


@dataclass(frozen=True, kw_only=True)
class AnsweredPrompt(PromptRow):
    response: str


def read_answers(path: Path) -> Reading[AnsweredPrompt]:
    return parse_rows(str(path), file_rows(path), _parse_answer)


def _parse_answer(row: object) -> AnsweredPrompt:
    if isinstance(row, str):
        return AnsweredPrompt("", response=row)
    columns = as_columns(row)
    if (response := take_column(columns, "response", "completion", "answer")) is None:
        raise BadRow(f"it has no response (its columns: {', '.join(columns)})")
    asked = parse_prompt_row(columns)
    return AnsweredPrompt(asked.prompt, asked.extra, response=parse_text(response, "the response"))


def parse_prompt_row(row: object, column: str | None = None) -> PromptRow:
    if isinstance(row, str | list):
        return PromptRow(parse_prompt(row))
    columns = as_columns(row)
    names = (column,) if column else PROMPT_COLUMNS
    value = take_column(columns, *names)
    if value is None:
        found = ", ".join(columns)
        raise BadRow(f"it has no {' or '.join(names)} (its columns: {found}); name the column in `prompts.column`")
    return PromptRow(parse_prompt(value), plain_values(columns))


def parse_prompt(value: object) -> Prompt:
    """A prompt to be answered: answers at the end of a conversation are left off."""
    prompt: Prompt
    if isinstance(value, list) or is_transcript(value):
        prompt = parse_transcript(value) if isinstance(value, str) else parse_messages(value)
        while prompt and prompt[-1].role == "assistant":
            prompt = prompt[:-1]
    else:
        prompt = parse_text(value, "the prompt")
    if not any(message.content.strip() for message in as_messages(prompt)):
        raise BadRow("the prompt is empty")
    return prompt


def parse_text(value: object, what: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:
        return str(value)
    if not isinstance(value, str):
        raise BadRow(f"{what} is not text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRow(f"{what} holds half of a Unicode character") from None
    return value


def parse_messages(value: object) -> tuple[Message, ...]:
    if not isinstance(value, list) or not all(isinstance(m, dict) and {"role", "content"} <= set(m) for m in value):
        raise BadRow("each message needs a role and a content")
    return tuple(Message(parse_text(m["role"], "a role").lower(), parse_text(m["content"], "a message")) for m in value)


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and "\n\nAssistant:" in value


def parse_transcript(text: str) -> tuple[Message, ...]:
    """hh-rlhf's turns. Two in a row from one speaker are joined, since chat templates want them to alternate."""
    parts = _TURN.split("\n\n" + parse_text(text, "the transcript").lstrip())
    messages: list[Message] = []
    for speaker, content in zip(parts[1::2], parts[2::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        earlier = messages.pop().content + "\n\n" if messages and messages[-1].role == role else ""
        messages.append(Message(role, earlier + content))
    return tuple(messages)

"""Files of prompts, alone or each with an answer, and of running text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rlhf_core.data.conversations import parse_messages, parse_prompt, parse_text
from rlhf_core.data.records import PromptRow
from rlhf_core.data.rows import BadRow, Reading, as_columns, column_key, plain_values, take_column
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.sources import source_rows

T = TypeVar("T")
PROMPT_COLUMNS = ("prompt", "messages", "conversations", "question", "instruction", "problem", "text")


@dataclass(frozen=True, kw_only=True)
class AnsweredPrompt(PromptRow):
    response: str


def read_prompts(settings: PromptSettings) -> Reading[PromptRow]:
    return read_rows(settings, parse_prompt_row)


def read_answers(settings: PromptSettings) -> Reading[AnsweredPrompt]:
    return read_rows(settings, _parse_answer)


def read_texts(settings: PromptSettings) -> Reading[PromptRow]:
    """Each row whole: a conversation keeps its answers."""
    return read_rows(settings, _parse_whole, ("text", "content", "messages", "conversations"))


def read_rows(
    settings: PromptSettings, parse: Callable[[Any, tuple[str, ...]], T], usual: tuple[str, ...] = PROMPT_COLUMNS
) -> Reading[T]:
    """`parse` gets each row, and the names that its prompt's column may have."""
    reading: Reading[T] = Reading(settings.source)
    names = (column_key(settings.column),) if settings.column else usual
    rows = source_rows(settings, lambda cells: any(column_key(cell) in names for cell in cells), reading.note)
    reading.records = [record for _, record in reading.parse(rows, lambda row: parse(row, names))]
    reading.require_records()
    return reading


def parse_prompt_row(row: object, names: tuple[str, ...]) -> PromptRow:
    if isinstance(row, str | list):
        return PromptRow(parse_prompt(row))
    columns = dict(as_columns(row))
    value = take_column(columns, *names)
    if value is None:
        found = ", ".join(columns)
        raise BadRow(f"it has no {' or '.join(names)} (its columns: {found}); name the column in `prompts.column`")
    return PromptRow(parse_prompt(value), plain_values(columns))


def _parse_whole(row: object, names: tuple[str, ...]) -> PromptRow:
    columns = {names[0]: row} if isinstance(row, str | list) else dict(as_columns(row))
    if (value := take_column(columns, *names)) is None:
        raise BadRow(f"it has no {' or '.join(names)} (its columns: {', '.join(columns)}); name one in `column`")
    text = parse_messages(value) if isinstance(value, list | dict) else parse_text(value, "the text")
    if not text:
        raise BadRow("the text is empty")
    return PromptRow(text)


def _parse_answer(row: object, names: tuple[str, ...]) -> AnsweredPrompt:
    if isinstance(row, str):
        return AnsweredPrompt("", response=parse_text(row, "the response"))
    columns = dict(as_columns(row))
    if (response := take_column(columns, "response", "completion", "answer")) is None:
        raise BadRow(f"it has no response (its columns: {', '.join(columns)})")
    asked = parse_prompt_row(columns, names)
    return AnsweredPrompt(asked.prompt, asked.extra, response=parse_text(response, "the response"))

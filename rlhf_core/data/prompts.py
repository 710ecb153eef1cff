"""Reads prompts, prompts that each have an answer, and running text."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlhf_core.data.formats.sources import source_rows
from rlhf_core.data.layouts.conversations import parse_prompt
from rlhf_core.data.layouts.mapping import (
    Conditions,
    MappingCheck,
    mapped_names,
    with_nested_fields,
    with_roles_as_names,
)
from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.layouts.prompt_parts import with_row_parts
from rlhf_core.data.logs.reading import copied_traces, read_traces, tool_of
from rlhf_core.data.logs.records import Trace
from rlhf_core.data.logs.votes import logged_prompts
from rlhf_core.data.privacy.screening import Screen
from rlhf_core.data.records import PromptRow
from rlhf_core.data.rows import (
    BadRow,
    BadSource,
    PlacedRows,
    Reading,
    as_columns,
    column_key,
    parse_text,
    plain_values,
    take_column,
    with_first,
)
from rlhf_core.data.settings import PromptSettings

T = TypeVar("T")
# The usual names of the column that holds the prompt, or the text. Where a row has several, the first counts.
PROMPT_COLUMNS = ("prompt", "messages", "conversations", "question", "instruction", "problem", "text")
TEXT_COLUMNS = ("text", "content", "messages", "conversations")
_NAME_OF_AN_ANSWER = re.compile(r"(\w+_)?(response|answer|completion|output|reply|edit|edited|correction|chosen)")


@dataclass(frozen=True, kw_only=True)
class AnsweredPrompt(PromptRow):
    """A prompt with one answer to it."""

    response: str


def read_prompts(settings: PromptSettings, rows: PlacedRows | None = None) -> Reading[PromptRow]:
    """Read a prompt from each row of a source. If `rows` is given, it is read in place of the source's files."""
    return read_rows(settings, parse_prompt_row, rows=rows, from_log=logged_prompts)


def read_answers(settings: PromptSettings) -> Reading[AnsweredPrompt]:
    """Read a prompt and its answer from each row of a source. A bare line of text is an answer to an empty prompt."""
    return read_rows(settings, _parse_answer_row)


def read_texts(settings: PromptSettings) -> Reading[PromptRow]:
    """Read each row of a source as a whole text: unlike a prompt, a conversation keeps its last answer."""
    return read_rows(settings, _parse_text_row, TEXT_COLUMNS)


def read_rows(
    settings: PromptSettings,
    parse: Callable[[Any, tuple[str, ...]], T],
    usual_names: tuple[str, ...] = PROMPT_COLUMNS,
    rows: PlacedRows | None = None,
    from_log: Callable[[Sequence[Trace], Reading[T]], list[T]] | None = None,
) -> Reading[T]:
    """Make a record of each row of a source with `parse(row, names)`.

    `names` are those that the prompt's column may have: the one in the settings, or else `usual_names`.
    `from_log` makes the records of a production log, where that is a possible source.
    """
    reading: Reading[T] = Reading(settings.source)
    names = (column_key(settings.column),) if settings.column else usual_names
    if "prompt" in settings.columns:
        names = ("prompt",)
    header_keys = {*names, *(column_key(name.partition(".")[0]) for name in mapped_names(settings.columns))}
    mapping_check = MappingCheck(settings.columns)
    conditions = Conditions(settings.where)

    def is_header(cells: Sequence[str]) -> bool:
        return any(column_key(cell) in header_keys for cell in cells)

    def parse_mapped(row: object) -> T | None:
        if not conditions.are_met_by(row):
            return None
        if isinstance(row, dict) and settings.column and usual_names != TEXT_COLUMNS:
            _require_no_answer(settings.column, row)
        if settings.columns:
            mapping_check.see(with_nested_fields(as_columns(row), settings.columns))
            row = with_roles_as_names(as_columns(row), settings.columns)
        return parse(row, names)

    first, rows = with_first(source_rows(settings, is_header, reading.note) if rows is None else rows)
    tool = tool_of([first])
    if from_log and settings.experiment:
        reading.records = from_log(copied_traces(settings), reading)
    elif from_log and tool and not (settings.column or settings.columns):
        reading.records = from_log(read_traces(tool, rows, settings, reading), reading)
    else:
        screen = Screen(settings, is_a_log=tool is not None)
        reading.records = screen.rows(record for _, record in reading.parse(rows, parse_mapped) if record is not None)
        conditions.report(reading)
        screen.report(reading)
    reading.require_records()
    mapping_check.require_all_seen(settings.source)
    return reading


def _require_no_answer(column: str, row: dict[str, Any]) -> None:
    """Raise `BadSource` if `column`, which names the prompt, is by its name an answer to another column's prompt."""
    if not _NAME_OF_AN_ANSWER.fullmatch(column_key(column)) or isinstance(take_column(dict(row), column), list):
        return
    if any(column_key(name) in PROMPT_COLUMNS for name in row):
        raise BadSource(
            f"`column` names the prompt, and '{column}' seems to hold answers. To learn them as answers, give "
            f"`columns: {{response: {column}}}`. If they are the prompts, give `columns: {{prompt: {column}}}`."
        )


def parse_prompt_row(row: object, names: tuple[str, ...]) -> PromptRow:
    """Return a row's prompt with its other columns. The row may also be a bare text or conversation.

    Its input, context, system message and tools are joined to the prompt, and also stay among the other columns.
    """
    if isinstance(row, str | list):
        return PromptRow(parse_prompt(row))
    columns = dict(as_columns(row))
    value = take_column(columns, *names)
    if value is None or (isinstance(value, str) and not value.strip()):
        value = take_column(columns, "input") or value
    if value is None:
        listed = ", ".join(columns)
        raise BadRow(f"it has no {' or '.join(names)} (its columns: {listed}); name the column in `prompts.column`")
    return PromptRow(with_row_parts(parse_prompt(value), columns), plain_values(columns))


def _parse_text_row(row: object, names: tuple[str, ...]) -> PromptRow:
    columns = {names[0]: row} if isinstance(row, str | list) else dict(as_columns(row))
    value = take_column(columns, *names)
    if value is None:
        raise BadRow(f"it has no {' or '.join(names)} (its columns: {', '.join(columns)}); name one in `column`")
    text = parse_messages(value) if isinstance(value, list | dict) else parse_text(value, "the text")
    if not text:
        raise BadRow("the text is empty")
    return PromptRow(text)


def _parse_answer_row(row: object, names: tuple[str, ...]) -> AnsweredPrompt:
    if isinstance(row, str):
        return AnsweredPrompt("", response=parse_text(row, "the response"))
    columns = dict(as_columns(row))
    response = take_column(columns, "response", "completion", "answer")
    if response is None:
        raise BadRow(f"it has no response (its columns: {', '.join(columns)})")
    prompt_row = parse_prompt_row(columns, names)
    return AnsweredPrompt(prompt_row.prompt, prompt_row.extra, response=parse_text(response, "the response"))

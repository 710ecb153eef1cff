"""Knowing a production log by its first row, and reading its traces: selected, redacted, and without erased users."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import ModuleType
from typing import Any

from rlhf_core.data.formats.sources import require_copy, source_rows
from rlhf_core.data.layouts.joining import has_id
from rlhf_core.data.layouts.mapping import Conditions
from rlhf_core.data.logs import langfuse, langsmith, mlflow_traces, open_webui, opentelemetry
from rlhf_core.data.logs.assembling import assemble
from rlhf_core.data.logs.copies import read_copy
from rlhf_core.data.logs.records import Feedback, Span, Trace
from rlhf_core.data.privacy.redaction import Redactor, pseudonym, redaction_note, safe_name
from rlhf_core.data.privacy.screening import Users
from rlhf_core.data.rows import BadRow, PlacedRows, Reading, column_key, plain_values
from rlhf_core.data.settings import Source

# Each has `NAME`; `has_feedback(row)` and `has_spans(row)`, which know its rows; and `parse(row)`.
TOOLS = (mlflow_traces, open_webui, opentelemetry, langsmith, langfuse)
_OF_A_DATASET = ("instruction", "chosen", "rejected")  # no tool logs these, whatever ids stand beside them
_IDS = ("user", "session", "voter")


def tool_of(rows: Iterable[object], *, with_feedback: bool = False) -> ModuleType | None:
    """Return the module for the tool that wrote one of these rows, if it is known."""
    for row in rows:
        columns = {column_key(name): value for name, value in row.items()} if isinstance(row, dict) else {}
        for tool in TOOLS if columns.keys().isdisjoint(_OF_A_DATASET) else ():
            if tool.has_feedback(columns) or (tool.has_spans(columns) and not with_feedback):
                return tool
    return None


def second_file(settings: Source, reading: Reading[Any]) -> PlacedRows:
    """Yield the rows of a source's `answers`, if it has any."""
    answers = getattr(settings, "answers", None)
    if answers:
        source = Source(source=answers, encoding=settings.encoding)
        id_column = (getattr(settings, "join", None) or "").rpartition("=")[2]
        for place, row in source_rows(source, lambda cells: has_id(cells, id_column), reading.note):
            yield f"{answers.rpartition('/')[2]}, {place}", row


def copied_traces(settings: Source) -> list[Trace]:
    """Return the traces of an `mlflow:` source. They were selected and redacted as they were copied."""
    return list(without_users(read_copy(require_copy(settings)), Users(settings.erased)))


def read_traces(tool: ModuleType, rows: PlacedRows, settings: Source, reading: Reading[Any]) -> list[Trace]:
    """Return the traces in a tool's rows. What is left out or assumed goes into `reading`."""
    reading.note(f"Layout: a log of {tool.NAME}.")
    conditions = log_conditions(settings)
    traces = list(prepared(traces_in(tool, rows, reading), settings, conditions, reading))
    conditions.report(reading)
    return traces


def traces_in(tool: ModuleType, rows: PlacedRows, reading: Reading[Any]) -> Iterator[Trace]:
    """Yield the traces in a tool's rows as they are, with all their personal details."""

    def parse(row: object) -> list[Span | Feedback]:
        if not isinstance(row, dict):
            raise BadRow("it is not an object with named fields")
        return list(tool.parse(plain_values(row)))

    pieces = ((place, piece) for place, found in reading.parse(rows, parse) for piece in found)
    return assemble(pieces, reading.skipped)


def prepared(
    traces: Iterable[Trace], settings: Source, conditions: Conditions, reading: Reading[Any]
) -> Iterator[Trace]:
    """Yield the traces that the source keeps, fit to be stored."""
    replaced: Counter[str] = Counter()
    for trace in without_users(traces, Users(settings.erased)):
        if selected := select(trace, conditions):
            selected = replace(selected, attributes={})  # applications put anything there, names too
            yield selected if settings.redact is False else _redacted(selected, replaced)
    if replaced:
        reading.note(redaction_note(replaced))


def log_conditions(settings: Source) -> Conditions:
    """Return a source's `where`. A person or a session may be named by id or by pseudonym, whichever the log has."""
    where = settings.where or {}
    return Conditions({name: _with_pseudonyms(value) if name in _IDS else value for name, value in where.items()})


def _with_pseudonyms(ids: Any) -> list[Any] | None:
    given = ids if isinstance(ids, list) else [ids]
    return None if ids is None else [*given, *(pseudonym(str(one)) for one in given)]


def select(trace: Trace, conditions: Conditions) -> Trace | None:
    """Return the trace with the feedback that meets the conditions, or None if they leave it out."""
    row = {**trace.attributes, "model": trace.model}
    row |= {"session": _with_pseudonyms(trace.session), "user": _with_pseudonyms(trace.user)}
    if not trace.feedback:
        return trace if conditions.are_met_by(row) else None
    voters = {one.voter: _with_pseudonyms(one.voter or trace.user) for one in trace.feedback}
    kept = tuple(one for one in trace.feedback if conditions.are_met_by({**row, "voter": voters[one.voter]}))
    return replace(trace, feedback=kept) if kept else None


def without_users(traces: Iterable[Trace], users: Users) -> Iterator[Trace]:
    """Yield the traces of other users, without any feedback that these have given."""
    for trace in traces:
        if trace.user not in users:
            yield replace(trace, feedback=tuple(one for one in trace.feedback if one.voter not in users))


def _redacted(trace: Trace, replaced: Counter[str]) -> Trace:
    redactor = Redactor(replaced)
    return replace(
        trace,
        id=trace.id if trace.id.startswith("tr-") else str(safe_name(trace.id)),  # MLflow's own, by which it is updated
        prompt=trace.prompt and redactor.prompt(trace.prompt),
        reply=redactor.value(trace.reply),
        beside=tuple(map(redactor.response, trace.beside)),
        feedback=tuple(
            replace(one, value=redactor.value(one.value), reason=redactor.value(one.reason), voter=safe_name(one.voter))
            for one in trace.feedback
        ),
        problem=redactor.value(trace.problem),
        session=safe_name(trace.session),
        user=safe_name(trace.user),
    )

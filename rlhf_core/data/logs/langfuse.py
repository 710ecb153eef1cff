"""Langfuse's traces, observations and scores, from its API (versions 1 to 3), its tables and its blob storage."""

from collections.abc import Iterator
from typing import Any

from rlhf_core.data.logs.records import Feedback, Span, decoded, fields_of, label, listed, seconds
from rlhf_core.data.records import Row
from rlhf_core.data.rows import BadRow

NAME = "Langfuse"
SOURCES = ("API", "ANNOTATION", "EVAL")  # an application, a person in Langfuse, and one of its evaluators
_ATTRIBUTES = ("name", "trace_name", "environment", "release", "version", "tags", "metadata")


def has_feedback(row: Row) -> bool:
    return _is_score(row) or any(_is_score(fields_of(score)) for score in listed(row.get("scores")))


def has_spans(row: Row) -> bool:
    is_a_trace = {"id", "name", "user_id", "session_id"} <= row.keys() or {"id", "project_id"} <= row.keys()
    is_an_observation = {"trace_id", "parent_observation_id"} <= row.keys()
    return {"input", "output"} <= row.keys() and (is_a_trace or is_an_observation)


def _is_score(row: Row) -> bool:
    return "name" in row and row.get("source") in SOURCES and not row.keys().isdisjoint({"value", "string_value"})


def parse(row: Any) -> Iterator[Span | Feedback]:
    fields = fields_of(row)
    if _is_score(fields):
        yield _score(fields)
        return
    if "id" not in fields:
        raise BadRow("it is no trace, observation or score of Langfuse")
    yield _span(fields)
    for inner in [*listed(fields.get("observations")), *listed(fields.get("scores"))]:
        if isinstance(inner, dict):  # a list of traces gives only their ids
            yield from parse({"trace_id": fields["id"]} | fields_of(inner))


def _span(fields: Row) -> Span:
    is_a_trace = "type" not in fields
    return Span(
        trace_id=str(fields.get("trace_id", fields["id"])),
        span_id="" if is_a_trace else str(fields["id"]),
        is_root=is_a_trace or "parent_observation_id" not in fields,
        is_model_call=fields.get("type") == "GENERATION",
        input=fields.get("input"),
        output=fields.get("output"),
        tools=fields_of(fields.get("metadata")).get("tools"),
        model=label(fields.get("model") or fields.get("provided_model_name")),
        session=label(fields.get("session_id")),
        user=label(fields.get("user_id")),
        time=seconds(fields.get("timestamp") or fields.get("start_time")),
        failed=fields.get("level") == "ERROR",
        attributes=fields_of(fields.get("metadata"))
        | {key: decoded(fields[key]) for key in _ATTRIBUTES if key in fields},
    )


def _score(fields: Row) -> Feedback:
    subject = fields_of(fields.get("subject"))  # version 3 has the ids here
    trace_id = subject.get("id") if subject.get("kind") == "trace" else subject.get("trace_id", fields.get("trace_id"))
    span_id = subject.get("id") if subject.get("kind") == "observation" else fields.get("observation_id")
    if trace_id is None and span_id is None:
        raise BadRow("it scores a whole session or an experiment, and no one reply")
    data_type = fields.get("data_type")
    is_text = data_type in ("CATEGORICAL", "CORRECTION", "TEXT")  # before version 3, `value` is then a filler
    return Feedback(
        name=str(fields["name"]),
        value=fields.get("string_value", fields.get("value")) if is_text else fields.get("value"),
        by_person=fields["source"] != "EVAL" and data_type != "TEXT",
        voter=label(fields.get("author_user_id")),
        reason=label(fields.get("comment")),
        is_correction=data_type == "CORRECTION",
        time=seconds(fields.get("updated_at") or fields.get("timestamp")),
        trace_id=label(trace_id),
        span_id=label(span_id),
    )

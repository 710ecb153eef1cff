"""MLflow's traces, as `Trace.to_dict` and the table of `mlflow.search_traces` give them."""

from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlhf_core.data.logs.records import Feedback, Span, decoded, fields_of, label, listed, seconds
from rlhf_core.data.records import Row
from rlhf_core.data.rows import BadRow

NAME = "MLflow"
VERSION_TAG = "rlhf.version"  # the policy that answered
# The expectations that hold a whole reply. Others hold facts or guidelines.
CORRECTIONS = ("expected_response", "expected_output", "expected_answer", "correction")


def has_feedback(row: Row) -> bool:
    return {"trace_id", "assessments"} <= row.keys() or "trace_location" in fields_of(row.get("info"))


def has_spans(row: Row) -> bool:
    return False  # they come with the feedback


def parse(row: Any) -> Iterator[Span | Feedback]:
    fields = fields_of(row)
    whole = fields_of(fields.get("trace")) or fields
    info = fields_of(whole.get("info")) or fields
    if "trace_id" not in info:
        raise BadRow("it is no trace of MLflow")
    trace_id = str(info["trace_id"])
    labels = _by_name(info.get("trace_metadata")) | _by_name(info.get("tags"))
    yield Span(
        trace_id=trace_id,
        span_id="",
        is_root=True,
        input=fields.get("request"),
        output=fields.get("response"),
        model=label(labels.get(VERSION_TAG) or labels.get("mlflow.modelId")),
        session=label(labels.get("mlflow.trace.session")),
        user=label(labels.get("mlflow.trace.user")),
        time=seconds(info.get("request_time")),
        failed=str(info.get("state")).endswith("ERROR"),
        attributes={name: value for name, value in labels.items() if not name.startswith("mlflow.trace")}
        | {"name": labels.get("mlflow.traceName")},
    )
    for span in listed(fields_of(whole.get("data")).get("spans") or fields.get("spans")):
        yield _span(trace_id, fields_of(span))
    for assessment in map(fields_of, listed(info.get("assessments"))):
        if assessment.get("valid", True):  # one that is overridden stays, and is marked
            yield from _feedback(trace_id, assessment)


def _by_name(value: Any) -> dict[str, Any]:
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def _span(trace_id: str, span: Row) -> Span:
    attributes = _by_name(span.get("attributes"))  # each value is JSON
    inputs = decoded(attributes.get("mlflow.spanInputs"))
    return Span(
        trace_id=trace_id,
        span_id=_hexadecimal(str(span.get("span_id"))),
        is_root="parent_span_id" not in span,
        is_model_call=decoded(attributes.get("mlflow.spanType")) in ("CHAT_MODEL", "LLM"),
        input=attributes.get("mlflow.spanInputs"),
        output=attributes.get("mlflow.spanOutputs"),
        tools=attributes.get("mlflow.chat.tools"),
        model=label(decoded(attributes.get("mlflow.llm.model")) or fields_of(inputs).get("model")),
        time=seconds(span.get("start_time_unix_nano")),
    )


def _hexadecimal(span_id: str) -> str:
    """A span has its id in base64, and an assessment has the same id in hexadecimal."""
    with suppress(ValueError):
        return b64decode(span_id).hex() if span_id.endswith("=") else span_id
    return span_id


def _feedback(trace_id: str, assessment: Row) -> Iterator[Feedback]:
    name = str(assessment.get("assessment_name"))
    verdict = fields_of(assessment.get("feedback") or assessment.get("expectation"))
    value = verdict.get("value", decoded(fields_of(verdict.get("serialized_value")).get("value")))
    if value is None or ("expectation" in assessment and name not in CORRECTIONS):
        return
    source = fields_of(assessment.get("source"))
    voter = label(source.get("source_id"))
    yield Feedback(
        name=name,
        value=value,
        by_person=source.get("source_type") == "HUMAN",
        voter=None if voter == "default" else voter,
        reason=label(assessment.get("rationale") or fields_of(assessment.get("metadata")).get("comment")),
        is_correction=name in CORRECTIONS,
        time=seconds(assessment.get("last_update_time")),
        trace_id=trace_id,
        span_id=label(assessment.get("span_id")),
    )

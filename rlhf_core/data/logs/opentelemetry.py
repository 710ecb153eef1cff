"""OpenTelemetry's spans and events for generative AI, in OTLP's JSON or as the Python SDK's console exporters print."""

import re
from collections.abc import Iterator
from typing import Any

from rlhf_core.data.logs.records import Feedback, Span, decoded, fields_of, label, listed, seconds
from rlhf_core.data.records import Row
from rlhf_core.data.rows import BadRow

NAME = "OpenTelemetry"
EVALUATION = "gen_ai.evaluation."
MODEL_CALLS = ("chat", "text_completion", "generate_content")
# The conventions do not say who evaluated, so only a name can.
_OF_A_PERSON = re.compile(r"(?i)user|human|thumb")


def has_feedback(row: Row) -> bool:
    is_printed = "attributes" in row and "resource" in row and ("context" in row or "body" in row)
    return is_printed or "resource_spans" in row or "resource_logs" in row


def has_spans(row: Row) -> bool:
    return False  # `has_feedback` knows both


def parse(row: Any) -> Iterator[Span | Feedback]:
    fields = fields_of(row)
    if "attributes" in fields:
        yield from _record(fields, _attributes(fields_of(fields.get("resource")).get("attributes")))
        return
    if not has_feedback(fields):
        raise BadRow("it has no span or event of OpenTelemetry")
    for kind, records in (("spans", "spans"), ("logs", "log_records")):
        for batch in map(fields_of, listed(fields.get(f"resource_{kind}"))):
            resource = _attributes(fields_of(batch.get("resource")).get("attributes"))
            for scope in map(fields_of, listed(batch.get(f"scope_{kind}"))):
                for record in listed(scope.get(records)):
                    yield from _record(fields_of(record), resource)


def _record(record: Row, resource: Row) -> Iterator[Span | Feedback]:
    """Yield what a span says, or an event in a log. Such an event has the ids of the span that it is about."""
    attributes = _attributes(record.get("attributes"))
    ids = fields_of(record.get("context")) or record
    trace_id, span_id = _id(ids.get("trace_id")), _id(ids.get("span_id"))
    parent_id = _id(record.get("parent_span_id") or record.get("parent_id"))
    is_a_span = "start_time" in record or "start_time_unix_nano" in record
    if f"{EVALUATION}name" in attributes:
        yield _feedback(attributes, record, trace_id, parent_id if is_a_span else span_id)
    elif trace_id and span_id and (is_a_span or "gen_ai.input.messages" in attributes):
        yield _span(record, {**resource, **attributes}, trace_id, span_id, is_root=is_a_span and not parent_id)
    for event in map(fields_of, listed(record.get("events"))):
        yield from _record({"trace_id": trace_id, "span_id": span_id, **event}, resource)


def _span(record: Row, attributes: Row, trace_id: str, span_id: str, *, is_root: bool) -> Span:
    status = fields_of(record.get("status"))
    messages = decoded(attributes.get("gen_ai.input.messages")) or _numbered(attributes, "gen_ai.prompt")
    choices = listed(attributes.get("gen_ai.output.messages")) or _numbered(attributes, "gen_ai.completion")
    return Span(
        trace_id=trace_id,
        span_id=span_id,
        is_root=is_root,
        is_model_call=attributes.get("gen_ai.operation.name", "chat" if messages else None) in MODEL_CALLS,
        input=messages or None,
        output=choices[:1] or None,
        system=decoded(attributes.get("gen_ai.system_instructions")),
        tools=attributes.get("gen_ai.tool.definitions"),
        model=label(attributes.get("gen_ai.response.model") or attributes.get("gen_ai.request.model")),
        session=label(attributes.get("gen_ai.conversation.id") or attributes.get("session.id")),
        user=label(attributes.get("user.id") or attributes.get("enduser.id")),
        time=_time(record),
        failed="error.type" in attributes
        or status.get("code", status.get("status_code")) in (2, "ERROR", "STATUS_CODE_ERROR"),
        reply_id=label(attributes.get("gen_ai.response.id")),
        attributes={name: value for name, value in attributes.items() if not name.startswith("gen_ai.")},
    )


def _feedback(attributes: Row, record: Row, trace_id: str | None, span_id: str | None) -> Feedback:
    name = str(attributes[f"{EVALUATION}name"])
    reply_id = label(attributes.get("gen_ai.response.id"))  # a thumb often comes in a request, and a trace, of its own
    return Feedback(
        name=name,
        value=attributes.get(f"{EVALUATION}score.value", attributes.get(f"{EVALUATION}score.label")),
        by_person=bool(_OF_A_PERSON.search(name)) or any("human_evaluation" in key for key in attributes),
        voter=label(attributes.get("user.id") or attributes.get("enduser.id")),
        reason=label(attributes.get(f"{EVALUATION}explanation")),
        time=_time(record),
        trace_id=trace_id,
        span_id=reply_id or span_id,
    )


def _numbered(attributes: Row, prefix: str) -> list[Row]:
    """Return the messages that older instrumentations log as `PREFIX.0.role`, `PREFIX.0.content` and so on."""
    messages: list[Row] = []
    while f"{prefix}.{len(messages)}.role" in attributes:
        messages.append({key: attributes.get(f"{prefix}.{len(messages)}.{key}") for key in ("role", "content")})
    return messages


def _time(record: Row) -> float:
    names = ("start_time_unix_nano", "start_time", "time_unix_nano", "timestamp", "observed_time_unix_nano")
    return next(filter(None, (seconds(record.get(name)) for name in names)), 0.0)


def _id(value: Any) -> str | None:
    """An id of all zeros stands for none."""
    text = str(value or "").lower().removeprefix("0x")
    return text if text.strip("0") else None


def _attributes(value: Any) -> dict[str, Any]:
    """Return attributes by name. OTLP has them as a list of keys and typed values."""
    if isinstance(value, dict):
        return value
    return {
        str(pair["key"]): _plain(pair.get("value"))
        for pair in listed(value)
        if isinstance(pair, dict) and "key" in pair
    }


def _plain(typed: Any) -> Any:
    kind, value = next(iter(typed.items()), ("", None)) if isinstance(typed, dict) else ("", typed)
    if kind.startswith("array"):
        return [_plain(item) for item in listed(fields_of(value).get("values"))]
    return _attributes(fields_of(value).get("values")) if kind.startswith("kvlist") else value

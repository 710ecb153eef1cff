"""LangSmith's runs and feedback, as its client's `list_runs` and `list_feedback` and its bulk export give them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlhf_core.data.logs.records import Feedback, Span, decoded, fields_of, label, listed, seconds
from rlhf_core.data.records import Row
from rlhf_core.data.rows import BadRow

NAME = "LangSmith"
FROM_PEOPLE = ("api", "app")  # an application's buttons, and LangSmith's own annotation queues


def has_feedback(row: Row) -> bool:
    return {"run_id", "key", "feedback_source"} <= row.keys()


def has_spans(row: Row) -> bool:
    return {"id", "run_type", "inputs"} <= row.keys()


def parse(row: Any) -> Iterator[Span | Feedback]:
    fields = fields_of(row)
    if {"run_id", "key"} <= fields.keys():
        yield from _feedback(fields)
        return
    if not {"id", "run_type"} <= fields.keys():
        raise BadRow("it is no run or feedback of LangSmith")
    span = _span(fields)
    yield span
    # A run sums up its feedback without saying who gave it, so that counts only if it is asked for by name.
    totals = decoded(fields.get("feedback_stats"))
    for name, total in totals.items() if isinstance(totals, dict) and span.is_root else ():
        yield Feedback(name, fields_of(total).get("avg"), by_person=False, trace_id=span.trace_id)
    for child in listed(fields.get("child_runs")):
        yield from parse(child)


def _span(fields: Row) -> Span:
    extra = fields_of(fields.get("extra"))
    metadata = fields_of(extra.get("metadata"))
    parameters = fields_of(extra.get("invocation_params"))
    return Span(
        trace_id=str(fields.get("trace_id") or fields.get("parent_run_id") or fields["id"]),
        span_id=str(fields["id"]),
        is_root="parent_run_id" not in fields,
        is_model_call=fields["run_type"] == "llm",
        input=fields.get("inputs"),
        output=fields.get("outputs"),
        tools=parameters.get("tools"),
        model=label(metadata.get("ls_model_name") or parameters.get("model")),
        # The run's own `session_id` is its project's.
        session=label(metadata.get("thread_id") or metadata.get("session_id") or metadata.get("conversation_id")),
        user=label(metadata.get("user_id")),
        time=seconds(fields.get("start_time")),
        failed="error" in fields,
        attributes=metadata | {"name": fields.get("name"), "tags": listed(fields.get("tags")), "metadata": metadata},
    )


def _feedback(fields: Row) -> Iterator[Feedback]:
    source = fields_of(fields.get("feedback_source"))
    is_of_an_evaluator = "run" in fields_of(source.get("metadata"))  # `__run` names the evaluator's own run
    feedback = Feedback(
        name=str(fields["key"]),
        value=fields.get("score", fields.get("value")),
        by_person=source.get("type") in FROM_PEOPLE and not is_of_an_evaluator,
        voter=label(source.get("user_name") or source.get("user_id")),
        reason=label(fields.get("comment")),
        time=seconds(fields.get("modified_at") or fields.get("created_at")),
        span_id=str(fields["run_id"]),
    )
    if feedback.value is not None:
        yield feedback
    correction = fields_of(fields.get("correction"))
    # LangSmith also keeps here a person's correction of an evaluator's score.
    if correction and "score" in correction:
        yield replace(feedback, value=correction["score"], by_person=True)
    elif fields.get("correction"):
        yield replace(feedback, value=fields["correction"], is_correction=True)

"""Putting spans and feedback together into traces, so that each verdict lands on the reply that it was about."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from rlhf_core.data.logs.records import Feedback, Span, Trace
from rlhf_core.data.logs.turns import correction_of, prompt_of, reply_of
from rlhf_core.data.reasoning import split_reply
from rlhf_core.data.rows import BadRow, Skipped


def assemble(pieces: Iterable[tuple[str, Span | Feedback]], skipped: list[Skipped]) -> Iterator[Trace]:
    """Yield a trace for each request, and one more for each other call of a model that has feedback of its own.

    Each piece comes with its place in the file. Feedback on something that the log lacks is added to `skipped`.
    """
    requests: defaultdict[str, dict[str, Span]] = defaultdict(dict)
    placed_feedback = []
    for place, piece in pieces:
        if isinstance(piece, Feedback):
            placed_feedback.append((place, piece))
        else:
            spans = requests[piece.trace_id]
            spans[piece.span_id] = _completed(piece, spans[piece.span_id]) if piece.span_id in spans else piece

    for spans in requests.values():
        # Of several steps that have no parent, none is the whole request.
        parentless = [span for span in spans.values() if span.is_root and span.span_id]
        if len(parentless) > 1:
            spans |= {span.span_id: replace(span, is_root=False) for span in parentless}

    all_spans = [span for spans in requests.values() for span in spans.values()]
    by_id = {name: span for span in all_spans for name in (span.span_id, span.reply_id) if name}
    feedback: defaultdict[str, list[Feedback]] = defaultdict(list)
    for place, one in placed_feedback:
        span = requests.get(one.trace_id or "", {}).get(one.span_id or "") or by_id.get(one.span_id or "")
        trace_id = span.trace_id if span else one.trace_id
        if trace_id is None or trace_id not in requests:
            reason = "the log lacks the reply that it is about; give the file of traces or runs as `--answers FILE`"
            skipped.append(Skipped(place, reason))
        elif one.span_id and not span:
            skipped.append(Skipped(place, "the log lacks the step of its trace that it is about"))
        else:
            step = span.span_id if span and (span.is_model_call or not span.is_root) else None
            feedback[trace_id].append(replace(one, span_id=step))
    for trace_id, spans in requests.items():
        yield from _traces_of(spans, feedback[trace_id])


def _completed(span: Span, other: Span) -> Span:
    """Return a span with whatever it lacks taken from the other."""
    return replace(span, **{one.name: getattr(other, one.name) for one in fields(Span) if not getattr(span, one.name)})


def _traces_of(spans: dict[str, Span], feedback: Sequence[Feedback]) -> Iterator[Trace]:
    in_order = sorted(spans.values(), key=lambda span: span.time)
    roots = [span for span in in_order if span.is_root]
    calls = [span for span in in_order if span.is_model_call]
    answering = _answering_span(roots, calls) or replace(in_order[0], problem="no call of a model in it gave its reply")
    by_span: dict[str, list[Feedback]] = {answering.span_id: []}
    for one in feedback:
        by_span.setdefault(one.span_id or answering.span_id, []).append(one)
    for span_id, given in by_span.items():
        span = answering if span_id == answering.span_id else spans[span_id]
        if span is not answering and not span.is_model_call:
            span = replace(span, problem="its feedback is on a step that is no call of a model")
        yield _trace(span, [*roots, span, *in_order], given)


def _answering_span(roots: Sequence[Span], calls: Sequence[Span]) -> Span | None:
    """Return the span whose reply the user got.

    A model's call has the system prompt and the history, which the request as a whole often lacks. But a request
    may make further calls, such as to check the reply or to title the chat, so the call must have given its output.
    """
    for root in sorted(roots, key=lambda root: root.span_id):  # the trace's own row has no id, and so comes first
        if shown := _shown_text(root):
            return next(span for span in [*reversed(calls), *reversed(roots)] if _shown_text(span) == shown)
    # Calls for tools lead up to a reply. Of several replies, nothing says which one was shown.
    replies = [call for call in calls if "<tool_call>" not in _shown_text(call) and not call.failed]
    if len(replies) > 1:
        return None
    return next(iter([*replies, *reversed(calls), *reversed(roots)]), None)


def _shown_text(span: Span) -> str:
    with suppress(BadRow):
        return split_reply(reply_of(span)).answer.strip()
    return ""


def _trace(span: Span, context: Sequence[Span], feedback: Sequence[Feedback]) -> Trace:
    """Return one span's reply as a trace. Who asked, and when, is taken from the first in `context` that says."""

    def first(name: str) -> Any:
        return next(filter(None, (getattr(one, name) for one in context)), None)

    trace = Trace(
        id=span.trace_id,
        model=first("model"),
        session=first("session"),
        user=first("user"),
        time=first("time") or 0.0,
        failed=span.failed or any(one.failed for one in context if one.is_root),
        beside=span.beside,
        attributes={name: value for one in reversed(context) for name, value in one.attributes.items()},
    )
    given = tuple(_with_text(one) for one in feedback)
    try:
        if span.problem or trace.failed:
            raise BadRow(span.problem or "its request failed")
        return replace(trace, prompt=prompt_of(span), reply=reply_of(span), feedback=given)
    except BadRow as problem:
        return replace(trace, problem=str(problem), feedback=given)


def _with_text(feedback: Feedback) -> Feedback:
    """Return feedback without its ids, and a correction as text. It may be logged in any form that a reply is."""
    feedback = replace(feedback, trace_id=None, span_id=None)
    if not feedback.is_correction:
        return feedback
    with suppress(BadRow):
        return replace(feedback, value=correction_of(feedback.value))
    return replace(feedback, value=None)

"""Turning a log's traces into what rounds learn from: votes and prompts."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from rlhf_core.data.layouts.scored import ScoredAnswer, group_scored
from rlhf_core.data.logs.records import Trace
from rlhf_core.data.logs.verdicts import LoggedVerdict, verdicts_in
from rlhf_core.data.records import SESSION_COLUMN, Comparison, PromptRow, Response, Row, Vote, VoterKind
from rlhf_core.data.rows import Reading, Skipped
from rlhf_core.data.settings import PreferenceSource, PromptSettings
from rlhf_core.errors import InputError


def logged_votes(
    traces: Sequence[Trace], settings: PreferenceSource | PromptSettings, reading: Reading[Any]
) -> Iterator[Comparison]:
    """Yield a rating for each thumb, and a pair for each correction and for each choice between replies."""
    verdicts = []
    for verdict in verdicts_in(traces, settings.feedback, settings.good_from, reading):
        if verdict.trace.problem:
            reading.skipped.append(Skipped(f"trace {verdict.trace.id}", verdict.trace.problem))
        else:
            verdicts.append(verdict)
    if not verdicts and not reading.skipped:
        raise InputError(
            f"{reading.source} has no feedback yet. If that is in a second file, give it as `--answers FILE`. "
            "To read it as a table, name its columns with `--columns`."
        )

    rated = {(one.voter, one.trace.prompt, one.trace.reply) for one in verdicts if one.good is not None}
    ratings = []
    for verdict in verdicts:
        trace = verdict.trace
        assert trace.prompt is not None and trace.reply is not None
        reply = Response(trace.reply, trace.model)
        vote = _vote(verdict, settings)
        if verdict.good is None:
            corrected = verdict.feedback.value or ""
            if corrected.split() in ([], reply.text.split()):
                reading.skipped.append(Skipped(f"trace {trace.id}", "its correction has no text, or changes nothing"))
            else:
                yield Comparison(trace.prompt, (Response(corrected), reply), (vote,), _columns(trace))
            continue
        ratings.append(
            ("", ScoredAnswer(trace.prompt, reply, float(verdict.good), vote, _columns(trace), is_thumb=True))
        )
        # A thumb on one of several replies is a choice among them. Those with a thumb of their own are paired by it.
        for other in trace.beside:
            if (verdict.voter, trace.prompt, other.text) not in rated:
                best_first = (reply, other) if verdict.good else (other, reply)
                yield Comparison(trace.prompt, best_first, (vote,), _columns(trace))
    yield from group_scored(ratings, reading)


def logged_prompts(traces: Sequence[Trace], reading: Reading[Any]) -> list[PromptRow]:
    """Return each different prompt once, with the columns of the first trace that has it."""
    rows = {}
    for trace in traces:
        if trace.prompt is None:
            reading.skipped.append(Skipped(f"trace {trace.id}", trace.problem or ""))
        elif trace.prompt not in rows:
            rows[trace.prompt] = PromptRow(trace.prompt, _columns(trace))
    return list(rows.values())


def _vote(verdict: LoggedVerdict, settings: PreferenceSource | PromptSettings) -> Vote:
    """Return a vote for the first of two responses."""
    kind: VoterKind = getattr(settings, "voters", "unknown")
    if kind == "unknown":
        kind = "person" if verdict.feedback.by_person else "model"
    return Vote((0, 1), kind, verdict.voter, reason=verdict.feedback.reason, source=settings.source.rpartition("/")[2])


def _columns(trace: Trace) -> Row:
    """Every column is there, even if it is empty, since a repeated vote stores only those that differ."""
    time = f"{datetime.fromtimestamp(trace.time, UTC):%Y-%m-%dT%H:%M:%SZ}" if trace.time else None
    return {"trace_id": trace.id, SESSION_COLUMN: trace.session, "trace_user": trace.user, "trace_time": time}

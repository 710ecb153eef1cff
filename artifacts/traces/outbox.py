"""Logging the replies of `rlhf serve` and their feedback to MLflow, so that none is lost or doubled.

Each is first written to a SQLite file in the workspace, which a kill cannot undo and an outage of MLflow does not hold
up. It is deleted there once MLflow has it. A kill between the two steps has it sent again, to no effect.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from mlflow.entities import AssessmentSource, Expectation, Feedback, Span
from mlflow.exceptions import MlflowException
from mlflow.tracing.client import TracingClient

from rlhf_core.runtime.database import Database
from rlhf_pipeline.artifacts.store.connection import MISSING, connect, experiment_id, tracking_uri
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.workspace import Workspace

FORMAT = 1
_SCHEMA = """
CREATE TABLE messages (number INTEGER PRIMARY KEY AUTOINCREMENT, trace_id TEXT, kind TEXT, content TEXT);
CREATE INDEX by_trace ON messages (trace_id)
"""
AT_ONCE = 200
RATING = "rating"  # the names that feedback has in MLflow
CORRECTION = "expected_response"


@dataclass(frozen=True)
class LoggedReply:
    """One request and its reply, redacted. Both are in the form of OpenAI's API."""

    trace_id: str  # `tr-` and 32 hexadecimal digits
    request: dict[str, Any] | None  # None if it failed
    response: dict[str, Any] | None
    error: str | None
    session: str
    user: str | None
    tags: dict[str, str]
    start_ns: int
    end_ns: int


@dataclass(frozen=True)
class LoggedFeedback:
    """A rating or a correction of one reply. It replaces any that its voter gave before."""

    trace_id: str
    name: str
    value: bool | str
    voter: str | None  # None is whoever had the conversation
    comment: str | None


class Outbox(Database):
    """What has yet to reach the experiment that is called like a recipe."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        super().__init__(workspace.outbox(name), _SCHEMA, FORMAT)
        self._workspace = workspace
        self._name = name

    def add(self, message: LoggedReply | LoggedFeedback) -> None:
        """Store a message. It is on the disk when this returns."""
        kind = "reply" if isinstance(message, LoggedReply) else "feedback"
        with self.transaction() as db:
            db.execute(
                "INSERT INTO messages VALUES (NULL, ?, ?, ?)", (message.trace_id, kind, json.dumps(asdict(message)))
            )

    def knows(self, trace_id: str) -> bool:
        """Whether a reply with this id is waiting here, or has reached the experiment."""
        with self.transaction() as db:
            if db.execute("SELECT 1 FROM messages WHERE trace_id = ?", (trace_id,)).fetchone():
                return True
        summary = patiently(lambda: _summary(self._client(), trace_id), seconds=0)
        return summary is not None and summary.experiment_id == experiment_id(self._workspace, self._name)

    def deliver(self) -> int:
        """Send what is waiting to MLflow, in order, and return how many messages that was."""
        with self._workspace.lock(f"outbox-{self._name}"):
            with self.transaction() as db:
                waiting = db.execute("SELECT count(*) FROM messages").fetchone()[0]
            for _ in range(0, waiting, AT_ONCE):
                self._deliver_oldest()
        return waiting

    def _deliver_oldest(self) -> None:
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM messages ORDER BY number LIMIT ?", (AT_ONCE,)).fetchall()
        client = self._client()
        replies = [LoggedReply(**json.loads(row["content"])) for row in rows if row["kind"] == "reply"]
        if replies:
            client.log_spans(experiment_id(self._workspace, self._name), [_as_span(reply) for reply in replies])
        for row in rows:
            if row["kind"] == "feedback":
                _log_feedback(client, LoggedFeedback(**json.loads(row["content"])))
        with self.transaction() as db:
            db.execute("PRAGMA secure_delete = ON")
            db.execute("DELETE FROM messages WHERE number <= ?", (rows[-1]["number"],))

    def _client(self) -> TracingClient:
        connect(self._workspace)
        return TracingClient(tracking_uri(self._workspace))


def deliver_waiting(workspace: Workspace, name: str) -> None:
    """Send on what a killed `rlhf serve` has left, before an experiment is read."""
    if any(path.stem == name for path in workspace.outbox("*").parent.glob("*.db")):
        patiently(Outbox(workspace, name).deliver)


def _summary(client: TracingClient, trace_id: str) -> Any:
    try:
        return client.get_trace_info(trace_id)
    except MlflowException as error:
        if error.error_code not in (MISSING, "NOT_FOUND"):
            raise
        return None


def _as_span(reply: LoggedReply) -> Span:
    """Return the one span of a reply's trace. MLflow makes the trace from it, and overwrites one that it has."""
    attributes = {
        "mlflow.traceRequestId": reply.trace_id,
        "mlflow.spanType": "CHAT_MODEL",
        "mlflow.message.format": "openai",
        "mlflow.spanInputs": reply.request,
        "mlflow.spanOutputs": reply.response,
        "session.id": reply.session,
        "user.id": reply.user,
        **{f"mlflow.traceTag.{name}": value for name, value in ({"mlflow.traceName": "chat"} | reply.tags).items()},
    }
    return Span.from_dict(
        {
            "trace_id": reply.trace_id,
            "span_id": reply.trace_id[-16:],
            "parent_span_id": None,
            "name": "chat",
            "start_time_unix_nano": reply.start_ns,
            "end_time_unix_nano": reply.end_ns,
            "status": {"code": "ERROR" if reply.error else "OK", "message": reply.error or ""},
            "attributes": {name: json.dumps(value) for name, value in attributes.items() if value is not None},
            "events": [],
        }
    )


def _log_feedback(client: TracingClient, feedback: LoggedFeedback) -> None:
    summary = _summary(client, feedback.trace_id)
    if summary is None:
        return  # the trace has been erased since
    source = AssessmentSource("HUMAN", feedback.voter or summary.trace_metadata.get("mlflow.trace.user") or "default")
    standing = (one for one in summary.assessments if one.valid is not False)
    earlier = next((one for one in standing if (one.name, one.source) == (feedback.name, source)), None)
    if feedback.name == CORRECTION:
        comment = {"comment": feedback.comment} if feedback.comment else None  # an expectation has no rationale
        correction = Expectation(feedback.name, feedback.value, source, metadata=comment)
        if earlier is None:
            client.log_assessment(feedback.trace_id, correction)
        elif (earlier.value, earlier.metadata or None) != (feedback.value, comment):
            client.update_assessment(feedback.trace_id, earlier.assessment_id, correction)
    elif earlier is None or (earlier.value, earlier.rationale or None) != (feedback.value, feedback.comment):
        overridden = earlier.assessment_id if earlier else None
        rating = Feedback(
            feedback.name, feedback.value, source=source, rationale=feedback.comment, overrides=overridden
        )
        client.log_assessment(feedback.trace_id, rating)

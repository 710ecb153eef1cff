"""Logging what passes through the front: redacted, and on the disk before the client hears of it."""

import re
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any, TypeVar
from uuid import uuid4

from rlhf_core.data.logs.mlflow_traces import VERSION_TAG
from rlhf_core.data.privacy.redaction import Redactor, safe_name
from rlhf_core.data.records import Prompt, as_messages
from rlhf_core.data.tools import as_request
from rlhf_core.evaluation.live import LENGTH_TAG
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.traces.outbox import CORRECTION, RATING, LoggedFeedback, LoggedReply, Outbox
from rlhf_pipeline.flows.front.bodies import FeedbackRequest
from rlhf_pipeline.flows.front.lineup import Assignment

T = TypeVar("T")
REMEMBERED = 100_000  # replies and openings


@dataclass(frozen=True)
class Asked:
    """One request to one version."""

    prompt: Prompt
    session: str
    user: str | None
    id: str = field(default_factory=lambda: f"tr-{uuid4().hex}")  # of its trace, and of its reply
    start_ns: int = field(default_factory=time.time_ns)


class Journal:
    """Writes replies and feedback into the outbox. `written` is set whenever there is something to deliver."""

    def __init__(self, outbox: Outbox, *, redact: bool) -> None:
        self.outbox = outbox
        self.written = threading.Event()
        self._redact = redact
        self._lock = threading.Lock()
        # These two are only in memory. A correction needs its conversation's stand-ins, and so its real details.
        self._redactors: OrderedDict[str, Redactor | None] = OrderedDict()
        self._sessions: OrderedDict[str, str] = OrderedDict()

    def session_of(self, prompt: Prompt) -> str:
        """Return the session of a request that names none: a new one, or the one in which its first reply was given."""
        messages = as_messages(prompt)
        for index, message in enumerate(messages):
            if message.role == "assistant":
                opening = _opening(messages[:index], message.content)
                return self._sessions.get(opening, opening)
        return uuid4().hex

    def log_reply(self, asked: Asked, assignment: Assignment, choice: dict[str, Any]) -> None:
        """Log a reply. `choice` has its `message` and its `finish_reason`."""
        redactor = Redactor() if self._redact else None
        request = as_request(redactor.prompt(asked.prompt) if redactor else asked.prompt)
        response = {"choices": [redactor.value(choice) if redactor else choice]}
        text = choice["message"].get("content") or ""
        self._add_reply(asked, assignment, {LENGTH_TAG: str(len(text))}, request=request, response=response, error=None)
        self._remember(self._redactors, asked.id, redactor if redactor and redactor.replaced else None)
        self._remember(self._sessions, _opening(asked.prompt, text), asked.session)

    def log_failure(self, asked: Asked, assignment: Assignment, error: str) -> None:
        """Log that a version gave no reply. Nothing can be learned from that, so no text is kept."""
        self._add_reply(asked, assignment, {}, request=None, response=None, error=error)

    def log_feedback(self, feedback: FeedbackRequest) -> bool:
        """Log feedback, unless there is no reply with its id. Returns whether there is."""
        is_an_id = re.fullmatch(r"tr-[0-9a-f]{32}", feedback.id)
        if not is_an_id or not (feedback.id in self._redactors or self.outbox.knows(feedback.id)):
            return False
        texts = [feedback.correction, feedback.comment or None]
        if self._redact:
            texts = (self._redactors.get(feedback.id) or Redactor()).value(texts)
        correction, comment = texts
        for name, value in ((RATING, feedback.rating), (CORRECTION, correction)):
            if value is not None:
                self.outbox.add(LoggedFeedback(feedback.id, name, value, self._name(feedback.user), comment))
        self.written.set()
        return True

    def _add_reply(self, asked: Asked, assignment: Assignment, tags: dict[str, str], **outcome: Any) -> None:
        reply = LoggedReply(
            trace_id=asked.id,
            session=self._name(asked.session) or "",
            user=self._name(asked.user),
            tags=tags | assignment.tags | {VERSION_TAG: assignment.backend.version},
            start_ns=asked.start_ns,
            end_ns=time.time_ns(),
            **outcome,
        )
        self.outbox.add(reply)
        self.written.set()

    def _name(self, name: str | None) -> str | None:
        return safe_name(name) if self._redact else name

    def _remember(self, memory: OrderedDict[str, T], key: str, value: T) -> None:
        with self._lock:
            memory[key] = value
            if len(memory) > REMEMBERED:
                memory.popitem(last=False)


def _opening(prompt: Prompt, first_reply: str) -> str:
    return digest([message.content for message in as_messages(prompt)], first_reply.strip())[:32]

"""What every production log comes down to.

A tool logs spans, which are the steps of answering one request, and feedback on them. Put together they give a trace:
one reply, with all that the model saw and all that was said of it.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from rlhf_core.data.records import Prompt, Response, Row
from rlhf_core.data.rows import column_key


@dataclass(frozen=True, slots=True)
class Feedback:
    """One verdict on a reply, or its corrected text."""

    name: str
    value: Any  # a thumb, a score or a word; of a correction, the better reply
    by_person: bool
    voter: str | None = None
    reason: str | None = None
    is_correction: bool = False
    time: float = 0.0  # in seconds since 1970, or 0 if the log does not say
    # What it is on. With no span, that is the reply to the whole request.
    trace_id: str | None = None
    span_id: str | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """One step of answering a request, with its input and output as the tool logged them."""

    trace_id: str
    span_id: str
    is_root: bool = False  # whether it is the whole request
    is_model_call: bool = False
    input: Any = None
    output: Any = None
    system: Any = None  # this and the next are for tools that log them apart from the input
    tools: Any = None
    model: str | None = None
    session: str | None = None
    user: str | None = None
    time: float = 0.0
    failed: bool = False
    reply_id: str | None = None  # by which feedback may name it
    attributes: Row = field(default_factory=dict)  # its tags and metadata, for `where`
    beside: tuple[Response, ...] = ()  # other replies that the user saw next to it
    problem: str | None = None  # why nothing can be learned from it


@dataclass(frozen=True, slots=True)
class Trace:
    """One reply in production. It has a `prompt` and a `reply`, or else a `problem`."""

    id: str
    prompt: Prompt | None = None
    reply: str | None = None
    problem: str | None = None
    model: str | None = None
    session: str | None = None
    user: str | None = None
    time: float = 0.0
    failed: bool = False
    feedback: tuple[Feedback, ...] = ()
    beside: tuple[Response, ...] = ()
    attributes: Row = field(default_factory=dict)


def fields_of(value: Any) -> dict[str, Any]:
    """Return an object's fields that have a value, by their names in snake case. Anything else has none."""
    value = decoded(value)
    if not isinstance(value, dict):
        return {}
    return {column_key(str(name)): inner for name, inner in value.items() if inner is not None and inner != ""}


def decoded(value: Any) -> Any:
    """Return the object, list or text that a text spells out in JSON. Anything else comes back as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def listed(value: Any) -> list[Any]:
    """Return a list, which may be spelled out in JSON. Anything else gives an empty one."""
    value = decoded(value)
    return value if isinstance(value, list) else []


def label(value: Any) -> str | None:
    """Return an id or a name as text, or None if there is none."""
    return None if value is None or value == "" else str(value)


def seconds(value: Any) -> float:
    """Return a time in seconds since 1970, or 0. It may be in ISO 8601, or a count of seconds down to nanoseconds."""
    with suppress(ValueError, TypeError, OverflowError):
        count = int(float(value))
        return float(value) / 1000 ** max(0, (len(str(count)) - 9) // 3)
    with suppress(ValueError):
        moment = datetime.fromisoformat(str(value))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return 0.0

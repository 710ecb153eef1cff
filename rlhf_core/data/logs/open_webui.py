"""Open WebUI's export of feedback. Each row rates one message, and holds the whole chat as a tree of messages."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rlhf_core.data.logs.records import Feedback, Span, fields_of, label, listed, seconds
from rlhf_core.data.records import Response, Row
from rlhf_core.data.rows import BadRow, BadSource, parse_text

NAME = "Open WebUI"
_REASONING = re.compile(r'\A\s*<details type="reasoning".*?</details>\s*', re.DOTALL)  # as the page shows it, quoted


def has_feedback(row: Row) -> bool:
    return {"data", "meta", "snapshot"} <= row.keys() or {"chat_id", "sibling_model_ids", "rating"} <= row.keys()


def has_spans(row: Row) -> bool:
    return False  # they come with the feedback


def parse(row: Any) -> Iterator[Span | Feedback]:
    fields = fields_of(row)
    if "chat_id" in fields and "meta" not in fields:
        raise BadSource("Open WebUI's CSV export has no conversations. Export the feedback as JSON.")
    data = fields_of(fields.get("data"))
    meta = fields_of(fields.get("meta"))
    chat = fields_of(fields_of(fields_of(fields.get("snapshot")).get("chat")).get("chat"))
    tree = fields_of(chat.get("history")).get("messages")
    rated = str(meta.get("message_id"))
    if not isinstance(tree, dict) or not isinstance(tree.get(rated), dict):
        raise BadRow("its snapshot of the chat lacks the message that is rated")
    span = Span(
        trace_id=f"{meta.get('chat_id')}/{rated}",
        span_id="",
        is_root=True,
        is_model_call=True,
        system=fields_of(chat.get("params")).get("system") or chat.get("system"),
        model=label(data.get("model_id") or tree[rated].get("model")),
        session=label(meta.get("chat_id")),
        user=label(fields.get("user_id")),
        time=seconds(tree[rated].get("timestamp") or fields.get("created_at")),
        failed=bool(tree[rated].get("error")),
        attributes={"arena": bool(meta.get("arena")), "tags": listed(data.get("tags")) + listed(meta.get("tags"))},
    )
    try:
        *earlier, reply = [{"role": message.get("role"), "content": _text(message)} for message in _path(tree, rated)]
        beside = _beside(tree, rated) if data.get("sibling_model_ids") else ()
        yield replace(span, input=earlier, output=reply, beside=beside)
    except BadRow as problem:
        yield replace(span, problem=str(problem))
    reason = ": ".join(str(data[key]) for key in ("reason", "comment") if key in data)
    time = seconds(fields.get("updated_at"))
    yield Feedback("rating", data.get("rating"), True, span.user, reason or None, time=time, trace_id=span.trace_id)


def _path(tree: Row, last: str) -> list[Row]:
    """Return the messages from the chat's first to this one. Edits and other tries are on other branches."""
    path: dict[str, Row] = {}
    message_id = last
    while message_id:
        if message_id in path or not isinstance(tree.get(message_id), dict):
            raise BadRow("its chat lacks an earlier message")
        path[message_id] = tree[message_id]
        message_id = str(tree[message_id].get("parentId") or "")
    return list(reversed(path.values()))


def _beside(tree: Row, rated: str) -> tuple[Response, ...]:
    """Return the other finished replies to the same message."""
    parent = tree[rated].get("parentId")
    others = [
        one for key, one in tree.items() if key != rated and isinstance(one, dict) and one.get("parentId") == parent
    ]
    responses = []
    for one in others:
        if one.get("done", True) and not one.get("error"):
            with suppress(BadRow):
                responses.append(Response(_text(one), label(one.get("selectedModelId") or one.get("model"))))
    return tuple(response for response in responses if response.text)


def _text(message: Row) -> str:
    """Return a message's text. Newer releases keep a reply as items of OpenAI's Responses API."""
    items = [fields_of(item) for item in listed(message.get("output"))]
    content = parse_text(message.get("content") or "", "a message")
    uses_tools = '<details type="tool_calls"' in content or any("call" in str(item.get("type")) for item in items)
    if message.get("files") or message.get("sources") or uses_tools:
        raise BadRow("its chat drew on files, searches or tools, which the export does not hold as the model saw them")
    parts = [part for item in items if item.get("type") == "message" for part in listed(item.get("content"))]
    return "\n".join(str(fields_of(part).get("text", "")) for part in parts) or _REASONING.sub("", content)

"""The layout of OpenAssistant's trees, in which each message lists its `replies`, and replies have a `rank`."""

from collections.abc import Iterator
from typing import Any

from rlhf_core.data.layouts.conversations import parse_prompt
from rlhf_core.data.layouts.fields import Fields, parse_number
from rlhf_core.data.layouts.ordered import ranks_by_place
from rlhf_core.data.records import Comparison, Message, Response, Row
from rlhf_core.data.rows import BadRow, parse_text, plain_values, take_column


def tree_in(row: Row) -> dict[str, Any] | None:
    """Return the first message of the row's tree, which is the row itself or its `prompt`. None if it has none."""
    for message in (row.get("prompt"), row):
        if isinstance(message, dict) and isinstance(message.get("replies"), list) and "role" in message:
            return message
    return None


def reply_tree(fields: Fields) -> list[Comparison]:
    """Read a comparison from every level at which two or more of the assistant's replies are ranked, lowest first."""
    root = tree_in(fields.row)
    assert root is not None
    for column in ("prompt",) if root is not fields.row else ("role", "text", "content", "replies"):
        if column in fields.row:
            fields.take(column)
    comparisons = list(_comparisons_below(dict(plain_values(root)), (), fields))  # which limits the depth
    if not comparisons:
        raise BadRow("no two replies to one message have a `rank`")
    return comparisons


def _comparisons_below(message: dict[str, Any], earlier: tuple[Message, ...], fields: Fields) -> Iterator[Comparison]:
    role = "assistant" if message.get("role") == "assistant" else "user"
    conversation = (*earlier, Message(role, _text_of(message)))
    replies = [reply for reply in message.get("replies") or () if isinstance(reply, dict) and not reply.get("deleted")]
    ranked = [reply for reply in replies if reply.get("role") == "assistant" and reply.get("rank") is not None]
    if role == "user" and len(ranked) > 1:
        vote = fields.vote(ranks_by_place([parse_number(reply["rank"], "a rank") for reply in ranked]))
        responses = tuple(Response(_text_of(reply)) for reply in ranked)
        yield Comparison(parse_prompt(conversation), responses, (vote,), fields.extra())
    for reply in replies:
        yield from _comparisons_below(reply, conversation, fields)


def _text_of(message: dict[str, Any]) -> str:
    return parse_text(take_column(dict(message), "text", "content"), "a message's text")

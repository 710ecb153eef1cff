"""Public data sets with conventions of their own: SHP's and HelpSteer's columns, and OpenAssistant's trees."""

from collections.abc import Callable, Iterator
from typing import Any

from rlhf_core.data.layouts.conversations import parse_prompt
from rlhf_core.data.layouts.fields import Fields, parse_number
from rlhf_core.data.layouts.ordered import ranks_by_place
from rlhf_core.data.records import Comparison, Message, Response, Row
from rlhf_core.data.rows import BadRow, column_key, parse_text, plain_values, take_column

_SIGNED_SCALES = ("overall_preference", "preference_strength")


def in_usual_columns(row: dict[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Return a row of SHP or of HelpSteer with a prompt, two responses and a winner. Any other comes back as it is."""
    keys = {column_key(name) for name in row}
    if {"history", "human_ref_a", "human_ref_b", "labels"} <= keys:
        note("The columns are those of SHP, in which `labels` is 1 if A wins and 0 if B does.")
        return _from_shp(type(row)(row))
    scale = next((name for name in _SIGNED_SCALES if name in keys), None)
    if scale and {"response_1", "response_2"} <= keys and not keys & {"winner", "preference", "choice", "label"}:
        return _from_signed_scale(type(row)(row), scale, note)
    return row


def _from_shp(row: dict[str, Any]) -> dict[str, Any]:
    label = parse_number(take_column(row, "labels"), "`labels`")
    row["prompt"] = take_column(row, "history")
    row["response_a"] = take_column(row, "human_ref_a")
    row["response_b"] = take_column(row, "human_ref_b")
    row["winner"] = {1.0: "a", 0.0: "b", None: None}.get(label)
    return row


def _from_signed_scale(row: dict[str, Any], scale: str, note: Callable[[str], None]) -> dict[str, Any]:
    """HelpSteer gives a number from -3 to 3. A file that only shares its columns' names holds words there."""
    value = str(take_column(dict(row), scale)).strip()
    if not value.lstrip("+-").replace(".", "", 1).isdecimal():
        return row
    note(f"`{scale}` is read as in HelpSteer: below 0 the first answer wins, above 0 the second, and 0 is a tie.")
    take_column(row, scale)
    number = float(value)
    if number == 0:
        row["winner"] = "tie"
    else:
        row["winner"] = "first" if number < 0 else "second"
    row["strength"] = abs(number)
    return row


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

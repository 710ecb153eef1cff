"""The layouts of feedback from production: one answer with a thumb up or down, or with a person's correction."""

from dataclasses import replace
from typing import Any

from rlhf_core.data.layouts.conversations import parse_answers
from rlhf_core.data.layouts.fields import Fields, is_blank
from rlhf_core.data.layouts.ordered import ranked_list
from rlhf_core.data.layouts.scored import GOOD_FROM_HINT, ScoredAnswer, one_answer, verdicts_in, with_score
from rlhf_core.data.layouts.thumbs import parse_thumb
from rlhf_core.data.records import Comparison
from rlhf_core.data.rows import BadRow, BadSource

NO_EDIT = ("n/a", "#n/a", "null", "-", "no change", "no changes", "no edit", "unchanged")  # what people write for none


def thumbs(fields: Fields) -> Comparison | list[ScoredAnswer]:
    """Read a row with one answer and a verdict on it alone: true or false, 1 or 0, up or down, or an emoji."""
    answer = fields.peek("response")
    if isinstance(answer, list) and len(answer) > 1 and all(isinstance(text, str) for text in answer):
        return ranked_list(fields)  # several answers, so the label is no thumb
    columns = fields.columns
    column = columns.roles["thumb"] if "thumb" in columns else columns.winners[0]
    value = fields.take(column)
    if "thumb_down" in columns:
        return [_from_two_buttons(fields, up=value, down=fields.get("thumb_down"))]
    return [_with_thumb(fields, column, verdict) for verdict in verdicts_in(fields, column)]


def _with_thumb(fields: Fields, column: str, value: Any) -> ScoredAnswer:
    is_a_number = str(value).strip().lstrip("-").replace(".", "", 1).isdecimal()
    if is_a_number and fields.settings.good_from is not None:
        return with_score(fields, column, value)
    good = parse_thumb(value)
    if good is None and is_a_number:
        raise BadSource(
            f"'{column}' is {value}, which is no thumb. If it is a score, {GOOD_FROM_HINT}. If every prompt has "
            f"several answers, `--column 'score={column}'` ranks them."
        )
    if good is None:
        raise BadRow(f"'{column}' is {value!r:.40}, which says neither good nor bad")
    return replace(one_answer(fields, score=float(good), is_thumb=True), cell=str(value).strip().removesuffix(".0"))


def _from_two_buttons(fields: Fields, up: Any, down: Any) -> ScoredAnswer:
    """Read a row that says of each button whether it was pressed, or how often."""
    ups = _presses(up)
    downs = _presses(down)
    if ups == downs:
        raise BadRow("it has as many thumbs up as down, which is no verdict")
    return one_answer(fields, score=float(ups > downs), is_thumb=True)


def _presses(value: Any) -> float:
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() else parse_thumb(value) is True


def edited_answer(fields: Fields) -> Comparison | list[ScoredAnswer]:
    """Read a row with an answer and its corrected version, which wins. With no correction, any thumb is read."""
    edited = fields.decode_conversation(fields.get("edited"))
    original = fields.decode_conversation(fields.peek("response"))
    is_a_placeholder = isinstance(edited, str) and edited.strip().lower() in NO_EDIT
    if not is_blank(edited) and not is_a_placeholder and not _read_the_same(edited, original):
        fields.get("response")
        return fields.comparison(fields.answers([edited, original]), fields.vote((0, 1)))
    if "thumb" in fields.columns or fields.columns.winners:
        return thumbs(fields)
    raise BadRow("its answer was not edited")


def _read_the_same(edited: Any, original: Any) -> bool:
    _, (first, second) = parse_answers("any prompt", [edited, original])
    return first.text.split() == second.text.split()

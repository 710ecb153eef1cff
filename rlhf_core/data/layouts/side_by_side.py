"""Rows with a column for each answer, and a verdict: a winner, several annotators', one-hot, scores or ranks."""

import re
from collections.abc import Iterator
from typing import Any

from rlhf_core.data.conversations import parse_text
from rlhf_core.data.layouts.fields import Fields, decoded, is_blank, parse_number
from rlhf_core.data.layouts.ordered import by_place
from rlhf_core.data.records import Comparison, Message, Prompt, Response, Vote, ranks_by_score
from rlhf_core.data.rows import BadRow, Unclear, column_key

Ranks = tuple[int | None, ...]
_TIE = re.compile(
    r"tie(_both_?bad|_inconsistent)?|tied|draw|equal|(about_the_)?same|neither|none|no_preference|="
    r"|(both|equally)(_are)?(_equally)?(_?(good|bad))?"
)
_NAMED = re.compile(
    r"(?:(?:model|response|answer|output|option|completion|assistant)_?)?(.+?)"
    r"(?:_is)?(?:_much|_slightly|_clearly|_significantly)?(?:_better|_wins)?"
)
_NO_VOTE = ("n/a", "na", "-", "skip", "skipped")
_SIDES = {"a": 0, "left": 0, "first": 0, "b": 1, "right": 1, "second": 1}
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?|true|false|yes|no")


def side_by_side(fields: Fields) -> Comparison:
    columns = fields.columns
    answers, models = read_sides(fields)
    if columns.winners:
        columns.require_clear("winner")
        votes = list(_votes(fields, models))
    elif columns.has_series("won"):
        votes = [fields.vote(_one_hot(fields), in_order=True)]
    else:
        kind = "rank" if columns.has_series("rank") else "score"
        numbers = [parse_number(fields.take(columns.series[kind][s]), f"a {kind}") for s in columns.suffixes]
        ranks = by_place(numbers) if kind == "rank" else ranks_by_score(numbers)
        votes = [fields.vote(ranks[: len(models)], in_order=True)]
    if not votes:
        raise BadRow("it has no vote")
    return fields.comparison(answers, *votes)


def read_sides(fields: Fields) -> tuple[tuple[Prompt, tuple[Response, ...]], list[Any]]:
    columns = fields.columns
    values = [fields.take(column) for column in columns.series["answer"].values()]
    while len(values) > 2 and is_blank(values[-1]):
        values.pop()
    models = [fields.take(columns.series["model"].get(suffix)) for suffix in columns.suffixes][: len(values)]
    if "prompt" in columns:
        values = _arena_turns(fields, values)
    return fields.answers(values, models), models


def _arena_turns(fields: Fields, values: list[Any]) -> list[Any]:
    """Some arena files spell the user's turns, and each side's replies, as lists."""
    if not isinstance(asked := decoded(fields.row[fields.columns.roles["prompt"]]), list):
        return values
    sides = list(map(decoded, values))
    lists = all(isinstance(turns, list) and len(turns) == len(asked) > 0 for turns in (asked, *sides))
    if not lists or not all(isinstance(turn, str) for turn in asked):
        return values
    fields.row = {**fields.row, fields.columns.roles["prompt"]: None}
    return [
        tuple(
            Message(role, parse_text(text, "a turn"))
            for exchange in zip(asked, replies, strict=True)
            for role, text in zip(("user", "assistant"), exchange, strict=True)
        )
        for replies in sides
    ]


def _votes(fields: Fields, models: list[Any]) -> Iterator[Vote]:
    winners = fields.columns.winners
    for column in winners:
        value = decoded(fields.take(column))
        if isinstance(value, str) and column_key(column) == "votes":
            value = re.split(r"[,;|]", value)
        for each in value if isinstance(value, list) else [value]:
            voter = column if len(winners) > 1 else None
            if isinstance(each, dict):
                voter = fields.label(next((each[key] for key in ("annotator", "rater", "judge") if key in each), voter))
                each = next((each[key] for key in ("winner", "selected", "vote", "choice") if key in each), str(each))
            if not is_blank(each) and str(each).strip().lower() not in _NO_VOTE:
                yield fields.vote(winner_ranks(fields, column, each, models), voter=voter, in_order=True)


def winner_ranks(fields: Fields, column: str, value: Any, models: list[Any]) -> Ranks:
    """The winner is first, and any others share second place."""
    text = re.sub(r"(?<=\d)[.,]0+$", "", str(value).strip().lower())
    given = {str(key).strip().lower(): meaning for key, meaning in fields.settings.winner_values.items()}
    if text in given:
        index = _SIDES.get(given[text])
    elif given and _NUMBER.fullmatch(text):
        raise Unclear(f"'{column}' is {text}, which `--winner-values` does not explain. Add it.")
    else:
        index = _winner(fields, column, text, models)
    if index is not None and index >= len(models):
        raise BadRow(f"'{column}' names an answer that is empty")
    return tuple(int(index is not None and other != index) for other in range(len(models)))


def _winner(fields: Fields, column: str, text: str, models: list[Any]) -> int | None:
    suffixes, key = fields.columns.suffixes, column_key(text)
    if _NUMBER.fullmatch(text):
        # The columns themselves are numbered. HelpSteer 3's are too, but its preference is a scale from -3 to 3.
        if text in suffixes and column_key(column) != "overall_preference":
            return suffixes.index(text)
        raise Unclear(
            f"'{column}' is {text}, and such values could mean either answer or a tie. Say what each means, for "
            "example `--winner-values 0=a,1=b,2=tie` (in a recipe, the source's `winner_values`)."
        )
    names = [column_key(name) for name in fields.columns.series["answer"].values()]
    side = _NAMED.fullmatch(key)
    for options, wanted in ((names, key), (suffixes, side and side[1]), ([str(m).lower() for m in models if m], text)):
        if wanted and options.count(wanted) == 1 and len(options) >= len(models):
            return options.index(wanted)
    if side and side[1] in _SIDES and len(suffixes) == 2:
        return _SIDES[side[1]]
    if _TIE.fullmatch(key):
        return None
    raise BadRow(f"'{column}' is {text!r:.40}, which names no answer and no tie (`--winner-values` can explain it)")


def _one_hot(fields: Fields) -> Ranks:
    columns = fields.columns
    won = [bool(parse_number(fields.take(columns.series["won"][s]), "a winner column")) for s in columns.suffixes]
    tied = bool(parse_number(fields.get("tie"), "the tie column"))
    if sum(won) + tied != 1:
        raise BadRow(f"{sum(won) + tied} of its winner and tie columns are set, and one should be")
    return tuple(int(not tied and not flag) for flag in won)

"""The layout with a column for each answer, and a verdict.

The verdict is a winner, one for each of several annotators, one-hot columns, or a score or a rank for each answer.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from rlhf_core.data.layouts.fields import (
    Fields,
    ParsedAnswers,
    decode_list,
    is_blank,
    parse_label,
    parse_list,
    parse_number,
)
from rlhf_core.data.layouts.ordered import Places, ranks_by_place
from rlhf_core.data.records import Comparison, Message, Vote, ranks_by_score
from rlhf_core.data.rows import BadRow, BadSource, column_key, parse_text

# The ways in which a winner's cell says "tie", as `column_key` spells them.
_TIE = re.compile(
    r"tie(_both_?bad|_inconsistent)?|tied|draw|equal|(about_the_)?same|neither|none|no_preference|="
    r"|(both|equally)(_are)?(_equally)?(_?(good|bad))?"
)
# Picks the `b` out of a phrase such as `response_b_is_much_better`.
_SIDE_IN_PHRASE = re.compile(
    r"(?:(?:model|response|answer|output|option|completion|assistant|text|reply|summary|candidate)_?)?(.+?)"
    r"(?:_is)?(?:_much|_slightly|_clearly|_significantly)?(?:_better|_wins)?"
)
# A verdict may be followed by its reason, as in "Text 2. It gives a time." If that names an answer too, it is unclear.
_END_OF_A_VERDICT = re.compile(r"[.\n]\s+|,? because ")
_NAMES_A_SIDE = re.compile(
    r"\b(model|response|answer|output|option|text|reply|summary) ?(\d|[ab])\b|\b(b|a is|a was|worse)\b"
)
_NO_VOTE = ("n/a", "na", "-", "skip", "skipped")
_SIDE_INDEX = {"a": 0, "left": 0, "first": 0, "b": 1, "right": 1, "second": 1}
_NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)?|true|false|yes|no")
_ZERO_DECIMALS = re.compile(r"(?<=\d)[.,]0+$")


@dataclass(frozen=True, slots=True)
class Sides:
    """The answers of a row, and for each the value of its `model_…` column or None."""

    answers: ParsedAnswers
    models: list[Any]


def side_by_side(fields: Fields) -> Comparison:
    """Read a row with a column for each answer, such as `response_a` and `response_b`, and a verdict."""
    columns = fields.columns
    sides = read_sides(fields)
    if "pair_winners" in columns:
        votes = _pair_votes(fields, len(sides.models))
    elif "ranks" in fields.settings.columns:
        places = [parse_number(place, "a rank") for place in _list_of(fields, "ranks", len(sides.models))]
        votes = [fields.vote(ranks_by_place(places), in_order=True)]
    elif columns.criteria:
        votes = _votes_by_criterion(fields, sides.models)
    elif columns.winners:
        columns.require_unambiguous("winner")
        votes = list(_winner_votes(fields, columns.winners, sides.models))
    elif columns.has_series("won"):
        votes = [fields.vote(_one_hot_ranks(fields), in_order=True)]
    else:
        ranks = _numeric_ranks(fields)[: len(sides.models)]
        votes = [fields.vote(ranks, in_order=True)]
    if not votes:
        raise BadRow("it has no vote")
    return fields.comparison(sides.answers, *votes)


def read_sides(fields: Fields) -> Sides:
    """Read the answers' columns and their models'. Blank answers at the end, past the second, are left off."""
    columns = fields.columns
    values = [fields.take(column) for column in columns.series["answer"].values()]
    while len(values) > 2 and is_blank(values[-1]):
        values.pop()
    models = [fields.take(columns.series["model"].get(suffix)) for suffix in columns.suffixes]
    models = models[: len(values)]
    conversations = _arena_conversations(fields, values)
    if conversations is not None:
        values = conversations
        fields.row = {**fields.row, columns.roles["prompt"]: None}  # the prompt is now inside each conversation
    return Sides(fields.answers(values, models), models)


def _arena_conversations(fields: Fields, values: list[Any]) -> list[tuple[Message, ...]] | None:
    """Return each side's conversation if the row lists the user's turns and each side's replies, as some arenas do."""
    questions = decode_list(fields.peek("prompt"))
    if not isinstance(questions, list) or not questions or not all(isinstance(turn, str) for turn in questions):
        return None
    replies_by_side = [decode_list(value) for value in values]
    if not all(isinstance(replies, list) and len(replies) == len(questions) for replies in replies_by_side):
        return None
    conversations = []
    for replies in replies_by_side:
        messages = []
        for question, reply in zip(questions, replies, strict=True):
            messages.append(Message("user", parse_text(question, "a turn")))
            messages.append(Message("assistant", parse_text(reply, "a turn")))
        conversations.append(tuple(messages))
    return conversations


def _list_of(fields: Fields, role: str, length: int) -> list[Any]:
    column = fields.columns.roles[role]
    values = parse_list(fields.get(role), f"'{column}'")
    if len(values) != length:
        raise BadRow(f"'{column}' has {len(values)} value(s), and needs {length}")
    return values


def _pair_votes(fields: Fields, count: int) -> list[Vote]:
    """Return a vote for each of the pairs 1-2, 1-3, 2-3 and so on, from a list of 1 (the first wins), 2 and 0."""
    pairs = list(combinations(range(count), 2))
    votes = []
    for (first, second), winner in zip(pairs, _list_of(fields, "pair_winners", len(pairs)), strict=True):
        if str(winner) not in ("0", "1", "2"):
            raise BadRow(f"a pair's winner is {winner!r:.40}, and not 1, 2 or, for a tie, 0")
        places = {first: int(str(winner) == "2"), second: int(str(winner) == "1")}
        votes.append(fields.vote([places.get(index) for index in range(count)], in_order=True))
    return votes


def _votes_by_criterion(fields: Fields, models: list[Any]) -> list[Vote]:
    """Return the votes of a row that has a verdict on each of several criteria, and perhaps an overall one."""
    columns = fields.columns
    columns.require_unambiguous("winner")
    overall = {
        column: "helpful" if column_key(column) == "better_response_id" else "overall" for column in columns.winners
    }
    criteria = overall | columns.criteria
    if len(criteria) > 1:
        fields.note(
            f"Each row has a vote on each of the criteria {', '.join(dict.fromkeys(criteria.values()))}. Give them "
            "weights in `reward.criteria`, or read only one with `--column winner=NAME`. Otherwise all count alike."
        )
    votes = []
    for column, criterion in criteria.items():
        votes += [replace(vote, criterion=criterion) for vote in _winner_votes(fields, [column], models)]
    return votes


def _require_plain_votes(fields: Fields, column: str, verdicts: list[Any], answers: int) -> None:
    """Raise `BadSource` for a list of numbers that may as well be ranks, or the winner of each pair."""
    if not verdicts or not all(str(value).isdecimal() for value in verdicts):
        return
    alike = _numbered_like_the_answers(fields)
    if answers == 2 < len(alike) and len(verdicts) == len(alike) * (len(alike) - 1) // 2:
        raise BadSource(
            f"'{column}' has a verdict for each pair of {', '.join(alike)}, and only two are read. Rename those "
            f"columns `response_1`, `response_2` and so on, and give `--column pair_winners={column}`."
        )
    if answers == 2 or "winner" in fields.settings.columns or column_key(column) == "votes":
        return
    numbers = set(map(int, verdicts))
    readings = {}
    if len(verdicts) == answers * (answers - 1) // 2 and numbers <= {0, 1, 2}:
        readings["pair_winners"] = "the winner of each pair (1-2, 1-3, 2-3 and so on), with 0 for a tie"
    if len(verdicts) == answers:
        readings["ranks"] = "each answer's rank"
    if readings and 0 not in numbers and (len(verdicts) == answers or max(numbers) > 2):
        readings["winner"] = "several people's votes"
    if readings:
        flags = [f"If it is {meaning}, give `--column {role}={column}`." for role, meaning in readings.items()]
        raise BadSource(f"'{column}' is {verdicts}. {' '.join(flags)} In a recipe, that is the source's `columns`.")


def _numbered_like_the_answers(fields: Fields) -> list[str]:
    """Return the columns whose names differ from the first answer's only in their last number or letter."""
    stem, _, _ = column_key(next(iter(fields.columns.series["answer"].values()))).rpartition("_")
    return [name for name in fields.row if re.fullmatch(rf"{re.escape(stem)}_(\d+|[a-i])", column_key(name))]


def _soft_vote(fields: Fields, column: str, verdict: Any, voter: str | None) -> Vote | None:
    """Return the vote of a number between those of two answers. As in AlpacaEval, 1.03 gives 0.97 to answer 1."""
    suffixes = fields.columns.suffixes
    text = str(verdict).strip().replace(",", ".")
    if suffixes != ["1", "2"] or fields.settings.winner_values or not re.fullmatch(r"1\.\d*[1-9]\d*", text):
        return None
    fields.note(
        f"'{column}' lies between 1 and 2. The nearer it is to an answer's number, the more of the vote that gets."
    )
    first_share = 2 - float(text)
    vote = fields.vote(ranks_by_score([first_share, 1 - first_share]), voter=voter, in_order=True)
    return replace(vote, confidence=max(first_share, 1 - first_share))


def _winner_votes(fields: Fields, winner_columns: list[str], models: list[Any]) -> Iterator[Vote]:
    """Yield the votes in the winner's columns. Where there are several, each is named after its annotator."""
    for column in winner_columns:
        verdicts = _verdicts_in(fields.take(column), column)
        _require_plain_votes(fields, column, verdicts, len(models))
        for verdict in verdicts:
            voter = column if len(winner_columns) > 1 else None
            if isinstance(verdict, dict):
                voter = parse_label(_first_value(verdict, ("annotator", "rater", "judge"), default=voter))
                verdict = _first_value(verdict, ("winner", "selected", "vote", "choice"), default=str(verdict))
            if is_blank(verdict) or str(verdict).strip().lower() in _NO_VOTE:
                continue
            soft_vote = _soft_vote(fields, column, verdict, voter)
            yield soft_vote or fields.vote(winner_ranks(fields, column, verdict, models), voter=voter, in_order=True)


def _verdicts_in(cell: Any, column: str) -> list[Any]:
    """Return the verdicts in one cell: a list of them, `a;b;a` in a column called `votes`, or just one."""
    value = decode_list(cell)
    if isinstance(value, str) and column_key(column) == "votes":
        return re.split(r"[,;|]", value)
    return value if isinstance(value, list) else [value]


def _first_value(values: dict[str, Any], keys: tuple[str, ...], default: Any) -> Any:
    return next((values[key] for key in keys if key in values), default)


def winner_ranks(fields: Fields, column: str, value: Any, models: list[Any]) -> Places:
    """Return the ranks that a winner's cell gives: 0 for the winner and 1 for the others, or all 0 for a tie."""
    text = _ZERO_DECIMALS.sub("", str(value).strip().lower())  # spreadsheets write 1 as 1.0
    meanings = {str(key).strip().lower(): meaning for key, meaning in fields.settings.winner_values.items()}
    if text in meanings:
        winner = _SIDE_INDEX.get(meanings[text])
    elif not _NUMBER.fullmatch(text):
        winner = _named_winner(fields, column, text, models)
    elif meanings:
        raise BadSource(f"'{column}' is {text}, which `--winner-values` does not explain. Add it.")
    else:
        winner = _numbered_winner(fields, column, text)
    if winner is None:
        return (0,) * len(models)
    if winner >= len(models):
        raise BadRow(f"'{column}' names an answer that is empty")
    return tuple(0 if index == winner else 1 for index in range(len(models)))


def _numbered_winner(fields: Fields, column: str, text: str) -> int:
    """Return the index of the answer whose column carries this number, as `output_2` does."""
    suffixes = fields.columns.suffixes
    # HelpSteer 3's columns are numbered too, but its `overall_preference` is a scale from -3 to 3.
    if text in suffixes and column_key(column) != "overall_preference":
        return suffixes.index(text)
    raise BadSource(
        f"'{column}' is {text}, and such values could mean either answer or a tie. Say what each means, as "
        f"`--winner-values {text}=MEANING,…` with `a`, `b` or `tie` (in a recipe, the source's `winner_values`)."
    )


def _named_winner(fields: Fields, column: str, text: str, models: list[Any]) -> int | None:
    """Return the index of the answer that `text` names by its column, suffix, model or side; None for a tie."""
    key = column_key(text)
    phrase = _SIDE_IN_PHRASE.fullmatch(key)
    side = phrase[1] if phrase else ""
    suffixes = fields.columns.suffixes
    column_keys = [column_key(name) for name in fields.columns.series["answer"].values()]
    model_names = [str(model).lower() for model in models if model]
    for wanted, names in ((key, column_keys), (side, suffixes), (text, model_names)):
        # If some answer has no such name, a position among the names would not be an answer's index.
        if wanted and names.count(wanted) == 1 and len(names) >= len(models):
            return names.index(wanted)
    if side in _SIDE_INDEX and len(suffixes) == 2:
        return _SIDE_INDEX[side]
    if _TIE.fullmatch(key):
        return None
    if side.isdecimal() and side != key and len(suffixes) == 2:
        return _counted_side(column, text, int(side), column_keys)
    verdict, *reasons = _END_OF_A_VERDICT.split(text, maxsplit=1)
    if reasons and not _NAMES_A_SIDE.search(reasons[0]) and not verdict.isdecimal():
        return _named_winner(fields, column, verdict, models)
    raise BadRow(f"'{column}' is {text!r:.40}, which names no answer and no tie (`--winner-values` can explain it)")


def _counted_side(column: str, text: str, number: int, column_keys: list[str]) -> int:
    """Return the index of the answer that a phrase such as "Text 2" names: by its column's number, or else from 1."""
    endings = [key.rpartition("_")[2] for key in column_keys]
    names = endings if all(map(str.isdecimal, endings)) else ["1", "2"]
    if str(number) not in names:
        raise BadSource(f"'{column}' is {text!r:.40}, which names neither answer. Explain it with `--winner-values`.")
    return names.index(str(number))


def _series_numbers(fields: Fields, kind: str, what: str) -> list[float | None]:
    """Return each answer's number in a series of columns, such as `score_a` and `score_b`."""
    columns = fields.columns.series[kind]
    return [parse_number(fields.take(columns[suffix]), what) for suffix in fields.columns.suffixes]


def _numeric_ranks(fields: Fields) -> Places:
    """Return the ranks from the `rank_…` columns or, if there are none, from the `score_…` columns."""
    if fields.columns.has_series("rank"):
        return ranks_by_place(_series_numbers(fields, "rank", "a rank"))
    return ranks_by_score(_series_numbers(fields, "score", "a score"))


def _one_hot_ranks(fields: Fields) -> Places:
    """Return the ranks from one-hot columns, such as `winner_model_a`, `winner_model_b` and `winner_tie`."""
    won = [bool(number) for number in _series_numbers(fields, "won", "a winner column")]
    tied = bool(parse_number(fields.get("tie"), "the tie column"))
    columns_set = sum(won) + tied
    if columns_set != 1:
        raise BadRow(f"{columns_set} of its winner and tie columns are set, and one should be")
    return tuple(0 if tied or has_won else 1 for has_won in won)

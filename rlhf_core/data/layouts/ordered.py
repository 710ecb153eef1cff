"""Layouts in which a row's answers come sorted or placed: chosen and rejected, and ranked lists."""

import re
from collections.abc import Sequence
from typing import Any

from rlhf_core.data.layouts.columns import mapping_hint
from rlhf_core.data.layouts.fields import Fields, decode_list, parse_number
from rlhf_core.data.records import Comparison, ranks_by_score
from rlhf_core.data.rows import BadRow, BadSource, column_key, take_column

Places = tuple[int | None, ...]
_MAY_BE_A_VERDICT = re.compile(
    r"(^|_)(best|top|chosen|choice|pick|select|prefer|win|favou?rite|rank|order|score|rating|reward|label|correct|vote"
    r"|like|upvote|grade|accepted)|._(index|idx)$"
)
_NAMES_A_LOSER = re.compile(r"(^|_)(wors[et]|reject|los[ei]|least|bad|dis|wrong|incorrect|neg|down)")
_IS_NO_VERDICT = re.compile(r"(^|_)(ids?|seed|tokens|length|time|timestamp|created|temperature|index)(_|$)")


def chosen_and_rejected(fields: Fields) -> Comparison:
    """Read a row with a `chosen` and a `rejected` answer or, as in RewardBench 2, a list of each."""
    chosen = fields.get("chosen")
    rejected = fields.get("rejected")
    answer_columns = list(fields.columns.series["answer"].values())
    if len(answer_columns) > 1 and "chosen" not in fields.settings.columns:
        column = fields.columns.roles["chosen"]
        raise BadSource(
            f"'{column}' may hold the better answer, or name the better of {' and '.join(answer_columns)}. "
            f"Does it name one? {mapping_hint('winner', column)} If not, its role is `chosen`."
        )
    # Only in RewardBench 2, known by this column, is a text that looks like a list taken for several answers.
    if any(column_key(name) == "num_correct" for name in fields.row):
        chosen = decode_list(chosen)
        rejected = decode_list(rejected)
    better = _as_answer_list(chosen)
    worse = _as_answer_list(rejected)
    answers = fields.answers(better + worse)
    rank_of_worse = 0 if _scores_are_equal(fields) else 1
    ranks = [0] * len(better) + [rank_of_worse] * len(worse)
    return fields.comparison(answers, fields.vote(ranks))


def _scores_are_equal(fields: Fields) -> bool:
    """Return whether the row gives both answers the same score, so that which is `chosen` was a toss of a coin."""
    try:
        chosen, rejected = (parse_number(fields.peek(role), "a score") for role in ("chosen_score", "rejected_score"))
    except BadRow:
        return False
    if chosen is None or chosen != rejected:
        return False
    fields.note("Where the chosen and the rejected answer have the same score, the row is a tie.")
    return True


def _as_answer_list(value: Any) -> list[Any]:
    """Return a list of texts as it is, and anything else, such as a conversation, as a list of one answer."""
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return value
    return [value]


def ranked_list(fields: Fields) -> Comparison:
    """Read a row with a list of answers, which is either best first or comes with ranks or scores."""
    roles = fields.columns.roles
    list_role = next(role for role in ("ranked", "responses", "response", "ranking") if role in roles)
    column = roles[list_role]
    items = decode_list(fields.get(list_role))
    if not isinstance(items, list):
        raise BadRow(
            f"'{column}' is not a list of answers, and no column has a score or a winner. If one says whether the "
            "answer is good, name it with `--column thumb=NAME`"
        )
    if list_role == "ranking" and fields.columns.suffixes:
        raise BadSource(f"'{column}' may list places or answers. Give each answer a column such as `rank_1`.")
    if items and all(isinstance(item, dict) and ("role" not in item or _is_placed(item)) for item in items):
        return _list_of_objects(fields, [dict(item) for item in items], list_role)
    answers = fields.answers(items)
    ranks = _ranks_from_other_column(fields, len(items), list_role)
    if ranks is None:
        return fields.comparison(answers, fields.vote(range(len(items))))
    return fields.comparison(answers, fields.vote(ranks, in_order=True))


def _is_placed(item: dict[str, Any]) -> bool:
    """Return whether an answer in the form of a message has a field for its rank or score."""
    return not {"rank", "score", "overall_score", "rating"}.isdisjoint(map(column_key, item))


def _list_of_objects(fields: Fields, items: list[dict[str, Any]], list_role: str) -> Comparison:
    """Read a list in which each answer is an object with its text and rank or score, as in UltraFeedback and Nectar."""
    texts = [take_column(item, "response", "answer", "text", "completion", "content", "output") for item in items]
    models = [take_column(item, "model") for item in items]
    answers = fields.answers(texts, models)
    if any(item.get("replies") for item in items):
        raise BadSource(
            "its answers have `replies` of their own, which `columns` would lose. Read it with no `--column`."
        )
    places = [parse_number(take_column(item, "rank"), "a rank") for item in items]
    scores = [parse_number(take_column(item, "score", "overall_score", "rating"), "a score") for item in items]
    ranks: Sequence[int | None]
    if any(place is not None for place in places):
        ranks = ranks_by_place(places)
    elif any(score is not None for score in scores):
        ranks = ranks_by_score(scores)
    else:
        _require_no_unread_verdict(fields, items, list_role)
        ranks = _ranks_from_other_column(fields, len(items), list_role) or range(len(items))
    vote = fields.vote(ranks)
    unused_fields = {fields.columns.roles[list_role]: items} if any(items) else {}
    return Comparison(answers.prompt, answers.responses, (vote,), fields.extra(unused_fields))


def _require_no_unread_verdict(fields: Fields, items: list[dict[str, Any]], list_role: str) -> None:
    """Raise `BadSource` if the answers have a field that may say which is better, so that their order may not."""
    unread = [name for name, value in items[0].items() if _may_be_a_verdict(name, [value])]
    if unread and list_role == "responses" and not {"ranks", "order", "scores", "index"} & fields.columns.roles.keys():
        raise BadSource(
            f"each answer has a field '{unread[0]}'. Rename it `score` if higher is better, or `rank` if lower is."
        )


def _may_be_a_verdict(name: str, value: Any) -> bool:
    """Whether a field may say which answer is better: by its name, or by holding a number for each."""
    are_numbers = isinstance(value, list) and bool(value) and all(isinstance(one, int | float) for one in value)
    key = column_key(name)
    is_named_so = _MAY_BE_A_VERDICT.search(key) or _NAMES_A_LOSER.search(key)
    return bool(is_named_so or (are_numbers and not _IS_NO_VERDICT.search(key)))


def ranks_by_place(places: list[float | None]) -> Places:
    """Return ranks from 0 for places on any scale on which lower is better."""
    return ranks_by_score([None if place is None else -place for place in places])


def _ranks_from_other_column(fields: Fields, count: int, list_role: str) -> Places | None:
    """Return the ranks that another column gives the `count` answers, or None if their list is itself best first."""
    roles = fields.columns.roles
    role = next((role for role in ("ranks", "order", "scores") if role in roles), None)
    has_a_winner = "winner" in fields.settings.columns or (list_role == "responses" and fields.columns.winners)
    if role is None and list_role != "ranked" and ("index" in roles or has_a_winner):
        return _ranks_from_index(fields, count)
    if role is None:
        _require_sorted(fields, list_role)
        return None
    column = roles[role]
    values = decode_list(fields.get(role))
    if not isinstance(values, list) or len(values) != count:
        raise BadRow(f"'{column}' is not a list with one value for each of the {count} answers")
    numbers = [parse_number(value, f"a value of '{column}'") for value in values]
    if role == "scores":
        return ranks_by_score(numbers)
    if role == "ranks":
        return ranks_by_place(numbers)
    # An order lists the answers' numbers from best to worst, counting from 0 or from 1.
    first = 0 if 0 in numbers else 1
    if set(numbers) != set(range(first, first + count)):
        raise BadRow(f"'{column}' does not name each answer once")
    return tuple(numbers.index(first + index) for index in range(count))


def _ranks_from_index(fields: Fields, count: int) -> Places:
    """Return the ranks from a column that gives the winner's index in the list of answers."""
    column = fields.columns.roles.get("index") or fields.columns.winners[0]
    index = parse_number(fields.take(column), f"'{column}'")
    if index is None:
        raise BadRow("it has no vote")
    if index not in range(count):
        raise BadSource(f"'{column}' is {index:g}, and the list's {count} answers are counted from 0. Renumber it.")
    fields.note(f"'{column}' is read as the winner's index in the list, counting from 0.")
    return tuple(0 if place == index else 1 for place in range(count))


def _require_sorted(fields: Fields, list_role: str) -> None:
    """Raise `BadSource` unless the name of the list of answers says that its best is first."""
    roles = fields.columns.roles
    if list_role != "ranking" and "ranking" in roles:
        raise BadSource(
            f"'{roles['ranking']}' may give each answer's place, or the answers' numbers from best to worst. "
            f"Are they places? {mapping_hint('ranks', roles['ranking'])} For numbers, the role is `order`."
        )
    column = roles[list_role]
    is_alpaca_output = column_key(column) == "output" and not fields.columns.winners
    if list_role not in ("ranked", "ranking") and not is_alpaca_output:
        raise BadSource(f"nothing says that '{column}' is sorted. {_likely_readings(fields, column)}")


def _likely_readings(fields: Fields, list_column: str) -> str:
    """Return the flags that may explain a list of answers. It is offered as sorted only if no column says otherwise."""
    for name, cell in fields.row.items():
        value = decode_list(cell)
        if name in fields.used_columns or not _may_be_a_verdict(name, value):
            continue
        if isinstance(value, list):
            return (
                f"Does '{name}' hold their scores? {mapping_hint('scores', name)} For their places, the role is "
                "`ranks`, and for their numbers from best to worst, `order`."
            )
        if _NAMES_A_LOSER.search(column_key(name)):
            return f"'{name}' may say which is worst, and no flag reads that. Add `scores`, with one for each answer."
        if str(value).isdecimal():
            return f"Is '{name}' the index of the best, from 0? {mapping_hint('winner', name)}"
        return f"'{name}' may say which is best. Replace it by that answer's index from 0, as `chosen_index`."
    return f"Is its best first? {mapping_hint('ranked', list_column)}"

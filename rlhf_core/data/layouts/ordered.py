"""Rows whose answers come sorted or placed: chosen and rejected, and ranked lists."""

from typing import Any

from rlhf_core.data.layouts.columns import mapping_hint
from rlhf_core.data.layouts.fields import Fields, decoded, parse_number
from rlhf_core.data.records import Comparison, ranks_by_score
from rlhf_core.data.rows import BadRow, Unclear, column_key, take_column


def chosen_and_rejected(fields: Fields) -> Comparison:
    chosen, rejected = fields.get("chosen"), fields.get("rejected")
    if len(sides := list(fields.columns.series["answer"].values())) > 1 and "chosen" not in fields.settings.columns:
        column = fields.columns.roles["chosen"]
        raise Unclear(
            f"'{column}' may hold the better answer, or name the better of {' and '.join(sides)}. If it names one: "
            f"{mapping_hint('winner', column)} If not, its role is `chosen`."
        )
    if any(column_key(name) == "num_correct" for name in fields.row):
        chosen, rejected = decoded(chosen), decoded(rejected)
    # RewardBench 2 has several of each.
    good, bad = (side if _is_texts(side) else [side] for side in (chosen, rejected))
    return fields.comparison(fields.answers(good + bad), fields.vote([0] * len(good) + [1] * len(bad)))


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)


def ranked_list(fields: Fields) -> Comparison:
    roles = fields.columns.roles
    role = next(role for role in ("ranked", "responses", "response", "ranking") if role in roles)
    items = decoded(fields.get(role))
    if not isinstance(items, list):
        raise BadRow(f"'{roles[role]}' is not a list of answers, and no column has a score or a winner")
    if role == "ranking" and fields.columns.suffixes:
        raise Unclear(f"'{roles[role]}' may list places or answers. Give each answer a column such as `rank_1`.")
    if items and all(isinstance(item, dict) and "role" not in item for item in items):
        return _described_items(fields, [dict(item) for item in items], role)
    answers = fields.answers(items)
    ranks = _ranks_beside(fields, len(items), role)
    return fields.comparison(answers, fields.vote(ranks or range(len(items)), in_order=bool(ranks)))


def _described_items(fields: Fields, items: list[dict[str, Any]], role: str) -> Comparison:
    """Each answer is an object, as in UltraFeedback and Nectar."""
    texts = [take_column(item, "response", "answer", "text", "completion", "content", "output") for item in items]
    answers = fields.answers(texts, [take_column(item, "model") for item in items])
    places = [parse_number(take_column(item, "rank"), "a rank") for item in items]
    scores = [parse_number(take_column(item, "score", "overall_score", "rating"), "a score") for item in items]
    ranks: Any = ranks_by_score(scores) if any(score is not None for score in scores) else None
    if any(place is not None for place in places):
        ranks = by_place(places)
    vote = fields.vote(ranks or _ranks_beside(fields, len(items), role) or range(len(items)))
    rest = {fields.columns.roles[role]: items} if any(items) else {}
    return Comparison(*answers, (vote,), fields.extra(rest))


def by_place(places: list[float | None]) -> tuple[int | None, ...]:
    return ranks_by_score([None if place is None else -place for place in places])


def _ranks_beside(fields: Fields, count: int, list_role: str) -> tuple[int | None, ...] | None:
    """The ranks that another column gives, or None for a list that is itself best first."""
    roles = fields.columns.roles
    role = next((role for role in ("ranks", "order", "scores") if role in roles), None)
    if role is None and list_role != "ranking" and "ranking" in roles:
        raise Unclear(
            f"'{roles['ranking']}' may give each answer's place, or the answers' numbers from best to worst. "
            f"For places: {mapping_hint('ranks', roles['ranking'])} For numbers, the role is `order`."
        )
    column = roles[list_role]
    says_sorted = list_role in ("ranked", "ranking") or (column_key(column) == "output" and not fields.columns.winners)
    if role is None and not says_sorted:
        raise Unclear(f"nothing says that '{column}' is sorted. If its best is first: {mapping_hint('ranked', column)}")
    if role is None:
        return None
    values = decoded(fields.get(role))
    if not isinstance(values, list) or len(values) != count:
        raise BadRow(f"'{roles[role]}' is not a list with one value for each of the {count} answers")
    numbers = [parse_number(value, f"a value of '{roles[role]}'") for value in values]
    if role != "order":
        return ranks_by_score(numbers) if role == "scores" else by_place(numbers)
    first = 0 if 0 in numbers else 1
    if set(numbers) != set(range(first, first + count)):
        raise BadRow(f"'{roles[role]}' does not name each answer once")
    return tuple(numbers.index(first + index) for index in range(count))

"""Label Studio's JSON export, with Pairwise, Choices or Ranker results."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rlhf_core.data.layouts.columns import mapping_hint
from rlhf_core.data.layouts.fields import Fields
from rlhf_core.data.layouts.side_by_side import read_sides, winner_ranks
from rlhf_core.data.records import Comparison, Row, Vote
from rlhf_core.data.rows import BadRow, Unclear


def is_task(row: Row) -> bool:
    return isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)


def flatten_task(row: Row) -> dict[str, Any]:
    return {"task_id": row.get("id"), **row["data"], "annotations": row["annotations"]}


def label_studio(fields: Fields) -> Comparison:
    try:
        results = list(_results(fields.get("annotations")))
        if not results:
            raise BadRow("it has no pairwise, choices or ranker annotation")
        if results[0][1]["type"] == "ranker":
            return _ranker(fields, results)
        if len(fields.columns.suffixes) != 2:
            raise Unclear(f"the task's left and right texts are not known. {mapping_hint('response_a')} Likewise b.")
        answers, models = read_sides(fields)
        votes = []
        for annotation, result in results:
            value = result["value"]
            choice = value["selected"] if result["type"] == "pairwise" else " and ".join(value["choices"])
            votes.append(_vote(fields, annotation, winner_ranks(fields, "annotations", choice, models)))
        return fields.comparison(answers, *votes)
    except (KeyError, TypeError, AttributeError) as error:
        raise BadRow(f"its annotations are not as Label Studio writes them ({error!r})") from None


def _results(annotations: list[Row]) -> Iterator[tuple[Row, Row]]:
    for annotation in annotations:
        results = [] if annotation.get("was_cancelled") else annotation["result"]
        verdicts = [result for result in results if result["type"] in ("pairwise", "ranker")]
        choices = [] if verdicts else [result for result in results if result["type"] == "choices"]
        if len(choices) > 1:
            raise Unclear("it answers several Choices questions. Remove all but the one that picks the better answer.")
        for result in verdicts or choices:
            yield {**annotation, "criterion": result.get("from_name") if len(verdicts) > 1 else None}, result


def _ranker(fields: Fields, results: list[tuple[Row, Row]]) -> Comparison:
    lists = [name for name, value in fields.row.items() if name != "annotations" and _has_ids(value)]
    if len(lists) != 1:
        raise BadRow("it needs exactly one list of items with ids")
    items = fields.take(lists[0])
    answers = fields.answers([item.get("body", item.get("html", item.get("title"))) for item in items])
    votes = []
    for annotation, result in results:
        order, *buckets = result["value"]["ranker"].values()
        if buckets:
            raise Unclear("its ranker sorts into buckets, and the export does not say which is best. Use one list.")
        places = {str(identifier): place for place, identifier in enumerate(order)}
        votes.append(_vote(fields, annotation, tuple(places.get(str(item["id"])) for item in items)))
    return fields.comparison(answers, *votes)


def _has_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "id" in item for item in value)


def _vote(fields: Fields, annotation: Row, ranks: tuple[int | None, ...]) -> Vote:
    by = annotation.get("completed_by")
    vote = fields.vote(
        ranks, voter=fields.label(by.get("email", by.get("id")) if isinstance(by, dict) else by), in_order=True
    )
    kind = "person" if vote.voter_kind == "unknown" else vote.voter_kind
    return replace(vote, voter_kind=kind, criterion=annotation["criterion"] or vote.criterion)

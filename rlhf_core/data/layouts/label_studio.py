"""The layout of Label Studio's JSON export, with Pairwise, Choices or Ranker results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from rlhf_core.data.layouts.columns import mapping_hint
from rlhf_core.data.layouts.fields import Fields, parse_label
from rlhf_core.data.layouts.ordered import Places
from rlhf_core.data.layouts.side_by_side import read_sides, winner_ranks
from rlhf_core.data.records import Comparison, Row, Vote
from rlhf_core.data.rows import BadRow, BadSource


@dataclass(frozen=True)
class _Verdict:
    """One annotator's answer to one question of a task."""

    result: Row  # an item of the annotation's `result` list
    completed_by: Any  # the annotator's id, or an object with their `email` or `id`
    criterion: str | None  # the question's name, if the annotation answers several


def is_task(row: Row) -> bool:
    """Return whether a row is a task that Label Studio exported."""
    return isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)


def flatten_task(row: Row) -> dict[str, Any]:
    """Return a task as a flat row: its id, the columns of its `data`, and its annotations."""
    return {"task_id": row.get("id"), **row["data"], "annotations": row["annotations"]}


def label_studio(fields: Fields) -> Comparison:
    """Read a flattened task, with a vote for each verdict in its annotations."""
    try:
        verdicts = list(_verdicts(fields.get("annotations")))
        if not verdicts:
            raise BadRow("it has no pairwise, choices or ranker annotation")
        if verdicts[0].result["type"] == "ranker":
            return _ranked_comparison(fields, verdicts)
        return _pairwise_comparison(fields, verdicts)
    except (KeyError, TypeError, AttributeError) as error:
        raise BadRow(f"its annotations are not as Label Studio writes them ({error!r})") from None


def _verdicts(annotations: list[Row]) -> Iterator[_Verdict]:
    """Yield each annotation's Pairwise and Ranker results or, if it has none, its one Choices result."""
    for annotation in annotations:
        if annotation.get("was_cancelled"):
            continue
        results = [result for result in annotation["result"] if result["type"] in ("pairwise", "ranker")]
        if not results:
            results = [result for result in annotation["result"] if result["type"] == "choices"]
            if len(results) > 1:
                raise BadSource(
                    "it answers several Choices questions. Remove all but the one that picks the better answer."
                )
        for result in results:
            criterion = result.get("from_name") if len(results) > 1 else None
            yield _Verdict(result, annotation.get("completed_by"), criterion)


def _pairwise_comparison(fields: Fields, verdicts: list[_Verdict]) -> Comparison:
    """Read a task in which annotators picked the better of two texts."""
    if len(fields.columns.suffixes) != 2:
        raise BadSource(f"the task's left and right texts are not known. {mapping_hint('response_a')} Likewise b.")
    sides = read_sides(fields)
    votes = []
    for verdict in verdicts:
        value = verdict.result["value"]
        choice = value["selected"] if verdict.result["type"] == "pairwise" else " and ".join(value["choices"])
        ranks = winner_ranks(fields, "annotations", choice, sides.models)
        votes.append(_vote(fields, verdict, ranks))
    return fields.comparison(sides.answers, *votes)


def _ranked_comparison(fields: Fields, verdicts: list[_Verdict]) -> Comparison:
    """Read a task in which annotators sorted a list of items, each with an id and a text."""
    item_columns = [name for name, value in fields.row.items() if name != "annotations" and _is_item_list(value)]
    if len(item_columns) != 1:
        raise BadRow("it needs exactly one list of items with ids")
    items = fields.take(item_columns[0])
    answers = fields.answers([item.get("body", item.get("html", item.get("title"))) for item in items])
    votes = []
    for verdict in verdicts:
        sorted_ids, *other_buckets = verdict.result["value"]["ranker"].values()
        if other_buckets:
            raise BadSource("its ranker sorts into buckets, and the export does not say which is best. Use one list.")
        place_by_id = {str(item_id): place for place, item_id in enumerate(sorted_ids)}
        ranks = tuple(place_by_id.get(str(item["id"])) for item in items)
        votes.append(_vote(fields, verdict, ranks))
    return fields.comparison(answers, *votes)


def _is_item_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and "id" in item for item in value)


def _vote(fields: Fields, verdict: _Verdict, ranks: Places) -> Vote:
    """Return a verdict's vote. It counts as a person's unless the row or the settings say otherwise."""
    annotator = verdict.completed_by
    if isinstance(annotator, dict):
        annotator = annotator.get("email", annotator.get("id"))
    vote = fields.vote(ranks, voter=parse_label(annotator), in_order=True)
    voter_kind = "person" if vote.voter_kind == "unknown" else vote.voter_kind
    return replace(vote, voter_kind=voter_kind, criterion=verdict.criterion or vote.criterion)

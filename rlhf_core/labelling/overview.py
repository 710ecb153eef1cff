"""What a lead sees of the labelling: each person's count, pace and agreement, and the items that people dispute."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, permutations
from statistics import median

from rlhf_core.data.records import Vote, name_key
from rlhf_core.labelling.queue import LEASE_SECONDS, Batch, BatchProgress, LabelQueue

MOST_DISPUTES = 50
_MARKS_OF_BATCH = """
SELECT marks.*, prompt, responses FROM marks JOIN items ON items.id = item JOIN batches ON batches.id = batch
WHERE (name, round, purpose) = (?, ?, ?) AND wanted AND NOT undone ORDER BY marks.id
"""


@dataclass(frozen=True)
class Person:
    name: str
    votes: int  # the items that they have voted on, however many answers each has
    skips: int
    seconds: float | None  # the median time from one of their marks to the next, without breaks
    agreement: float | None  # with the others, on pairs of answers for which both name a winner
    excluded: bool


@dataclass(frozen=True)
class Dispute:
    """An item on which two people name different winners for some pair of answers."""

    prompt: str | list[dict[str, str]]
    answers: list[str]
    ranks: dict[str, list[int]]  # by person, the place of each answer; 0 is best
    disagreement: float  # the share of such pairs


@dataclass(frozen=True)
class Overview:
    batch: Batch
    progress: BatchProgress
    people: list[Person]
    disputes: list[Dispute]  # the most disputed first


def overviews(queue: LabelQueue, name: str | None = None) -> list[Overview]:
    """An overview of each open batch of one recipe, or of all."""
    results = []
    for batch, progress in queue.waiting(name).items():
        with queue.transaction() as db:
            marks = db.execute(_MARKS_OF_BATCH, (batch.name, batch.round, batch.purpose)).fetchall()
            rows = db.execute("SELECT labeller FROM exclusions WHERE name = ?", (batch.name,))
            excluded = {name_key(row["labeller"]): row["labeller"] for row in rows}
        results.append(_overview(batch, progress, marks, excluded))
    return results


def _overview(
    batch: Batch, progress: BatchProgress, marks: Sequence[sqlite3.Row], excluded: dict[str, str]
) -> Overview:
    """`excluded` has the names of those people, by their `name_key`. Nobody's agreement is measured against them."""
    marks_by_person: defaultdict[str, list[sqlite3.Row]] = defaultdict(list, {key: [] for key in excluded})
    votes_by_item: defaultdict[int, list[sqlite3.Row]] = defaultdict(list)
    for mark in marks:
        marks_by_person[name_key(mark["labeller"])].append(mark)
        if mark["ranks"]:
            votes_by_item[mark["item"]].append(mark)

    agreed_by_person: defaultdict[str, list[bool]] = defaultdict(list)
    disputes = []
    for votes in votes_by_item.values():
        counted = [vote for vote in votes if name_key(vote["labeller"]) not in excluded]
        among_counted = []
        for one, other in permutations(votes, 2):
            if other in counted:
                agreed = _agreed_pairs(one, other)
                agreed_by_person[name_key(one["labeller"])] += agreed
                among_counted += agreed if one in counted else []
        if not all(among_counted):
            disputes.append(_dispute(counted, among_counted))

    people = []
    for key, own_marks in marks_by_person.items():
        name = own_marks[0]["labeller"] if own_marks else excluded[key]
        people.append(_person(name, own_marks, agreed_by_person[key], excluded=key in excluded))
    people.sort(key=lambda person: -person.votes)
    disputes.sort(key=lambda dispute: -dispute.disagreement)
    return Overview(batch, progress, people, disputes[:MOST_DISPUTES])


def _agreed_pairs(one: sqlite3.Row, other: sqlite3.Row) -> list[bool]:
    """For each pair of answers for which both votes name a winner, whether it is the same."""
    points, other_points = (Vote(tuple(json.loads(mark["ranks"]))).points() for mark in (one, other))
    both = [(point, other_point) for (_, _, point), (_, _, other_point) in zip(points, other_points, strict=True)]
    return [point == other_point for point, other_point in both if 0.5 not in (point, other_point)]


def _person(name: str, marks: Sequence[sqlite3.Row], agreed: Sequence[bool], *, excluded: bool) -> Person:
    votes = sum(mark["ranks"] is not None for mark in marks)
    gaps = [later["time"] - earlier["time"] for earlier, later in pairwise(marks)]
    at_work = [gap for gap in gaps if gap < LEASE_SECONDS]
    return Person(
        name=name,
        votes=votes,
        skips=len(marks) - votes,
        seconds=median(at_work) if at_work else None,
        agreement=sum(agreed) / len(agreed) if agreed else None,
        excluded=excluded,
    )


def _dispute(votes: Sequence[sqlite3.Row], agreed: Sequence[bool]) -> Dispute:
    return Dispute(
        prompt=json.loads(votes[0]["prompt"]),
        answers=json.loads(votes[0]["responses"]),
        ranks={vote["labeller"]: json.loads(vote["ranks"]) for vote in votes},
        disagreement=1 - sum(agreed) / len(agreed),
    )

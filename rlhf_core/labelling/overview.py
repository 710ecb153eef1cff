"""What a lead sees of a batch: who labels and how, the items that people dispute, and votes under other rubrics."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

from rlhf_core.data.records import Vote, name_key
from rlhf_core.data.transcripts import answers_from_json, shown
from rlhf_core.labelling.habits import Habits, habits_of
from rlhf_core.labelling.queue import LabelQueue, batch_of, progress_of
from rlhf_core.labelling.records import Batch, BatchProgress

MOST_DISPUTES = 50
ROUNDS_SHOWN = 3
_RECENT_BATCHES = """
SELECT batches.*, text AS rubric FROM batches JOIN rubrics ON rubrics.id = rubric_id
WHERE (?1 IS NULL OR name = ?1)
  AND (open OR round + ?2 > (SELECT max(round) FROM batches AS own WHERE own.name = batches.name))
ORDER BY open DESC, name, round DESC, purpose DESC
"""
_MARKS = """
SELECT marks.*, prompt, responses, wanted FROM standing_marks AS marks JOIN items ON items.id = item
WHERE batch = ? AND NOT superseded ORDER BY marks.id
"""
_ALL_VOTES = """
SELECT count(ranks) FROM marks JOIN items ON items.id = item WHERE batch = ? AND NOT (undone OR superseded)
"""
_OTHER_RUBRICS = """
SELECT rubrics.id, text, count(ranks) AS votes, (:name, rubrics.id, :rubric_id) IN rewordings AS kept
FROM marks JOIN items ON items.id = item JOIN rubrics ON rubrics.id = rubric_id
WHERE batch = :id AND rubric_id != :rubric_id AND NOT (undone OR superseded) GROUP BY rubrics.id HAVING votes
"""
Excluder = Literal["lead", "recipe"]


@dataclass(frozen=True)
class Person:
    name: str
    habits: Habits  # over all that the batch has ever asked
    current_votes: int  # on the items that it asks for now
    excluded_by: Excluder | None


@dataclass(frozen=True)
class Dispute:
    """An item on which two people name different winners for some pair of answers."""

    prompt: str | list[dict[str, str]]
    answers: list[str]
    ranks: dict[str, list[int]]  # by person, the place of each answer; 0 is best
    disagreement: float  # the share of such pairs


@dataclass(frozen=True)
class OtherRubric:
    """A rubric that the batch used to have."""

    id: int
    text: str
    votes: int  # that were given under it
    kept: bool  # whether a lead has let those stand


@dataclass(frozen=True)
class Overview:
    batch: Batch
    is_open: bool
    is_finished: bool  # whether its round is
    all_votes: int  # in every look of a test, by anyone, and under any rubric
    is_released: bool  # whether a lead has allowed this final test to be replaced
    rubric: str
    rubric_id: int
    other_rubrics: list[OtherRubric]
    progress: BatchProgress
    people: list[Person]
    disputes: list[Dispute]  # the most disputed first


def overviews(queue: LabelQueue, name: str | None = None) -> list[Overview]:
    """An overview of each batch of the last rounds of one recipe, or of all. Open batches come first."""
    with queue.transaction() as db:
        return [_overview(db, batch) for batch in db.execute(_RECENT_BATCHES, (name, ROUNDS_SHOWN)).fetchall()]


def _overview(db: sqlite3.Connection, batch: sqlite3.Row) -> Overview:
    marks = db.execute(_MARKS, (batch["id"],)).fetchall()
    # The recipe's exclusion comes last and prevails, since a lead cannot lift it.
    rows = db.execute("SELECT * FROM exclusions WHERE name = ? ORDER BY by_lead DESC", (batch["name"],))
    people, disputes = _people_and_disputes(marks, {name_key(row["labeller"]): row for row in rows})
    others = db.execute(_OTHER_RUBRICS, dict(batch))
    return Overview(
        batch=batch_of(batch),
        is_open=bool(batch["open"]),
        is_finished=bool(batch["finished"]),
        all_votes=db.execute(_ALL_VOTES, (batch["id"],)).fetchone()[0],
        is_released=bool(batch["released"]),
        rubric=batch["rubric"],
        rubric_id=batch["rubric_id"],
        other_rubrics=[OtherRubric(row["id"], row["text"], row["votes"], bool(row["kept"])) for row in others],
        progress=progress_of(db, batch["id"]),
        people=people,
        disputes=disputes[:MOST_DISPUTES],
    )


def _people_and_disputes(
    marks: Sequence[sqlite3.Row], excluded: Mapping[str, sqlite3.Row]
) -> tuple[list[Person], list[Dispute]]:
    """`excluded` has each exclusion by its person's `name_key`. Nobody's agreement is measured against those."""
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
        excluded_by: Excluder | None = None
        if key in excluded:
            excluded_by = "lead" if excluded[key]["by_lead"] else "recipe"
        name = (own_marks[0] if own_marks else excluded[key])["labeller"]
        current_votes = sum(bool(mark["ranks"] and mark["wanted"]) for mark in own_marks)
        people.append(Person(name, habits_of(own_marks, agreed_by_person[key]), current_votes, excluded_by))
    people.sort(key=lambda person: -person.habits.votes)
    disputes.sort(key=lambda dispute: -dispute.disagreement)
    return people, disputes


def _agreed_pairs(one: sqlite3.Row, other: sqlite3.Row) -> list[bool]:
    """For each pair of answers for which both votes name a winner, whether it is the same."""
    points, other_points = (Vote(tuple(json.loads(mark["ranks"]))).points() for mark in (one, other))
    both = [(point, other_point) for (_, _, point), (_, _, other_point) in zip(points, other_points, strict=True)]
    return [point == other_point for point, other_point in both if 0.5 not in (point, other_point)]


def _dispute(votes: Sequence[sqlite3.Row], agreed: Sequence[bool]) -> Dispute:
    return Dispute(
        prompt=json.loads(votes[0]["prompt"]),
        answers=list(map(shown, answers_from_json(json.loads(votes[0]["responses"])))),
        ranks={vote["labeller"]: json.loads(vote["ranks"]) for vote in votes},
        disagreement=1 - sum(agreed) / len(agreed),
    )

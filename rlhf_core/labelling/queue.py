"""The labelling queue: what people have been asked to label, and their votes, in one SQLite file.

A lease holds an item for one person while they look at it. No item or mark is ever deleted: an item stops being
`wanted`, a mark is `undone` or `set_aside`, and an excluded person's marks do not count.
"""

import json
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path

from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.records import Comparison, Vote, as_json, name_key
from rlhf_core.data.transcripts import answers_as_json, answers_from_json, as_response
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import ITEMS_PER_SECOND_OPINION, HumanJudge
from rlhf_core.labelling import final_test, rubrics, schema
from rlhf_core.labelling.records import (
    RUBRIC_COLUMN,
    AlreadyVoted,
    Batch,
    BatchProgress,
    Closed,
    Item,
    Mark,
)
from rlhf_core.runtime.database import Database
from rlhf_core.runtime.hashing import generator

LEASE_SECONDS = 600
# An item is offered until its votes, plus other people's current leases, reach the number of votes that it asks for.
# Some ask for a second opinion, which they are done without, so that one person alone can finish a batch.
_NEXT_ITEM = """
SELECT tallies.id, max(votes, 1 + second_opinion) AS asked FROM tallies JOIN batches ON batches.id = batch
WHERE open AND (:name IS NULL OR name = :name)
  AND :who NOT IN (SELECT labeller FROM exclusions WHERE exclusions.name = batches.name)
  AND NOT EXISTS (SELECT 1 FROM standing_marks WHERE item = tallies.id AND labeller = :who)
  AND voted + (SELECT count(*) FROM leases WHERE item = tallies.id AND labeller != :who AND until > :now) < asked
ORDER BY
  tallies.id IS (SELECT item FROM leases WHERE labeller = :who) DESC,  -- first, the item that this person already holds
  marked < asked DESC,  -- then those that lack marks, before those that only skips have completed
  round = 0,  -- then a round's, before a comparison's
  batch,  -- then the oldest batch
  marked DESC,  -- then the item that is nearest to done
  key
LIMIT 1
"""
_UPSERT_BATCH = """
INSERT INTO batches (name, round, purpose, rubric_id, votes, enough)
VALUES (:name, :round, :purpose, :rubric_id, :votes, :enough)
ON CONFLICT DO UPDATE SET rubric_id = :rubric_id, votes = :votes, enough = :enough, finished = 0 RETURNING id
"""
# The rounds have one open batch, and the comparisons, which are in round 0, have another.
_CLOSE_ITS_LIKE = "UPDATE batches SET open = 0 WHERE name = :name AND (round = 0) = (:round = 0)"
_UPSERT_ITEM = """
INSERT INTO items (batch, key, prompt, responses, extra, second_opinion, wanted) VALUES (?, ?, ?, ?, ?, ?, 1)
ON CONFLICT DO UPDATE SET wanted = 1, superseded = 0, second_opinion = excluded.second_opinion
"""
_INSERT_MARK = """
INSERT INTO marks (item, labeller, rubric_id, ranks, strength, reason, shown, time) VALUES (?, ?, ?, ?, ?, ?, ?, ?)
"""
_VOTES_OF_BATCH = """
SELECT key, prompt, responses, extra, labeller, ranks, strength, reason, shown, text AS rubric FROM {marks} AS marks
JOIN items ON items.id = item JOIN batches ON batches.id = batch JOIN rubrics ON rubrics.id = marks.rubric_id
WHERE (name, round, purpose) = (:name, :round, :purpose) AND ranks IS NOT NULL ORDER BY item, marks.id
"""
_OPEN_ITEM = """
SELECT items.*, name, round, purpose, rubric_id, text AS rubric
FROM items JOIN batches ON batches.id = batch JOIN rubrics ON rubrics.id = rubric_id WHERE items.id = ? AND open
"""


class LabelQueue(Database):
    """The queue that a round posts to and that the labelling page serves. `name` is always that of a recipe."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, schema.FIRST, schema.FORMAT, schema.UPGRADES)

    def post(
        self, batch: Batch, settings: HumanJudge, requests: Mapping[str, Request], excluded: Sequence[str] = ()
    ) -> BatchProgress:
        """Make these requests, by their item keys, the batch's items, and close the recipe's others of its kind.

        If the batch has enough votes already, it closes in the same transaction, so that no vote is accepted after the
        round has read its results. `excluded` are the people whom the recipe now excludes. Raises `InputError`, and
        changes nothing, if a test's prompts that have votes would get other answers.
        """
        with self.transaction() as db:
            rules = {"rubric_id": rubrics.rubric_id(db, settings.rubric), **settings.model_dump()}
            (batch_id,) = db.execute(_UPSERT_BATCH, asdict(batch) | rules).fetchone()
            rubrics.reconsider_batch(db, batch_id)
            db.execute("DELETE FROM exclusions WHERE name = ? AND NOT by_lead", (batch.name,))
            for labeller in excluded:
                exclude(db, batch.name, labeller, by_lead=False)
            known = {row["key"] for row in db.execute("SELECT key FROM items WHERE batch = ?", (batch_id,))}
            _replace_items(db, batch_id, requests)
            if batch.purpose == "gold":
                final_test.supersede(db, batch, batch_id, settings.rubric, has_new_items=not known.issuperset(requests))
            progress = progress_of(db, batch_id)
            db.execute(_CLOSE_ITS_LIKE, asdict(batch))
            db.execute("UPDATE batches SET open = ? WHERE id = ?", (not progress.ready, batch_id))
        return progress

    def labelled(self, batch: Batch, *, with_excluded: bool = False) -> dict[str, Comparison]:
        """Every item of the batch that has a vote under its rubric, by its key, whether or not it is still wanted."""
        query = _VOTES_OF_BATCH.format(marks="standing_marks" if with_excluded else "counted_marks")
        with self.transaction() as db:
            rows = db.execute(query, asdict(batch)).fetchall()
        comparisons: dict[str, Comparison] = {}
        for row in rows:
            key = row["key"]
            vote = _vote_of(row)
            if key in comparisons:
                comparisons[key] = replace(comparisons[key], votes=(*comparisons[key].votes, vote))
            else:
                comparisons[key] = _comparison_of(row, vote)
        return comparisons

    def tests(self, name: str) -> list[Batch]:
        """The recipe's batches whose votes train nothing: its final tests, and its comparisons."""
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM batches WHERE name = ? AND purpose != 'collect' ORDER BY id", (name,))
            return [batch_of(row) for row in rows]

    def waiting(self, name: str | None = None) -> dict[Batch, BatchProgress]:
        """The open batches of one recipe, or of all, with how far each has come."""
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM batches WHERE open AND (?1 IS NULL OR name = ?1)", (name,)).fetchall()
            return {batch_of(row): progress_of(db, row["id"]) for row in rows}

    def votes_on_test(self, name: str, round_number: int) -> int:
        """How many votes on a round's final test another candidate would waste. 0 once a lead has allowed that."""
        with self.transaction() as db:
            return final_test.all_votes(db, name, round_number)

    def votes_on_test_under(self, name: str, round_number: int, rubric: str | None) -> int:
        """The same, of the votes that stand under this rubric."""
        with self.transaction() as db:
            return final_test.votes_under(db, name, round_number, rubric)

    def settle(self, batch: Batch, rubric: str | None) -> None:
        """Close a batch under the rubric of the votes that its round has stored, whatever was asked for since."""
        with self.transaction() as db:
            query = "UPDATE batches SET open = 0, rubric_id = ? WHERE (name, round, purpose) = (?, ?, ?) RETURNING id"
            for row in db.execute(query, (rubrics.rubric_id(db, rubric), *astuple(batch))).fetchall():
                rubrics.reconsider_batch(db, row["id"])

    def is_rewording(self, name: str, old: str | None, new: str | None) -> bool:
        """Whether votes that were given under the rubric `old` stand under `new`."""
        with self.transaction() as db:
            return rubrics.rubric_id(db, old) in rubrics.rubrics_that_fit(db, name, new)

    def close(self, name: str) -> None:
        """Stop offering the items of a recipe, whose round has finished."""
        with self.transaction() as db:
            db.execute("UPDATE batches SET open = 0, finished = 1 WHERE name = ? AND round", (name,))

    def known_name(self, typed: str) -> str:
        """The spelling under which this person is already known, whatever the case and the form of what they typed."""
        with self.transaction() as db:
            return next(iter(spellings(db, typed)), typed)

    def excluded_by_a_lead(self, name: str) -> list[str]:
        with self.transaction() as db:
            rows = db.execute("SELECT labeller FROM exclusions WHERE name = ? AND by_lead ORDER BY labeller", (name,))
            return [row["labeller"] for row in rows]

    def is_excluded(self, labeller: str, name: str | None = None) -> bool:
        """Whether this person is excluded from that recipe or, with no name, from any."""
        with self.transaction() as db:
            query = "SELECT 1 FROM exclusions WHERE labeller = ?1 AND (?2 IS NULL OR name = ?2)"
            return db.execute(query, (labeller, name)).fetchone() is not None

    def next(self, labeller: str, name: str | None = None) -> Item | None:
        """Lease to this person the next item that they should label. None if nothing is left for them."""
        with self.transaction() as db:
            row = db.execute(_NEXT_ITEM, {"who": labeller, "name": name, "now": time.time()}).fetchone()
            return _lease(db, row["id"], labeller) if row else None

    def mark(
        self,
        item: int,
        labeller: str,
        ranks: Sequence[int] | None,
        strength: float | None = None,
        reason: str = "",
        *,
        rubric_id: int | None = None,
        replaces: int | None = None,
    ) -> None:
        """Record a vote, or a skip if `ranks` is None.

        `ranks[i]` is the place of the i-th answer shown, where lower is better. `strength` is how much better.
        `rubric_id` is that of the rubric that the person saw, by default the batch's. `replaces` is the id of their
        earlier mark, if they saw it. A vote that they did not see is not replaced: that raises `AlreadyVoted`.
        """
        with self.transaction() as db:
            row = _open_item(db, item)
            rubric_id = rubric_id or row["rubric_id"]
            if not db.execute("SELECT 1 FROM rubrics WHERE id = ?", (rubric_id,)).fetchone():
                raise InputError("That rubric is not known here. Reload the page.")
            shown = _shown_order(row, labeller)
            given = (None if ranks is None else json.dumps(_unshuffled(ranks, shown)), strength, reason.strip() or None)
            own = "item = ? AND labeller = ? AND NOT undone AND (rubric_id = ? OR NOT set_aside)"
            for earlier in db.execute(f"SELECT * FROM marks WHERE {own}", (item, labeller, rubric_id)).fetchall():
                is_sent_again = (earlier["ranks"], earlier["strength"], earlier["reason"]) == given
                if earlier["ranks"] and earlier["id"] != replaces and not (is_sent_again or earlier["set_aside"]):
                    raise AlreadyVoted("You have voted on this item already, perhaps in another tab. That vote stands.")
                if earlier["ranks"] and earlier["id"] == replaces and ranks is None:  # no older vote takes its place
                    db.execute("UPDATE marks SET undone = 1 WHERE item = ? AND labeller = ?", (item, labeller))
                elif rubric_id in (earlier["rubric_id"], row["rubric_id"]):
                    db.execute("UPDATE marks SET undone = 1 WHERE id = ?", (earlier["id"],))
            db.execute(_INSERT_MARK, (item, labeller, rubric_id, *given, json.dumps(shown), time.time()))
            rubrics.reconsider_item(db, item)
            db.execute("DELETE FROM leases WHERE labeller = ? AND item = ?", (labeller, item))

    def revisit(self, item: int, labeller: str) -> Item:
        """An item with this person's mark on it, which stands until they replace it."""
        with self.transaction() as db:
            return _as_seen(db, item, labeller)

    def history(self, labeller: str, name: str | None = None) -> list[int]:
        """The items that this person has marked and could still change, in the order in which they first did so."""
        with self.transaction() as db:
            rows = db.execute(
                "SELECT item FROM standing_marks AS mark JOIN items ON items.id = item JOIN batches ON batches.id = "
                "batch WHERE open AND wanted AND labeller = ?1 AND (?2 IS NULL OR name = ?2) ORDER BY (SELECT min(id) "
                "FROM marks WHERE (labeller, item, rubric_id) = (?1, mark.item, mark.rubric_id))",
                (labeller, name),
            )
            return [row["item"] for row in rows]


def _replace_items(db: sqlite3.Connection, batch_id: int, requests: Mapping[str, Request]) -> None:
    db.execute("UPDATE items SET wanted = 0 WHERE batch = ?", (batch_id,))
    # People get items in the order of their keys, so second opinions are spread evenly over their work.
    second_opinions = set(sorted(requests)[ITEMS_PER_SECOND_OPINION // 2 :: ITEMS_PER_SECOND_OPINION])
    for key, request in requests.items():
        texts = map(json.dumps, (as_json(request.prompt), answers_as_json(request.answers), request.row))
        db.execute(_UPSERT_ITEM, (batch_id, key, *texts, key in second_opinions))


def spellings(db: sqlite3.Connection, labeller: str) -> list[str]:
    """The ways in which this name has been written, those on marks first."""
    found = []
    for table in ("marks", "leases", "exclusions"):
        names = [row["labeller"] for row in db.execute(f"SELECT DISTINCT labeller FROM {table} ORDER BY labeller")]
        found += [known for known in names if name_key(known) == name_key(labeller)]
    return list(dict.fromkeys(found))


def exclude(db: sqlite3.Connection, name: str, labeller: str, *, by_lead: bool) -> None:
    for spelling in spellings(db, labeller) or [labeller]:
        db.execute("INSERT OR IGNORE INTO exclusions VALUES (?, ?, ?)", (name, spelling, by_lead))


def batch_of(row: sqlite3.Row) -> Batch:
    return Batch(row["name"], row["round"], row["purpose"])


def _vote_of(row: sqlite3.Row) -> Vote:
    ranks = tuple(json.loads(row["ranks"]))
    shown = tuple(json.loads(row["shown"]))
    extra = {RUBRIC_COLUMN: row["rubric"]} if row["rubric"] else None
    return Vote(ranks, "person", row["labeller"], row["strength"], reason=row["reason"], shown=shown, extra=extra)


def _comparison_of(row: sqlite3.Row, first_vote: Vote) -> Comparison:
    prompt = json.loads(row["prompt"])
    if not isinstance(prompt, str):
        prompt = parse_messages(prompt)
    responses = tuple(map(as_response, answers_from_json(json.loads(row["responses"]))))
    return Comparison(prompt, responses, (first_vote,), json.loads(row["extra"]))


def progress_of(db: sqlite3.Connection, batch_id: int) -> BatchProgress:
    share_needed, items, done, votes_received = db.execute(
        "SELECT enough, count(tallies.id), total(marked >= batches.votes), total(voted) "
        "FROM batches LEFT JOIN tallies ON batch = batches.id WHERE batches.id = ?",
        (batch_id,),
    ).fetchone()
    needed = math.ceil(round(share_needed * items, 6))  # rounded first, or 0.07 of 100 would need 8
    return BatchProgress(items, int(done), needed, int(votes_received))


def _open_item(db: sqlite3.Connection, item: int) -> sqlite3.Row:
    """The item's row, with its batch and its rubric. Raises `Closed` unless the batch is open."""
    row = db.execute(_OPEN_ITEM, (item,)).fetchone()
    if row is None:
        raise Closed("This item is no longer open: its round has gone on.")
    return row


def _shown_order(item: sqlite3.Row, labeller: str) -> list[int]:
    """The indices of the item's answers in the order in which this person sees them: random, and the same each time."""
    answers = len(json.loads(item["responses"]))
    return generator(item["key"], labeller).permutation(answers).tolist()


def _unshuffled(ranks: Sequence[int], shown: list[int]) -> list[int]:
    """Ranks that were given in the order shown, put in the order in which the answers are stored."""
    if len(ranks) != len(shown):
        raise InputError(f"This item has {len(shown)} answers, and the vote ranks {len(ranks)}.")
    return [ranks[shown.index(index)] for index in range(len(shown))]


def _lease(db: sqlite3.Connection, item: int, labeller: str) -> Item:
    """Hold the item for this person, in place of any other that they held, and return it as they should see it."""
    until = time.time() + LEASE_SECONDS
    db.execute("INSERT OR REPLACE INTO leases (labeller, item, until) VALUES (?, ?, ?)", (labeller, item, until))
    return _as_seen(db, item, labeller)


def _as_seen(db: sqlite3.Connection, item: int, labeller: str) -> Item:
    row = _open_item(db, item)
    shown = _shown_order(row, labeller)
    texts = answers_from_json(json.loads(row["responses"]))
    mark = None
    if own := db.execute("SELECT * FROM standing_marks WHERE item = ? AND labeller = ?", (item, labeller)).fetchone():
        ranks = [json.loads(own["ranks"])[index] for index in shown] if own["ranks"] else None
        mark = Mark(own["id"], ranks, own["strength"], own["reason"] or "")
    answers = [texts[index] for index in shown]
    return Item(item, batch_of(row), row["rubric"] or None, row["rubric_id"], json.loads(row["prompt"]), answers, mark)

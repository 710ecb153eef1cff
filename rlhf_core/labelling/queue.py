"""The labelling queue: what people have been asked to label, and their votes, in one SQLite file.

A batch is what one round asks for one purpose. An item is one prompt with its answers. A mark is one person's vote on
an item, or their skip. A lease holds an item for one person while they look at it. No item or mark is ever deleted: an
item stops being `wanted`, a mark is `undone`, and an excluded person's marks do not count.
"""

import json
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.records import Comparison, Response, Vote, as_json, name_key
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.runtime.database import Database
from rlhf_core.runtime.hashing import digest, generator

FORMAT = 2
LEASE_SECONDS = 600
# Column names are part of the stored format. In `batches`, `name` is the recipe's, `votes` is how many votes each item
# requires, and `enough` is the share of items that must be done. The view `tallies` has a row for each wanted item:
# `voted` counts its votes, and `marked` its votes and skips.
_SCHEMA = """
CREATE TABLE batches (id INTEGER PRIMARY KEY, name TEXT, round INTEGER, purpose TEXT, rubric TEXT, votes INTEGER,
    enough REAL, open INTEGER, UNIQUE (name, round, purpose));
CREATE TABLE items (id INTEGER PRIMARY KEY, batch INTEGER, key TEXT, prompt TEXT, responses TEXT, extra TEXT,
    wanted INTEGER, UNIQUE (batch, key));
CREATE TABLE marks (id INTEGER PRIMARY KEY, item INTEGER, labeller TEXT, ranks TEXT, strength REAL, reason TEXT,
    shown TEXT, time REAL, undone INTEGER DEFAULT 0);
CREATE UNIQUE INDEX one_each ON marks (item, labeller) WHERE NOT undone;
CREATE TABLE leases (labeller TEXT PRIMARY KEY, item INTEGER, until REAL);
CREATE INDEX leased ON leases (item);
CREATE VIEW tallies AS SELECT items.*,
    (SELECT count(ranks) FROM marks WHERE item = items.id AND NOT undone) AS voted,
    (SELECT count(*) FROM marks WHERE item = items.id AND NOT undone) AS marked
    FROM items WHERE wanted
"""
# An exclusion is the recipe's or a lead's. It has a row for each spelling of the name that some mark may have.
_EXCLUSIONS = """
CREATE TABLE exclusions (name TEXT, labeller TEXT, by_lead INTEGER, UNIQUE (name, labeller, by_lead));
CREATE VIEW counted_marks AS SELECT marks.* FROM marks
    WHERE NOT undone AND labeller NOT IN (
        SELECT exclusions.labeller FROM exclusions JOIN batches USING (name) JOIN items ON batch = batches.id
        WHERE items.id = marks.item);
DROP VIEW tallies;
CREATE VIEW tallies AS SELECT items.*,
    (SELECT count(ranks) FROM counted_marks WHERE item = items.id) AS voted,
    (SELECT count(*) FROM counted_marks WHERE item = items.id) AS marked
    FROM items WHERE wanted;
CREATE INDEX by_labeller ON marks (labeller)
"""
# An item is offered until its votes, plus other people's current leases, reach the number of votes that it requires.
_NEXT_ITEM = """
SELECT tallies.id FROM tallies JOIN batches ON batches.id = batch
WHERE open AND (:name IS NULL OR name = :name)
  AND :who NOT IN (SELECT labeller FROM exclusions WHERE exclusions.name = batches.name)
  AND NOT EXISTS (SELECT 1 FROM marks WHERE item = tallies.id AND labeller = :who AND NOT undone)
  AND voted + (SELECT count(*) FROM leases WHERE item = tallies.id AND labeller != :who AND until > :now) < votes
ORDER BY
  tallies.id IS (SELECT item FROM leases WHERE labeller = :who) DESC,  -- first, the item that this person already holds
  marked < votes DESC,  -- then those that are not done, before those that only skips have completed
  batch,  -- then the oldest batch
  marked DESC,  -- then the item that is nearest to done
  key
LIMIT 1
"""
_UPSERT_BATCH = """
INSERT INTO batches (name, round, purpose, rubric, votes, enough)
VALUES (:name, :round, :purpose, :rubric, :votes, :enough)
ON CONFLICT DO UPDATE SET rubric = :rubric, votes = :votes, enough = :enough RETURNING id
"""
_UPSERT_ITEM = """
INSERT INTO items (batch, key, prompt, responses, extra, wanted) VALUES (?, ?, ?, ?, ?, 1)
ON CONFLICT DO UPDATE SET wanted = 1
"""
_INSERT_MARK = "INSERT INTO marks (item, labeller, ranks, strength, reason, shown, time) VALUES (?, ?, ?, ?, ?, ?, ?)"
_VOTES_OF_BATCH = """
SELECT key, prompt, responses, extra, labeller, ranks, strength, reason, shown FROM counted_marks AS marks
JOIN items ON items.id = item JOIN batches ON batches.id = batch
WHERE (name, round, purpose) = (:name, :round, :purpose) AND ranks IS NOT NULL ORDER BY item, marks.id
"""
_UNDO_MARK = "UPDATE marks SET undone = 1 WHERE item = ? AND labeller = ? AND NOT undone"


class Closed(InputError):
    """The item can no longer be labelled: its round has gone on without it."""


@dataclass(frozen=True)
class Batch:
    """All that one round of a recipe asks people for one purpose."""

    name: str  # of the recipe
    round: int
    purpose: str  # "collect" or "gold"


@dataclass(frozen=True)
class BatchProgress:
    """How far the labelling of a batch has come."""

    items: int
    done: int  # items with all their votes, a skip counting as one
    needed: int  # items that must be done
    votes: int  # received so far on all the items, without skips

    @property
    def ready(self) -> bool:
        """Whether the round can go on: enough items are done, and not all by skipping."""
        return self.done >= self.needed and (self.votes > 0 or not self.items)


@dataclass(frozen=True)
class Item:
    """A prompt and its answers as one labeller sees them: shuffled, and with no model's name."""

    id: int
    batch: Batch
    rubric: str | None
    prompt: str | list[dict[str, str]]
    answers: list[str]


def item_key(request: Request) -> str:
    """A hash of a prompt and its answers, by which a rerun finds the votes that they already have."""
    return digest(as_json(request.prompt), request.responses)


class LabelQueue(Database):
    """The queue that a round posts to and that the labelling page serves. `name` is always that of a recipe."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _SCHEMA, FORMAT, upgrades=[_EXCLUSIONS])

    def post(
        self, batch: Batch, settings: HumanJudge, requests: Mapping[str, Request], excluded: Sequence[str] = ()
    ) -> BatchProgress:
        """Make these requests, by their item keys, the batch's items, and close the recipe's other batches.

        If the batch has enough votes already, it closes in the same transaction, so that no vote is accepted after the
        round has read its results. `excluded` are the people whom the recipe now excludes.
        """
        rules = {"rubric": settings.rubric, "votes": settings.votes, "enough": settings.enough}
        with self.transaction() as db:
            (batch_id,) = db.execute(_UPSERT_BATCH, asdict(batch) | rules).fetchone()
            db.execute("DELETE FROM exclusions WHERE name = ? AND NOT by_lead", (batch.name,))
            for labeller in excluded:
                _exclude(db, batch.name, labeller, by_lead=False)
            db.execute("UPDATE items SET wanted = 0 WHERE batch = ?", (batch_id,))
            for key, request in requests.items():
                prompt = json.dumps(as_json(request.prompt))
                responses = json.dumps(request.responses)
                db.execute(_UPSERT_ITEM, (batch_id, key, prompt, responses, json.dumps(request.row)))
            progress = _progress(db, batch_id)
            db.execute("UPDATE batches SET open = 0 WHERE name = ?", (batch.name,))
            db.execute("UPDATE batches SET open = ? WHERE id = ?", (not progress.ready, batch_id))
        return progress

    def labelled(self, batch: Batch) -> dict[str, Comparison]:
        """Every item of the batch that has a vote, by its key, whether or not it is still wanted."""
        with self.transaction() as db:
            rows = db.execute(_VOTES_OF_BATCH, asdict(batch)).fetchall()
        comparisons: dict[str, Comparison] = {}
        for row in rows:
            key = row["key"]
            vote = _vote_of(row)
            if key in comparisons:
                comparisons[key] = replace(comparisons[key], votes=(*comparisons[key].votes, vote))
            else:
                comparisons[key] = _comparison_of(row, vote)
        return comparisons

    def waiting(self, name: str | None = None) -> dict[Batch, BatchProgress]:
        """The open batches of one recipe, or of all, with how far each has come."""
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM batches WHERE open AND (?1 IS NULL OR name = ?1)", (name,)).fetchall()
            return {_batch_of(row): _progress(db, row["id"]) for row in rows}

    def close(self, name: str) -> None:
        """Stop offering the items of a recipe."""
        with self.transaction() as db:
            db.execute("UPDATE batches SET open = 0 WHERE name = ?", (name,))

    def known_name(self, typed: str) -> str:
        """The spelling under which this person is already known, whatever the case and the form of what they typed."""
        with self.transaction() as db:
            return next(iter(_spellings(db, typed)), typed)

    def set_excluded(self, name: str, labeller: str, *, excluded: bool) -> None:
        """As a lead, stop counting this person's marks on a recipe's items, or count them again."""
        with self.transaction() as db:
            if excluded:
                _exclude(db, name, labeller, by_lead=True)
                db.execute("DELETE FROM leases WHERE labeller = ?", (labeller,))
                return
            for spelling in _spellings(db, labeller):
                db.execute("DELETE FROM exclusions WHERE name = ? AND labeller = ? AND by_lead", (name, spelling))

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
        self, item: int, labeller: str, ranks: Sequence[int] | None, strength: float | None = None, reason: str = ""
    ) -> None:
        """Record a vote, or a skip if `ranks` is None. It replaces this person's earlier mark on the item.

        `ranks[i]` is the place of the i-th answer shown, where lower is better. `strength` is how much better.
        """
        with self.transaction() as db:
            shown = _shown_order(_open_item(db, item), labeller)
            stored_ranks = None if ranks is None else json.dumps(_unshuffled(ranks, shown))
            db.execute(_UNDO_MARK, (item, labeller))
            values = (item, labeller, stored_ranks, strength, reason.strip() or None, json.dumps(shown), time.time())
            db.execute(_INSERT_MARK, values)
            db.execute("DELETE FROM leases WHERE labeller = ? AND item = ?", (labeller, item))

    def undo(self, item: int, labeller: str) -> Item:
        """Withdraw this person's vote or skip, and lease the item to them again."""
        with self.transaction() as db:
            db.execute(_UNDO_MARK, (item, labeller))
            return _lease(db, item, labeller)

    def history(self, labeller: str, name: str | None = None) -> list[int]:
        """The items that this person has marked and could still undo, oldest first."""
        with self.transaction() as db:
            rows = db.execute(
                "SELECT item FROM marks JOIN items ON items.id = item JOIN batches ON batches.id = batch WHERE open "
                "AND wanted AND labeller = ?1 AND NOT undone AND (?2 IS NULL OR name = ?2) ORDER BY marks.id",
                (labeller, name),
            )
            return [row["item"] for row in rows]


def _spellings(db: sqlite3.Connection, labeller: str) -> list[str]:
    """The ways in which this name has been written, those on marks first. Earlier releases told them apart."""
    spellings = []
    for table in ("marks", "leases", "exclusions"):
        names = [row["labeller"] for row in db.execute(f"SELECT DISTINCT labeller FROM {table} ORDER BY labeller")]
        spellings += [known for known in names if name_key(known) == name_key(labeller)]
    return list(dict.fromkeys(spellings))


def _exclude(db: sqlite3.Connection, name: str, labeller: str, *, by_lead: bool) -> None:
    for spelling in _spellings(db, labeller) or [labeller]:
        db.execute("INSERT OR IGNORE INTO exclusions VALUES (?, ?, ?)", (name, spelling, by_lead))


def _batch_of(row: sqlite3.Row) -> Batch:
    return Batch(row["name"], row["round"], row["purpose"])


def _vote_of(row: sqlite3.Row) -> Vote:
    ranks = tuple(json.loads(row["ranks"]))
    shown = tuple(json.loads(row["shown"]))
    return Vote(ranks, "person", row["labeller"], strength=row["strength"], reason=row["reason"], shown=shown)


def _comparison_of(row: sqlite3.Row, first_vote: Vote) -> Comparison:
    prompt = json.loads(row["prompt"])
    if not isinstance(prompt, str):
        prompt = parse_messages(prompt)
    responses = tuple(Response(text) for text in json.loads(row["responses"]))
    return Comparison(prompt, responses, (first_vote,), json.loads(row["extra"]))


def _progress(db: sqlite3.Connection, batch_id: int) -> BatchProgress:
    share_needed, items, done, votes_received = db.execute(
        "SELECT enough, count(tallies.id), total(marked >= batches.votes), total(voted) "
        "FROM batches LEFT JOIN tallies ON batch = batches.id WHERE batches.id = ?",
        (batch_id,),
    ).fetchone()
    needed = math.ceil(round(share_needed * items, 6))  # rounded first, or 0.07 of 100 would need 8
    return BatchProgress(items, int(done), needed, int(votes_received))


def _open_item(db: sqlite3.Connection, item: int) -> sqlite3.Row:
    """The item's row, joined with its batch's. Raises `Closed` unless the batch is open."""
    row = db.execute("SELECT * FROM items JOIN batches ON batches.id = batch WHERE items.id = ?", (item,)).fetchone()
    if row is None or not row["open"]:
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
    row = _open_item(db, item)
    until = time.time() + LEASE_SECONDS
    db.execute("INSERT OR REPLACE INTO leases (labeller, item, until) VALUES (?, ?, ?)", (labeller, item, until))
    texts = json.loads(row["responses"])
    answers = [texts[index] for index in _shown_order(row, labeller)]
    return Item(item, _batch_of(row), row["rubric"], json.loads(row["prompt"]), answers)

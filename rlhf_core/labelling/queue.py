"""What people have been asked to label, and their votes. Nothing here is ever deleted."""

import json
import math
import sqlite3
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.conversations import parse_messages
from rlhf_core.data.records import Comparison, Response, Vote, as_json
from rlhf_core.database import Database
from rlhf_core.errors import InputError
from rlhf_core.hashing import digest, generator
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge

FORMAT = 1
LEASE_SECONDS = 600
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
# An item is offered until votes and other people's leases fill it. A labeller's own lease comes first, then
# items that nobody has skipped, and among those the nearest to full.
_NEXT = """
SELECT tallies.id FROM tallies JOIN batches ON batches.id = batch
WHERE open AND (:name IS NULL OR name = :name)
  AND NOT EXISTS (SELECT 1 FROM marks WHERE item = tallies.id AND labeller = :who AND NOT undone)
  AND voted + (SELECT count(*) FROM leases WHERE item = tallies.id AND labeller != :who AND until > :now) < votes
ORDER BY tallies.id IS NOT (SELECT item FROM leases WHERE labeller = :who), marked >= votes, batch, -marked, key LIMIT 1
"""


class Closed(InputError):
    """The round has gone on without this item."""


@dataclass(frozen=True)
class Batch:
    name: str
    round: int
    purpose: str


@dataclass(frozen=True)
class Tally:
    items: int
    done: int  # with all their votes, a skip counting as one
    needed: int
    votes: int

    @property
    def ready(self) -> bool:
        return self.done >= self.needed and (self.votes > 0 or not self.items)


@dataclass(frozen=True)
class Item:
    """As one labeller sees it: shuffled, and with no model's name."""

    id: int
    batch: Batch
    rubric: str | None
    prompt: str | list[dict[str, str]]
    answers: list[str]


def item_key(request: Request) -> str:
    return digest(as_json(request.prompt), request.responses)


class LabelQueue(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _SCHEMA, FORMAT)

    def post(self, batch: Batch, settings: HumanJudge, requests: Mapping[str, Request]) -> Tally:
        """Make these the batch's items. If it has enough votes, it closes in the same step, so that none comes late."""
        with self.transaction() as db:
            (number,) = db.execute(
                "INSERT INTO batches (name, round, purpose, rubric, votes, enough) VALUES (?1, ?2, ?3, ?4, ?5, ?6) "
                "ON CONFLICT DO UPDATE SET rubric = ?4, votes = ?5, enough = ?6 RETURNING id",
                (batch.name, batch.round, batch.purpose, settings.rubric, settings.votes, settings.enough),
            ).fetchone()
            db.execute("UPDATE items SET wanted = 0 WHERE batch = ?", (number,))
            db.executemany(
                "INSERT INTO items VALUES (NULL, ?, ?, ?, ?, ?, 1) ON CONFLICT DO UPDATE SET wanted = 1",
                [
                    (number, key, *map(json.dumps, (as_json(r.prompt), r.responses, r.row)))
                    for key, r in requests.items()
                ],
            )
            tally = _tally(db, number)
            db.execute("UPDATE batches SET open = 0 WHERE name = ?", (batch.name,))
            db.execute("UPDATE batches SET open = ? WHERE id = ?", (not tally.ready, number))
        return tally

    def labelled(self, batch: Batch) -> dict[str, Comparison]:
        """Every item with a vote, by its key, whether or not it is still wanted."""
        with self.transaction() as db:
            rows = db.execute(
                "SELECT key, prompt, responses, extra, labeller, ranks, strength, reason, shown FROM marks "
                "JOIN items ON items.id = item JOIN batches ON batches.id = batch "
                "WHERE (name, round, purpose) = (?, ?, ?) AND ranks IS NOT NULL AND NOT undone ORDER BY item, marks.id",
                (batch.name, batch.round, batch.purpose),
            ).fetchall()
        found: dict[str, Comparison] = {}
        for row in rows:
            prompt, texts, extra, ranks, shown = (
                json.loads(row[c]) for c in ("prompt", "responses", "extra", "ranks", "shown")
            )
            vote = Vote(tuple(ranks), "person", row["labeller"], row["strength"], None, row["reason"], tuple(shown))
            votes = (*found[row["key"]].votes, vote) if row["key"] in found else (vote,)
            prompt = prompt if isinstance(prompt, str) else parse_messages(prompt)
            found[row["key"]] = Comparison(prompt, tuple(map(Response, texts)), votes, extra)
        return found

    def waiting(self, name: str | None = None) -> dict[Batch, Tally]:
        with self.transaction() as db:
            rows = db.execute("SELECT * FROM batches WHERE open AND (?1 IS NULL OR name = ?1)", (name,)).fetchall()
            return {Batch(row["name"], row["round"], row["purpose"]): _tally(db, row["id"]) for row in rows}

    def close(self, name: str) -> None:
        with self.transaction() as db:
            db.execute("UPDATE batches SET open = 0 WHERE name = ?", (name,))

    def next(self, labeller: str, name: str | None = None) -> Item | None:
        with self.transaction() as db:
            row = db.execute(_NEXT, {"who": labeller, "name": name, "now": time.time()}).fetchone()
            return _lease(db, row["id"], labeller) if row else None

    def mark(
        self, item: int, labeller: str, ranks: Sequence[int] | None, strength: float | None = None, reason: str = ""
    ) -> None:
        """A vote, with `ranks` in the order shown, or a skip. Sent again, it replaces itself."""
        with self.transaction() as db:
            shown = _order(_open_item(db, item), labeller)
            if ranks is not None and len(ranks) != len(shown):
                raise InputError(f"This item has {len(shown)} answers, and the vote ranks {len(ranks)}.")
            stored = None if ranks is None else json.dumps([ranks[shown.index(i)] for i in range(len(shown))])
            db.execute("UPDATE marks SET undone = 1 WHERE item = ? AND labeller = ? AND NOT undone", (item, labeller))
            values = item, labeller, stored, strength, reason.strip() or None, json.dumps(shown), time.time()
            db.execute("INSERT INTO marks VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)", values)
            db.execute("DELETE FROM leases WHERE labeller = ?", (labeller,))

    def undo(self, item: int, labeller: str) -> Item:
        with self.transaction() as db:
            db.execute("UPDATE marks SET undone = 1 WHERE item = ? AND labeller = ? AND NOT undone", (item, labeller))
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


def _tally(db: sqlite3.Connection, batch: int) -> Tally:
    enough, items, done, votes = db.execute(
        "SELECT enough, count(tallies.id), total(marked >= votes), total(voted) "
        "FROM batches LEFT JOIN tallies ON batch = batches.id WHERE batches.id = ?",
        (batch,),
    ).fetchone()
    return Tally(items, int(done), math.ceil(round(enough * items, 6)), int(votes))


def _open_item(db: sqlite3.Connection, item: int) -> sqlite3.Row:
    row = db.execute("SELECT * FROM items JOIN batches ON batches.id = batch WHERE items.id = ?", (item,)).fetchone()
    if row is None or not row["open"]:
        raise Closed("This item is no longer open: its round has gone on.")
    return row


def _order(item: sqlite3.Row, labeller: str) -> list[int]:
    return generator(item["key"], labeller).permutation(len(json.loads(item["responses"]))).tolist()


def _lease(db: sqlite3.Connection, item: int, labeller: str) -> Item:
    row = _open_item(db, item)
    db.execute("INSERT OR REPLACE INTO leases VALUES (?, ?, ?)", (labeller, item, time.time() + LEASE_SECONDS))
    texts, batch = json.loads(row["responses"]), Batch(row["name"], row["round"], row["purpose"])
    return Item(item, batch, row["rubric"], json.loads(row["prompt"]), [texts[i] for i in _order(row, labeller)])

"""Keeping people's votes on a round's final test from being wasted. Each function works within a transaction."""

import sqlite3

from rlhf_core.labelling import rubrics
from rlhf_core.labelling.records import Batch, votes_would_be_lost

_HAS_OTHER_ANSWERS = """
SELECT 1 FROM items WHERE batch = ?1 AND NOT (wanted OR superseded)
    AND prompt IN (SELECT prompt FROM items WHERE batch = ?1 AND wanted)
"""
_RUBRICS_OF_TEST_VOTES = """
SELECT marks.rubric_id FROM marks JOIN items ON items.id = item JOIN batches ON batches.id = batch
WHERE (name, round, purpose) = (?, ?, 'gold') AND NOT (released OR superseded OR undone) AND ranks IS NOT NULL
"""


def supersede(db: sqlite3.Connection, batch: Batch, batch_id: int, rubric: str | None, *, has_new_items: bool) -> None:
    """If the wanted items start another test, retire all of the old one's, or raise if that would waste votes.

    New items are otherwise a further look of the same test, which has other prompts and follows votes on the first.
    """
    votes = votes_under(db, batch.name, batch.round, rubric)
    if db.execute(_HAS_OTHER_ANSWERS, (batch_id,)).fetchone() or (has_new_items and not votes):
        db.execute("UPDATE items SET superseded = 1 WHERE batch = ? AND NOT wanted", (batch_id,))
    if votes_under(db, batch.name, batch.round, rubric) < votes:
        raise votes_would_be_lost(votes)
    db.execute("UPDATE batches SET released = 0 WHERE id = ?", (batch_id,))


def votes_under(db: sqlite3.Connection, name: str, round_number: int, rubric: str | None) -> int:
    """How many of the test's votes stand under this rubric. 0 once a lead has released the test."""
    fitting = rubrics.rubrics_that_fit(db, name, rubric)
    return sum(row["rubric_id"] in fitting for row in db.execute(_RUBRICS_OF_TEST_VOTES, (name, round_number)))


def all_votes(db: sqlite3.Connection, name: str, round_number: int) -> int:
    """How many votes the test has, under any rubric. 0 once a lead has released it."""
    return len(db.execute(_RUBRICS_OF_TEST_VOTES, (name, round_number)).fetchall())

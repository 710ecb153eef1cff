"""Which rubric each mark was given under, and so whether it still stands. Each function works within a transaction."""

import sqlite3

# Of a person's marks on an item, one stands: their newest vote, or else skip, whose rubric fits the batch's.
_SET_ASIDE = """
UPDATE marks SET set_aside = id IS NOT (
    SELECT own.id FROM marks AS own JOIN items ON items.id = own.item JOIN batches ON batches.id = batch
    WHERE (own.item, own.labeller) = (marks.item, marks.labeller) AND NOT own.undone AND (
        own.rubric_id = batches.rubric_id OR (name, own.rubric_id, batches.rubric_id) IN rewordings)
    ORDER BY own.ranks IS NULL, own.id DESC LIMIT 1)
WHERE item IN ({items})
"""


def rubric_id(db: sqlite3.Connection, text: str | None) -> int:
    """The number of a rubric, which is stored if it is new. A change of white space alone makes no new rubric."""
    for row in db.execute("SELECT * FROM rubrics ORDER BY text = ? DESC, id", (text or "",)).fetchall():
        if same_words(row["text"], text):
            return row["id"]
    return db.execute("INSERT INTO rubrics (text) VALUES (?) RETURNING id", (text or "",)).fetchone()["id"]


def same_words(one: str | None, other: str | None) -> bool:
    return (one or "").split() == (other or "").split()


def rubrics_that_fit(db: sqlite3.Connection, name: str, text: str | None) -> set[int]:
    """The numbers of this rubric, and of those of which a lead of the recipe has called it a rewording."""
    current = rubric_id(db, text)
    earlier = db.execute("SELECT old FROM rewordings WHERE name = ? AND new = ?", (name, current))
    return {current, *(row["old"] for row in earlier)}


def reconsider_batch(db: sqlite3.Connection, batch_id: int) -> None:
    """Work out anew which of a batch's marks stand."""
    db.execute(_SET_ASIDE.format(items="SELECT id FROM items WHERE batch = ?"), (batch_id,))


def reconsider_item(db: sqlite3.Connection, item: int) -> None:
    """Work out anew which of an item's marks stand."""
    db.execute(_SET_ASIDE.format(items="?"), (item,))

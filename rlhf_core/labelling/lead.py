"""What the person who leads the labelling may decide. No decision deletes a vote."""

import secrets

from rlhf_core.errors import InputError
from rlhf_core.labelling import rubrics
from rlhf_core.labelling.queue import LabelQueue, exclude, spellings


def set_excluded(queue: LabelQueue, name: str, labeller: str, *, excluded: bool) -> None:
    """Stop counting this person's marks on a recipe's items, or count them again."""
    with queue.transaction() as db:
        if excluded:
            exclude(db, name, labeller, by_lead=True)
            db.execute("DELETE FROM leases WHERE labeller = ?", (labeller,))
            return
        for spelling in spellings(db, labeller):
            db.execute("DELETE FROM exclusions WHERE name = ? AND labeller = ? AND by_lead", (name, spelling))


def set_kept(queue: LabelQueue, name: str, old: int, new: int, *, kept: bool) -> None:
    """Let the votes under the rubric numbered `old` stand under the one numbered `new`, or set them aside again."""
    with queue.transaction() as db:
        batch = db.execute("SELECT * FROM batches WHERE name = ? AND open AND rubric_id = ?", (name, new)).fetchone()
        if batch is None:
            raise InputError("The round has gone on, or its rubric has changed again. Nothing was changed.")
        db.execute("DELETE FROM rewordings WHERE (name, old, new) = (?, ?, ?)", (name, old, new))
        if kept:
            db.execute("INSERT INTO rewordings VALUES (?, ?, ?)", (name, old, new))
        rubrics.reconsider_batch(db, batch["id"])


def set_released(queue: LabelQueue, name: str, round_number: int, *, released: bool) -> None:
    """Allow the next run to give a round's final test other answers, or forbid that again."""
    with queue.transaction() as db:
        query = "UPDATE batches SET released = ? WHERE (name, round, purpose) = (?, ?, 'gold')"
        db.execute(query, (released, name, round_number))


def lead_secret(queue: LabelQueue) -> str:
    """A random text that stays the same for as long as the queue's file does."""
    with queue.transaction() as db:
        db.execute("INSERT OR IGNORE INTO secrets VALUES ('lead', ?)", (secrets.token_urlsafe(32),))
        return db.execute("SELECT value FROM secrets WHERE purpose = 'lead'").fetchone()["value"]

"""The record of calls to language models: every reply that was paid for, and how many calls each round has made."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.runtime.database import Database

FORMAT = 2
_SCHEMA = """
CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL);
CREATE TABLE accounts (account TEXT PRIMARY KEY, calls INTEGER NOT NULL)
"""
_CHARGE_WITHIN_LIMIT = """
UPDATE accounts SET calls = calls + :calls
WHERE account = :account AND (:limit IS NULL OR calls + :calls <= :limit)
"""


class CallLog(Database):
    """A SQLite file of replies, by the keys of their calls."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _SCHEMA, FORMAT, upgrades=[""])  # format 2 has other keys, in the same tables

    def replies(self, keys: list[str]) -> dict[str, str]:
        """The stored replies, for those of the keys that have one."""
        replies = {}
        with self.transaction() as db:
            for key in keys:
                row = db.execute("SELECT reply FROM replies WHERE key = ?", (key,)).fetchone()
                if row:
                    replies[key] = row["reply"]
        return replies

    def rename(self, new_keys: dict[str, str]) -> None:
        """Move replies from their keys of format 1, which did not say what was sent, to the first call that asks."""
        with self.transaction() as db:
            moves = [(new_key, old_key) for old_key, new_key in new_keys.items()]
            db.executemany("UPDATE OR IGNORE replies SET key = ? WHERE key = ?", moves)

    def store(self, key: str, reply: str) -> None:
        """Store a reply. If the key has one already, that is kept."""
        with self.transaction() as db:
            db.execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", (key, reply))


@dataclass(frozen=True)
class Budget:
    """A cap on the calls of one account, such as one judge in one round, that holds across reruns and processes.

    A call is charged before it is made, so that no crash can take a round past its cap.
    """

    log: CallLog
    account: str
    limit: int | None  # None counts the calls, and does not cap them

    @property
    def spent(self) -> int:
        """The calls that have been charged to the account."""
        with self.log.transaction() as db:
            row = db.execute("SELECT total(calls) FROM accounts WHERE account = ?", (self.account,)).fetchone()
        return int(row[0])

    def charge(self, calls: int = 1) -> bool:
        """Add calls to the account and return True, or add none and return False if they would pass the limit."""
        values = {"calls": calls, "account": self.account, "limit": self.limit}
        with self.log.transaction() as db:
            db.execute("INSERT OR IGNORE INTO accounts VALUES (?, 0)", (self.account,))
            return db.execute(_CHARGE_WITHIN_LIMIT, values).rowcount > 0

    def refund(self) -> None:
        """Take back one call that was charged and cost nothing."""
        self.charge(-1)

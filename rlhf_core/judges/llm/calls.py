"""Every reply that was paid for, and how many calls each round has made."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.database import Database

FORMAT = 1
_SCHEMA = """
CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL);
CREATE TABLE accounts (account TEXT PRIMARY KEY, calls INTEGER NOT NULL)
"""


class CallLog(Database):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _SCHEMA, FORMAT)

    def replies(self, keys: list[str]) -> dict[str, str]:
        with self.transaction() as db:
            rows = (db.execute("SELECT reply FROM replies WHERE key = ?", (key,)).fetchone() for key in keys)
            return {key: row[0] for key, row in zip(keys, rows, strict=True) if row}

    def store(self, key: str, reply: str) -> None:
        with self.transaction() as db:
            db.execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", (key, reply))


@dataclass(frozen=True)
class Budget:
    """A call is charged before it is made, so that no crash can take a round past its cap."""

    log: CallLog
    account: str
    limit: int | None

    @property
    def spent(self) -> int:
        with self.log.transaction() as db:
            return db.execute("SELECT total(calls) FROM accounts WHERE account = ?", (self.account,)).fetchone()[0]

    def charge(self, calls: int = 1) -> bool:
        with self.log.transaction() as db:
            db.execute("INSERT OR IGNORE INTO accounts VALUES (?, 0)", (self.account,))
            update = "UPDATE accounts SET calls = calls + ?1 WHERE account = ?2 AND (?3 IS NULL OR calls + ?1 <= ?3)"
            return db.execute(update, (calls, self.account, self.limit)).rowcount > 0

    def refund(self) -> None:
        self.charge(-1)

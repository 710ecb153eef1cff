"""SQLite files that several threads and processes write, and that a kill or a power cut cannot undo."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rlhf_core.errors import RlhfError, brief, require_format


class Database:
    def __init__(self, path: Path, schema: str, version: int) -> None:
        self._path = path
        self._turn = threading.Lock()  # threads queue here, where SQLite would have them poll
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.transaction() as db:
            found = db.execute("PRAGMA user_version").fetchone()[0]
            require_format(found, version, str(path))
            if not found:
                for statement in schema.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """On disk when the block ends."""
        try:
            with self._turn, closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db:
                db.row_factory = sqlite3.Row
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise RlhfError(f"{self._path} could not be used ({brief(error)}).") from error

"""SQLite files that several threads and processes write, and that a kill or a power cut cannot undo."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from rlhf_core.errors import RlhfError, brief, require_format


class Database:
    """One SQLite file, which is read and written only in transactions."""

    def __init__(self, path: Path, schema: str, version: int, upgrades: Sequence[str] = ()) -> None:
        """Open the file, first creating it with the statements in `schema` if it is new.

        `version` is the schema's number. A file that a later release made, with a higher one, is refused. `schema`
        is that of version 1, and `upgrades` has the statements that lead to each later one.
        """
        self._path = path
        self._lock = threading.Lock()  # threads queue here, where SQLite would have them poll
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch(mode=0o600)  # it holds users' text
        with self.transaction() as connection:
            stored_version = connection.execute("PRAGMA user_version").fetchone()[0]
            require_format(stored_version, version, str(path))
            if stored_version < version:
                for script in [schema, *upgrades][stored_version:]:
                    for statement in script.split(";"):
                        connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {version}")

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that holds the write lock. Its changes are on disk once the block has succeeded."""
        try:
            with self._lock, closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as connection:
                connection.row_factory = sqlite3.Row
                connection.execute("PRAGMA synchronous = EXTRA")
                connection.execute("BEGIN IMMEDIATE")
                yield connection
                connection.execute("COMMIT")
        except sqlite3.DatabaseError as error:
            raise RlhfError(f"{self._path} could not be used ({brief(error)}).") from error

"""The folder that holds everything when no server is configured."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

from filelock import FileLock, Timeout

from rlhf_core.atomic import atomic_path
from rlhf_core.errors import Busy, InputError, RlhfError, brief, require_format

FORMAT = 1
_FULL = re.compile("No space left on device|Disk quota exceeded|database or disk is full")
_NEARLY_FULL = 2**20
RESERVE = 2**22


class _DiskFull(RlhfError):
    pass


def sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/:')}"


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def at(cls, folder: str | Path | None = None) -> Self:
        return cls(Path(folder or os.environ.get("RLHF_WORKSPACE") or "rlhf-workspace").expanduser().resolve())

    @property
    def database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def database_uri(self) -> str:
        return sqlite_uri(self.database)

    def tag(self, name: str) -> str:
        """Marks a recipe's flow runs, on a Prefect server that other stores may use too."""
        store = os.environ.get("MLFLOW_TRACKING_URI") or self.database_uri
        return f"{name}@{hashlib.sha256(store.encode()).hexdigest()[:6]}"

    @property
    def artifacts(self) -> Path:
        return self.root / "artifacts"

    @property
    def prefect_home(self) -> Path:
        return self.root / "prefect"

    @property
    def labels(self) -> Path:
        return self.root / "labels.db"

    @property
    def judge_calls(self) -> Path:
        return self.root / "judge-calls.db"

    def work(self, name: str) -> Path:
        """Checkpoints of a recipe's unfinished stages."""
        return self.root / "work" / name

    def reports(self, name: str) -> Path:
        return self.root / "reports" / name

    def report(self, name: str, round_number: int, kind: str) -> Path:
        return self.reports(name) / f"round-{round_number}-{kind}.html"

    def plot(self, name: str) -> Path:
        return self.reports(name) / "proxy_and_gold.png"

    def prepare(self) -> None:
        marker = self.root / "workspace.json"
        try:
            with self.lock("workspace"):
                if not marker.exists():
                    with atomic_path(marker) as draft:
                        draft.write_text(json.dumps({"format": FORMAT}) + "\n")
            found = json.loads(marker.read_text())["format"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{self.root} cannot be a workspace ({brief(error)}). Choose another folder.") from error
        require_format(found, FORMAT, f"The workspace {self.root}")

    def lock(self, what: str) -> FileLock:
        """Held by the operating system, so that it ends with its process. A thread may take it again."""
        return FileLock(self.root / "locks" / f"{what}.lock", is_singleton=True)

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """One command at a time in this workspace. `lease.exclusive` adds the others that share its store."""
        self.prepare()
        try:
            held = self.lock(f"recipe-{name}").acquire(blocking=False)
        except Timeout:
            raise Busy(f"Another command is working on '{name}' in {self.root}. Wait for it to end.") from None
        with held:
            yield

    def keep_reserve(self) -> None:
        """Room to give back when the disk is full, since even removing things takes a write to the database."""
        if not (reserve := self.root / "reserve").exists() and shutil.disk_usage(self.root).free > 2 * RESERVE:
            reserve.write_bytes(os.urandom(RESERVE))

    def release_reserve(self) -> None:
        (self.root / "reserve").unlink(missing_ok=True)

    @contextmanager
    def naming_a_full_disk(self) -> Iterator[None]:
        """Each library fails in its own way when a write does, and some do not say why."""
        try:
            yield
        except Exception as error:
            full = self.root.exists() and shutil.disk_usage(self.root).free < _NEARLY_FULL
            if isinstance(error, _DiskFull) or not (
                _FULL.search(str(error)) or (full and not isinstance(error, InputError))
            ):
                raise
            self.release_reserve()
            raise _DiskFull(
                f"The disk is full, so the run in {self.root} stopped. Nothing stored is lost. Free some space "
                "(`rlhf gc` can help), and the same command continues from the last checkpoint."
            ) from error

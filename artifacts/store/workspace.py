"""The folder that holds everything when no server is configured."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

from filelock import FileLock, Timeout

from rlhf_core.errors import Busy, InputError, RlhfError, brief, require_format
from rlhf_core.runtime.atomic import atomic_path, remove

FORMAT = 1
# SQLite, safetensors and others report a full disk with exceptions of their own, which carry only the text.
_DISK_FULL_TEXT = re.compile("No space left on device|Disk quota exceeded|database or disk is full")
_NEARLY_FULL = 2**20  # free bytes
RESERVE = 2**22  # bytes; see `Workspace.keep_reserve`
WORKERS_FOLDER = ".processes"  # in a recipe's work folder
# What a workspace keeps at its top.
_FOLDERS = "artifacts prefect work reports cache logs ledgers outbox".split()
_OTHER_NAMES = "locks mlflow.* labels.db* judge-calls.db* workspace.json ports.json served.json reserve".split()
_TIMESTAMP = re.compile(r"[12]\d{15}")  # a user's folder of that name would look like a cache key
# What holds prompts and votes within those folders, for one that the user already has.
_WITH_TEXT = ["artifacts/" + "[0-9a-f]" * 32, "work/*/*/" + "[0-9a-f]" * 16, "reports/*/round-*.html"]


class _DiskFull(RlhfError):
    """A command failed because the disk is full."""


def sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/:')}"


def stage_folders(work: Path) -> list[Path]:
    """Return what stages have made in a recipe's work folder. Their folders are named by their cache keys."""
    key = "[0-9a-f]" * 16
    found = [path for pattern in (key, f"*/{key}", WORKERS_FOLDER) for path in work.glob(pattern)]
    return [path for path in found if path.is_dir() and not _TIMESTAMP.fullmatch(path.name)]


def clear_work(work: Path) -> None:
    """Delete what stages have made in a recipe's work folder, and the folders that are then empty."""
    for folder in stage_folders(work):
        remove(folder)
    for folder in [*work.glob("*"), work]:
        with suppress(OSError):
            folder.rmdir()


@dataclass(frozen=True)
class Workspace:
    """The paths within a workspace folder, and its locks. Making this object touches no file."""

    root: Path

    @classmethod
    def at(cls, folder: str | Path | None = None) -> Self:
        """Return the workspace in `folder`, or else in $RLHF_WORKSPACE, or else in ./rlhf-workspace."""
        folder = folder or os.environ.get("RLHF_WORKSPACE") or "rlhf-workspace"
        return cls(Path(folder).expanduser().resolve())

    @property
    def database(self) -> Path:
        return self.root / "mlflow.db"

    @property
    def database_uri(self) -> str:
        return sqlite_uri(self.database)

    def tag(self, name: str) -> str:
        """Return the Prefect tag for a recipe's flow runs. It names the store too, as several may share a server."""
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
        """The database of labelling tasks and people's votes."""
        return self.root / "labels.db"

    @property
    def judge_calls(self) -> Path:
        """The database of language-model judges' replies."""
        return self.root / "judge-calls.db"

    def outbox(self, name: str) -> Path:
        """Return the database of what `rlhf serve` has yet to log to MLflow."""
        return self.root / "outbox" / f"{name}.db"

    def work(self, name: str) -> Path:
        """Return the folder for the checkpoints of a recipe's unfinished stages."""
        return self.root / "work" / name

    def reports(self, name: str) -> Path:
        """Return the folder of a recipe's reports."""
        return self.root / "reports" / name

    def report(self, name: str, round_number: int, kind: str) -> Path:
        """Return the path of a round's report. `kind` is "reward" or "policy"."""
        return self.reports(name) / f"round-{round_number}-{kind}.html"

    def plot(self, name: str) -> Path:
        """Return the path of a recipe's plot of proxy and gold scores against KL."""
        return self.reports(name) / "proxy_and_gold.png"

    def prepare(self) -> None:
        """Make the folder a workspace if it is not one yet. Raise if it cannot be, or is from a newer release."""
        marker = self.root / "workspace.json"
        try:
            with self.lock("workspace"):
                if not marker.exists():
                    self._keep_private()
                    with atomic_path(marker) as draft:
                        draft.write_text(json.dumps({"format": FORMAT}) + "\n")
            stored_format = json.loads(marker.read_text())["format"]
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{self.root} cannot be a workspace ({brief(error)}). Choose another folder.") from error
        require_format(stored_format, FORMAT, f"The workspace {self.root}")

    def _keep_private(self) -> None:
        """Hide a new workspace from other accounts and from git. In a folder of the user's, hide only what is ours."""
        is_users = any(not any(map(path.match, [*_OTHER_NAMES, "lost+found"])) for path in self.root.iterdir())
        if is_users:
            folders = [name for name in _FOLDERS if not (self.root / name).exists()]
            for name in folders:
                (self.root / name).mkdir(mode=0o700)
            ignored = [f"/{name}" for name in [*folders, *_OTHER_NAMES, *_WITH_TEXT]]
        else:
            with suppress(PermissionError):  # a volume that another account owns keeps the mode that it was given
                self.root.chmod(0o700)
            ignored = ["*"]
        with (self.root / ".gitignore").open("a") as file:
            file.write("\n".join(["\n# The workspace of rlhf-pipeline holds prompts, votes and models.", *ignored, ""]))

    def lock(self, what: str) -> FileLock:
        """Return the file lock called `what`. It ends with its process, and the thread that holds it may retake it."""
        return FileLock(self.root / "locks" / f"{what}.lock", is_singleton=True)

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """Hold a recipe name against other commands in this workspace, or raise `Busy`.

        `lease.exclusive` also holds it against other workspaces that share the store.
        """
        self.prepare()
        try:
            held = self.lock(f"recipe-{name}").acquire(blocking=False)
        except Timeout:
            raise Busy(f"Another command is working on '{name}' in {self.root}. Wait for it to end.") from None
        with held:
            yield

    def keep_reserve(self) -> None:
        """Set aside a small file to delete when the disk is full, since even `rlhf gc` must write to the database."""
        reserve = self.root / "reserve"
        if not reserve.exists() and shutil.disk_usage(self.root).free > 2 * RESERVE:
            with self.lock("workspace"), atomic_path(reserve) as draft:
                draft.write_bytes(os.urandom(RESERVE))  # random, so that a file system cannot compress it away

    def release_reserve(self) -> None:
        """Delete the file that `keep_reserve` set aside."""
        reserve = self.root / "reserve"
        if reserve.is_file() and reserve.stat().st_size == RESERVE:
            reserve.unlink(missing_ok=True)

    @contextmanager
    def naming_a_full_disk(self) -> Iterator[None]:
        """Replace any failure that a full disk caused in the block with one error that says so."""
        try:
            yield
        except _DiskFull:
            raise
        except Exception as error:
            if not self._is_due_to_full_disk(error):
                raise
            self.release_reserve()
            raise _DiskFull(
                f"The disk is full, so the run in {self.root} stopped. Nothing stored is lost. Free some space "
                "(`rlhf gc` can help), and the same command continues from the last checkpoint."
            ) from error

    def _is_due_to_full_disk(self, error: Exception) -> bool:
        if _DISK_FULL_TEXT.search(str(error)):
            return True
        if isinstance(error, InputError):
            return False
        # Some libraries do not say why a write failed, so the disk itself is asked.
        return self.root.exists() and shutil.disk_usage(self.root).free < _NEARLY_FULL

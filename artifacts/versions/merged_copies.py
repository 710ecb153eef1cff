"""Plain copies of the versions that are stored as adapters. Each lasts no longer than the process that made it.

They lie in the workspace's cache, where workers on other hosts can read them.
"""

import atexit
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import BaseFileLock, FileLock, Timeout

from rlhf_core.runtime.atomic import atomic_path, remove
from rlhf_pipeline.artifacts.store.workspace import Workspace

PREFIX = "merged-"
_owned: dict[Path, tuple[Path, BaseFileLock]] = {}  # by the workspace's root: this process's folder, and its lock


def merged_copy(workspace: Workspace, key: str, write: Callable[[Path], None]) -> Path:
    """Return this process's copy called `key`. The first time, `write` makes it in the folder that it is given."""
    copy = _own_folder(workspace) / key
    if not copy.exists():
        with atomic_path(copy) as draft:
            write(draft)
    return copy


@contextmanager
def temporary_copies(workspace: Workspace) -> Iterator[None]:
    """Remove the copies that are made inside the block, once it ends."""

    def copies() -> set[Path]:
        return set(_owned[workspace.root][0].glob("*")) if workspace.root in _owned else set()

    earlier = copies()
    try:
        yield
    finally:
        for copy in copies() - earlier:
            remove(copy)


def discard_copy(workspace: Workspace, folder: Path) -> None:
    """Remove a model's folder if it is one of this process's copies."""
    if workspace.root in _owned and folder.parent == _owned[workspace.root][0]:
        remove(folder)


def abandoned_copies(workspace: Workspace) -> list[Path]:
    """The folders of copies whose processes have been killed."""
    abandoned = []
    for copies in workspace.root.glob(f"cache/{PREFIX}{'[0-9a-f]' * 32}/copies"):
        with suppress(Timeout), FileLock(copies.parent / ".lock", timeout=0):
            abandoned.append(copies.parent)
    return abandoned


def _own_folder(workspace: Workspace) -> Path:
    """Return the folder for this process's copies. Making it clears those that killed processes have left."""
    if workspace.root not in _owned:
        cache = workspace.root / "cache"
        with workspace.lock("cache"):
            for folder in abandoned_copies(workspace):
                remove(folder)
            folder = cache / f"{PREFIX}{uuid4().hex}"
            (folder / "copies").mkdir(parents=True)
            lock = FileLock(folder / ".lock", thread_local=False)
            lock.acquire()
        atexit.register(remove, folder)
        _owned[workspace.root] = (folder / "copies", lock)
    return _owned[workspace.root][0]

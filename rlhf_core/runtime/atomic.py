"""Writes files and folders so that each is either complete or absent, even after a kill or a power cut."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder; it becomes `target` once the block has succeeded.

    It allows one writer at a time: the draft's name is fixed, so that what a killed writer left is cleared here.
    """
    draft = target.with_name(f".{target.name}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        flush(draft)
        draft.replace(target)
    finally:
        remove(draft)


def flush(file_or_folder: Path) -> None:
    """Wait until a file, or every file in a folder and below, is on the disk."""
    for path in [file_or_folder, *file_or_folder.rglob("*")]:
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())


def remove(path: Path) -> None:
    """Delete a file or a whole folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

"""Writes that are either complete or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def atomic_path(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder; it becomes `target` once the block has succeeded.

    One writer at a time: the draft's name is fixed, so that what a killed writer left is cleared here.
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


def flush(place: Path) -> None:
    for path in filter(Path.is_file, [place, *place.rglob("*")]):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

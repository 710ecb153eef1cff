"""Seeing which files some code opens, through Python's audit events."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

LARGEST_SETTINGS_FILE = 2**24  # bytes. A larger one, such as a model's weights, is too slow to hash at every use


@dataclass
class OpenedFiles:
    read: set[Path] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)

    def only_read_in(self, folders: Sequence[str]) -> set[Path]:
        """The files in these folders that were read and not written. Hidden ones, such as `.env`, are left out."""
        found = set()
        for path in self.read - self.written:
            places = [path.relative_to(folder).parts for folder in folders if path.is_relative_to(folder)]
            is_plain = places and not any(part.startswith((".", "__pycache__")) for part in places[0])
            if is_plain and path.is_file() and path.stat().st_size <= LARGEST_SETTINGS_FILE:
                found.add(path)
        return found


_watcher: ContextVar[OpenedFiles | None] = ContextVar("watcher", default=None)


@contextmanager
def watching_files() -> Iterator[OpenedFiles]:
    """Note what this thread opens in the block. A block within it takes its own files, and hides them from this one."""
    _listen()
    opened = OpenedFiles()
    token = _watcher.set(opened)
    try:
        yield opened
    finally:
        _watcher.reset(token)


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and (opened := _watcher.get()) and isinstance(arguments[0], str | os.PathLike):
        path, _, flags = arguments
        is_written = flags & (os.O_WRONLY | os.O_RDWR)
        (opened.written if is_written else opened.read).add(Path(path).resolve())

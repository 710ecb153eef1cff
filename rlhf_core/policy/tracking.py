"""Timing a training step's phases, and keeping the writing of metrics, tables and checkpoints out of it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from types import TracebackType
from typing import Self

from rlhf_core.runtime.background import in_background
from rlhf_core.runtime.reporter import Reporter

SECONDS_TO_FINISH_AFTER_A_FAILURE = 10  # a cancelled run is killed after 30


class BackgroundReporter(Reporter):
    """Passes records on to another reporter from a thread, in order. Messages and progress are passed on at once.

    A record that cannot be written raises its error in a later call, and those after it are dropped. Call `flush`
    before saving a checkpoint: a crash then loses only records that the resumed run makes again.
    """

    def __init__(self, inner: Reporter) -> None:
        self._inner = inner
        self._writes: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        self._writer: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.flush()
        elif self._writer is not None:  # the last steps' curves show why the run failed
            self._writes.put(None)
            wait([self._writer], SECONDS_TO_FINISH_AFTER_A_FAILURE)

    def flush(self) -> None:
        """Return once all records so far are written."""
        if self._writer is not None:
            self._writes.put(None)
            self._writer.result()
            self._writer = None

    def say(self, message: str) -> None:
        self._inner.say(message)

    def progress(self, label: str, done: int, total: int, detail: str = "") -> None:
        self._inner.progress(label, done, total, detail)

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self._later(partial(self._inner.metrics, dict(values), step))

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        self._later(partial(self._inner.table, name, rows))

    def checkpoint(self, step: int, folder: Path) -> None:
        self._later(partial(self._inner.checkpoint, step, folder))

    def saved(self) -> None:
        self._later(self._inner.saved)

    def _later(self, write: Callable[[], None]) -> None:
        if self._writer is None:
            self._writer = in_background(self._write_all)
        elif self._writer.done():
            self._writer.result()  # it has failed
        self._writes.put(write)

    def _write_all(self) -> None:
        for write in iter(self._writes.get, None):
            write()


@contextmanager
def timed(metrics: dict[str, float], phase: str) -> Iterator[None]:
    """Record the seconds that the block takes in `metrics`, as `time/PHASE`."""
    start = time.perf_counter()
    yield
    metrics[f"time/{phase}"] = time.perf_counter() - start

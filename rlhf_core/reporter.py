"""What the core calls with its results."""

from collections.abc import Mapping, Sequence
from pathlib import Path


class Reporter:
    """Discards everything. After a resume a call may be repeated, and must then change nothing."""

    def say(self, message: str) -> None: ...

    def progress(self, label: str, done: int, total: int, detail: str = "") -> None: ...

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None: ...

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None: ...

    def checkpoint(self, step: int, folder: Path) -> None: ...

    def saved(self) -> None:
        """The stage's folder now holds all that is needed to continue from here."""


class AtStep(Reporter):
    """For code that knows nothing of steps."""

    def __init__(self, inner: Reporter, step: int) -> None:
        self._inner, self._step = inner, step

    def say(self, message: str) -> None:
        self._inner.say(message)

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self._inner.metrics(values, self._step)


SILENT = Reporter()

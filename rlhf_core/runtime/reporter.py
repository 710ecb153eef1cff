"""The interface through which the core hands out messages, progress, metrics, tables and checkpoints."""

from collections.abc import Mapping, Sequence
from pathlib import Path


class Reporter:
    """Receives what a stage has to report. This base class discards it all; a subclass overrides what it keeps.

    After a resume a call may be repeated, and must then change nothing.
    """

    def say(self, message: str) -> None:
        """Show the user a message."""

    def progress(self, label: str, done: int, total: int, detail: str = "") -> None:
        """Report that `done` of the `total` items of the work called `label` are finished."""

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        """Record named numbers at a step of training."""

    def curves(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        """Record the metrics of several steps, in order. A store may take them in one write."""
        for step, values in by_step.items():
            self.metrics(values, step)

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Record a table, such as of sample answers."""

    def checkpoint(self, step: int, folder: Path) -> None:
        """Keep the model in `folder` as the checkpoint of this step."""

    def saved(self) -> None:
        """Take note that the stage's folder now holds all that is needed to resume from here."""


class AtStep(Reporter):
    """Passes messages and metrics to another reporter, with a fixed step: for code that knows nothing of steps."""

    def __init__(self, inner: Reporter, step: int) -> None:
        self._inner = inner
        self._step = step

    def say(self, message: str) -> None:
        self._inner.say(message)

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self._inner.metrics(values, self._step)


SILENT = Reporter()

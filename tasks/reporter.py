"""A stage's reporter: results to MLflow, progress to Prefect."""

import time
from collections.abc import Callable
from typing import cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from rlhf_pipeline.artifacts.reporter import RunReporter
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.tasks.live import for_show

SECONDS_BETWEEN_UPDATES = 2


class StageReporter(RunReporter):
    def __init__(self, run: Run, keep: Callable[[], None]) -> None:
        super().__init__(run)
        self._keep = keep
        self._bars: dict[str, UUID] = {}
        self._shown = time.monotonic()

    def saved(self) -> None:
        self._keep()

    def progressed(self, label: str, share: float, status: str) -> None:
        """Work that is over at once gets no bar."""
        due = share < 1 and time.monotonic() - self._shown >= SECONDS_BETWEEN_UPDATES
        if due or (share >= 1 and label in self._bars):
            for_show(lambda: self._show(label, 100 * share, f"{label} {status}"))
            self._shown = time.monotonic()

    def _show(self, label: str, percent: float, text: str) -> None:
        if label in self._bars:
            update_progress_artifact(self._bars[label], percent, text)
        else:
            self._bars[label] = cast(UUID, create_progress_artifact(percent, description=text))

"""Where a stage reports to: results go to MLflow, and progress and summaries to Prefect."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast
from uuid import UUID

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from rlhf_core.console import say
from rlhf_core.reports.page import Page, escape_markdown
from rlhf_pipeline.artifacts.history import store_page
from rlhf_pipeline.artifacts.reporter import RunReporter
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.artifacts.stages.spec import OpenStage, StageSpec
from rlhf_pipeline.tasks.live import link_both_ways, show_summary, try_in_prefect

SECONDS_BETWEEN_UPDATES = 2


@contextmanager
def open_stage(spec: StageSpec) -> Iterator[OpenStage]:
    """Start or resume a stage's work, with its MLflow run and the flow run linked to each other."""
    with spec.open(_StageReporter) as stage:
        link_both_ways(spec.destination.workspace, stage.run, spec.heading)
        yield stage


def publish_page(page: Page, kind: str, path: Path, run: Run) -> None:
    """Store a report at `path` and with the run, and show its summary in Prefect."""
    store_page(page, kind, path, run)
    places = f"{kind}.html in [its MLflow run]({run.link}), and {escape_markdown(path)}"
    summary = f"{page.summary()}\n\nThe whole page is {places}."
    show_summary(summary, f"{path.parent.name}-{kind}", escape_markdown(page.title))
    say(f"  Report: {path}")


class _StageReporter(RunReporter):
    def __init__(self, run: Run, on_saved: Callable[[], None]) -> None:
        super().__init__(run)
        self._on_saved = on_saved
        self._bars: dict[str, UUID] = {}
        self._last_update = time.monotonic()

    def saved(self) -> None:
        self._on_saved()

    def progressed(self, label: str, share: float, status: str) -> None:
        """Move a progress bar in Prefect. Work that is over at once gets none."""
        is_due = share < 1 and time.monotonic() - self._last_update >= SECONDS_BETWEEN_UPDATES
        ends_a_bar = share >= 1 and label in self._bars
        if is_due or ends_a_bar:
            try_in_prefect(lambda: self._show(label, 100 * share, f"{label} {status}"))
            self._last_update = time.monotonic()

    def _show(self, label: str, percent: float, text: str) -> None:
        if label in self._bars:
            update_progress_artifact(self._bars[label], percent, text)
        else:
            self._bars[label] = cast(UUID, create_progress_artifact(percent, description=text))

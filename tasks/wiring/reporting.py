"""Where a stage reports to: results go to MLflow, and progress and summaries to Prefect."""

import time
from collections.abc import Callable
from pathlib import Path

from rlhf_core.reports.page import Page, escape_markdown
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.runs.evidence import store_page
from rlhf_pipeline.artifacts.runs.reporter import RunReporter
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.tasks.wiring.live import show_progress, show_summary

SECONDS_BETWEEN_UPDATES = 2


def publish_page(page: Page, kind: str, path: Path, run: Run) -> None:
    """Store a report at `path` and with the run, and show its summary in Prefect."""
    store_page(page, kind, path, run)
    places = f"{kind}.html in [its MLflow run]({run.link}), and {escape_markdown(path)}"
    summary = f"{page.summary()}\n\nThe whole page is {places}."
    show_summary(summary, f"{path.parent.name}-{kind}", escape_markdown(page.title))
    say(f"  Report: {path}")


class StageReporter(RunReporter):
    def __init__(self, run: Run, on_saved: Callable[[], None]) -> None:
        super().__init__(run)
        self._on_saved = on_saved
        self._shown: set[str] = set()
        self._last_update = time.monotonic()

    def saved(self) -> None:
        self._on_saved()

    def progressed(self, label: str, share: float, status: str) -> None:
        """Move the progress bar in Prefect. Work that is over at once does not."""
        is_due = share < 1 and time.monotonic() - self._last_update >= SECONDS_BETWEEN_UPDATES
        if is_due or (share >= 1 and label in self._shown):
            show_progress(100 * share, f"{label} {status}")
            self._shown.add(label)
            self._last_update = time.monotonic()

"""Where a stage reports to: results go to MLflow, and progress and summaries to Prefect."""

import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rlhf_core.reports.page import Page, escape_markdown
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.console import ConsoleReporter, say
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.tasks.wiring.prefect_ui import show_progress, show_summary

SECONDS_BETWEEN_UPDATES = 2


def publish_page(page: Page, kind: str, path: Path, run: Run) -> None:
    """Store a report at `path` and with the run, and show its summary in Prefect."""
    html = page.html().encode()
    with atomic_path(path) as draft:
        draft.write_bytes(html)
    figures = {f"{kind}-figures/{picture.name}.png": picture.png for picture in page.pictures()}
    run.files({f"{kind}.html": html, **figures})
    places = f"{kind}.html in [its MLflow run]({run.link}), and {escape_markdown(path)}"
    summary = f"{page.summary()}\n\nThe whole page is {places}."
    show_summary(summary, f"{path.parent.name}-{kind}", escape_markdown(page.title))
    say(f"  Report: {path}")


def checkpoint_name(step: int) -> str:
    """Return the name of the MLflow logged model that holds the policy after this step."""
    return f"policy-step-{step}"


class StageReporter(ConsoleReporter):
    """Shows messages and progress, and logs metrics, tables and checkpoints to the stage's MLflow run."""

    def __init__(self, run: Run, on_saved: Callable[[], None]) -> None:
        super().__init__()
        self._run = run
        self._on_saved = on_saved
        self._shown: set[str] = set()
        self._last_update = time.monotonic()

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self._run.metrics(values, step)

    def curves(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        self._run.curves(by_step)

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        self._run.table(name, rows)

    def checkpoint(self, step: int, folder: Path) -> None:
        self._run.store_model(checkpoint_name(step), folder, step)

    def saved(self) -> None:
        self._on_saved()

    def progressed(self, label: str, share: float, status: str) -> None:
        """Move the progress bar in Prefect. Work that is over at once does not."""
        is_due = share < 1 and time.monotonic() - self._last_update >= SECONDS_BETWEEN_UPDATES
        if is_due or (share >= 1 and label in self._shown):
            show_progress(100 * share, f"{label} {status}")
            self._shown.add(label)
            self._last_update = time.monotonic()

"""The `Reporter` that stores in MLflow what a stage reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from rlhf_core.runtime.console import ConsoleReporter
from rlhf_pipeline.artifacts.runs.run import Run


class RunReporter(ConsoleReporter):
    """Prints messages and progress on the console, and logs metrics, tables and checkpoints to one MLflow run."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        self._run.metrics(values, step)

    def curves(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        self._run.curves(by_step)

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        self._run.table(name, rows)

    def checkpoint(self, step: int, folder: Path) -> None:
        self._run.store_model(checkpoint_name(step), folder, step)


def checkpoint_name(step: int) -> str:
    """Return the name of the MLflow logged model that holds the policy after this step."""
    return f"policy-step-{step}"

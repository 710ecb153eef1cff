"""Measuring versions on live traffic, from the traces of `rlhf serve` or from another server's log."""

import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any

from filelock import Timeout

from rlhf_core.data.formats.sources import source_rows
from rlhf_core.data.logs.reading import TOOLS, log_conditions, second_file, select, tool_of, traces_in
from rlhf_core.data.logs.records import Trace
from rlhf_core.data.logs.verdicts import verdicts_in
from rlhf_core.data.privacy.redaction import Redactor
from rlhf_core.data.rows import Reading, with_first
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.errors import InputError
from rlhf_core.evaluation import live
from rlhf_core.evaluation.live import LiveTest, VersionFigures
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.runs.live import note_live
from rlhf_pipeline.artifacts.store.links import last_ports
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.traces.experiments import Experiment
from rlhf_pipeline.artifacts.traces.outbox import RATING, deliver_waiting


@dataclass(frozen=True)
class LiveFindings:
    versions: list[VersionFigures]
    tests: list[LiveTest]
    notes: list[str]


def measure_live(
    workspace: Workspace,
    name: str,
    source: PreferenceSource,
    *,
    champion: str | None = None,
    share: float | None = None,
    since: float = 0,
    condition: str | None = None,
) -> LiveFindings:
    """Read a log, test each split of its traffic, and show the results on the rounds' runs. No text is kept.

    A slice of the log is not shown there, since approval goes by what the run says.
    `champion` and `share` are for another server's log. `condition` is a filter of MLflow's on the traces.
    """
    reading: Reading[Any] = Reading(source.source)
    conditions = log_conditions(source)
    logged = (
        _in_mlflow(workspace, source, reading, since, condition) if source.experiment else _in_files(source, reading)
    )
    selected = (select(live.without_text(trace), conditions) for trace in logged if trace.time >= since)
    traces = [trace for trace in selected if trace]
    conditions.report(reading)

    has_own_ratings = any(one.name == RATING and one.by_person for trace in traces for one in trace.feedback)
    feedback = source.feedback or (RATING if has_own_ratings else None)
    is_rated = feedback or any(one.by_person for trace in traces for one in trace.feedback)
    verdicts = verdicts_in(traces, feedback, source.good_from, reading) if is_rated else []
    splits = live.splits_in(traces, champion or Ledger(workspace, name).champion(), share)
    tests = [live.live_test(split, verdicts) for split in splits]
    versions = live.figures_by_version(traces, verdicts)
    is_a_slice = since or source.where or (has_own_ratings and feedback != RATING)
    if not is_a_slice:
        note_live(workspace, name, [test.candidate for test in tests] if condition else versions, tests)
    return LiveFindings(versions, tests, [Redactor().text(remark) for remark in reading.remarks()])


def _in_mlflow(
    workspace: Workspace, source: PreferenceSource, reading: Reading[Any], since: float, condition: str | None
) -> Iterator[Trace]:
    """The summary of a trace of `rlhf serve` says all that is needed. Of any other, the spans are fetched."""
    deliver_waiting(workspace, source.experiment or "")
    experiment = Experiment.of(workspace, source)
    for is_ours, summaries in groupby(
        experiment.summaries(since, condition), lambda one: live.CHAMPION_TAG in one.tags
    ):
        yield from experiment.read(summaries, reading, with_text=not is_ours)


def _in_files(source: PreferenceSource, reading: Reading[Any]) -> Iterator[Trace]:
    first, rows = with_first(source_rows(source, lambda cells: "id" in cells, reading.note))
    first_answer, answers = with_first(second_file(source, reading))
    tool = tool_of([first, first_answer])
    if tool is None:
        raise InputError(f"{source.source} is no log of {', '.join(tool.NAME for tool in TOOLS)}.")
    return traces_in(tool, chain(rows, answers), reading)


def refresh_review_form(workspace: Workspace, name: str) -> None:
    """Put the newest live figures into the form of a review that is due, if a Prefect server is showing one."""
    address = os.environ.get("PREFECT_API_URL")
    if address is None and _is_up(workspace):
        address = f"http://127.0.0.1:{last_ports(workspace)['prefect']}/api"
    if address and Ledger(workspace, name).awaiting_approval():
        command = [sys.executable, "-P", "-m", "rlhf_pipeline.flows.review_form", str(workspace.root), name]
        subprocess.run(command, env=os.environ | {"PREFECT_API_URL": address}, check=False, capture_output=True)


def _is_up(workspace: Workspace) -> bool:
    """Whether `rlhf up` is serving the workspace."""
    if not (workspace.root / "ports.json").exists():
        return False
    try:
        with workspace.lock("up").acquire(blocking=False):
            return False
    except Timeout:
        return True

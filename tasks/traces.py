"""Copying the traces of an `mlflow:` source into a version, from where the last copy stopped."""

import json
from pathlib import Path

from rlhf_core.credentials import without_secrets
from rlhf_core.data.logs.copies import TRACES_FILE, read_copy, write_copy
from rlhf_core.data.rows import Reading
from rlhf_core.data.settings import Source
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.ledger.rounds import WAITING, Ledger
from rlhf_pipeline.artifacts.traces.experiments import Copy, Experiment
from rlhf_pipeline.tasks.wiring.context import Destination
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage

COPY = "copy traces"
_SELECTING = {
    "source",
    "tracking_uri",
    "where",
    "redact",
    "feedback",
}  # the keys of a source that decide what is copied


def copy_traces(destination: Destination, source: Source, *, rated_only: bool) -> Path:
    """Return a file with the experiment's traces. A new version is stored only if they have changed."""
    registry = destination.registry
    options = without_secrets(source.model_dump(mode="json", include=_SELECTING))
    settings = {"source": source.source, "options": json.dumps(options | {"rated_only": rated_only})}
    versions = [one for one in registry.versions(destination.name, "traces") if one.origin.settings == settings]
    earlier = Copy()
    if versions:
        file = registry.fetch(versions[-1]) / TRACES_FILE
        if _has_work_to_keep(destination):
            say(f"The open round goes on with {versions[-1].ref}. Newer traces are for the next round.")
            return file
        earlier = Copy(list(read_copy(file)), versions[-1].origin.details["until"])

    reading: Reading[None] = Reading(source.source)
    copy = earlier.updated(Experiment.of(destination.workspace, source), source, reading, rated_only=rated_only)
    if copy.traces == earlier.traces:
        return file

    def work(stage: OpenStage) -> str:
        report_reading(reading, stage.reporter)
        stage.reporter.say(
            f"  {len(copy.traces):,} traces of {source.source}, where there were {len(earlier.traces):,}."
        )
        write_copy(stage.output / TRACES_FILE, copy.traces)
        return stage.publish({"stage": COPY, "traces": len(copy.traces), "until": copy.until})

    inputs = {"experiment": f"{source.source}, reading {len(versions) + 1}"}
    ref = Stage(destination, COPY, settings, inputs, "traces", every_round=False).carry_out(work)
    return registry.fetch(registry.get(ref)) / TRACES_FILE


def _has_work_to_keep(destination: Destination) -> bool:
    """Whether a round is under way that new votes would send back to its start. Traces arrive all the time."""
    for entry in Ledger(destination.workspace, destination.name).rounds()[-1:]:
        has_trained = entry.reward_run_id or entry.policy or any(destination.work_folder.glob("*/*/step-*"))
        return entry.outcome == WAITING or (entry.outcome == "open" and bool(has_trained))
    return False

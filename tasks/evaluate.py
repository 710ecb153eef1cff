"""Measuring any judge against any preferences, outside any round."""

from typing import Any
from uuid import uuid4

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.splits.unseen import unseen_votes
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.registry import identify_judge, load_judge
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.runtime.console import say
from rlhf_core.stages import evaluate
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.artifacts.versions.lineage import training_prompts
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.tasks.wiring.context import Destination
from rlhf_pipeline.tasks.wiring.reporting import publish_page
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def evaluate_judge(
    destination: Destination, settings: JudgeSettings, data: PreferenceSource, probes: int
) -> dict[str, Any]:
    """Returns what `rlhf eval-reward --json` prints."""
    hardware = Hardware()
    say(f"Device: {hardware}.")
    registry = destination.registry
    catalog = WorkspaceCatalog(registry)
    judge = identify_judge(settings, catalog)
    reading = None if is_reference(data.source) else read_preferences(data)
    identity = reading_identity(data) if reading else registry.get(data.source, "preferences").ref
    comparisons = reading.records if reading else load_comparisons(registry, identity)
    votes = unseen_votes(comparisons, training_prompts(registry, settings.trained_model))
    loaded = load_judge(settings, JudgeContext(catalog, hardware, destination.workspace.judge_calls, raw=True))

    # A function's imports or a served model may have changed unseen, so each evaluation is a run of its own.
    options = {"model": judge.name, "data": data.source, "probes": probes, "attempt": uuid4().hex}
    measuring = Stage(destination, "measure a judge", options, {"judge": judge.identity, "preferences": identity})
    path = destination.workspace.reports(destination.name) / f"{measuring.key[:8]}.html"

    def work(stage: OpenStage) -> dict[str, Any]:
        if reading:
            report_reading(reading, stage.reporter)
        result = evaluate.evaluate_judge(loaded, judge.name, votes, data.source, probes, stage.reporter)
        stage.run.store_result(result.evidence.model_dump(mode="json"))
        publish_page(result.page, "reward", path, stage.run)
        return result.as_json() | {"report": str(path)}

    return measuring.carry_out(work)

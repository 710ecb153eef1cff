"""Measuring any judge against any preferences, outside any round."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.splits.unseen import unseen_votes
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.rewards.ranking import PairResult
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.registry import identify_judge, load_judge
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.judges.stored_votes import StoredVotes
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.runtime.console import say
from rlhf_core.stages import evaluate
from rlhf_pipeline.artifacts.runs.audits import note_audit
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.artifacts.versions.lineage import training_prompts
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.tasks.wiring.context import Destination
from rlhf_pipeline.tasks.wiring.reporting import publish_page
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@dataclass(frozen=True)
class MeasuredJudge:
    shown: dict[str, Any]  # what `rlhf eval-reward --json` prints of it
    results: dict[str, PairResult]


@stage_task
def evaluate_judge(
    destination: Destination, settings: JudgeSettings | PreferenceSource, data: PreferenceSource, probes: int
) -> MeasuredJudge:
    """Measure a judge, or the votes that one has given earlier."""
    registry = destination.registry
    reading = None if is_reference(data.source) else read_preferences(data)
    data_identity = reading_identity(data) if reading else registry.get(data.source, "preferences").ref
    comparisons = reading.records if reading else load_comparisons(registry, data_identity)
    judge: Scorer | Comparer
    if isinstance(settings, PreferenceSource):
        name, identity, probes = Path(settings.source).name, reading_identity(settings), 0
        judge = StoredVotes(read_preferences(settings).records)
        votes = evaluate.also_judged_by(judge, name, comparisons)
    else:
        hardware = Hardware()
        say(f"Device: {hardware}.")
        catalog = WorkspaceCatalog(registry)
        identified = identify_judge(settings, catalog)
        name, identity = identified.name, identified.identity
        votes = unseen_votes(comparisons, training_prompts(registry, settings.trained_model))
        judge = load_judge(settings, JudgeContext(catalog, hardware, destination.workspace.judge_calls, raw=True))

    # A function's imports or a served model may have changed unseen, so each evaluation is a run of its own.
    options = {"model": name, "data": data.source, "probes": probes, "attempt": uuid4().hex}
    measuring = Stage(destination, "measure a judge", options, {"judge": identity, "preferences": data_identity})
    path = destination.workspace.reports(destination.name) / f"{measuring.key[:8]}.html"

    def work(stage: OpenStage) -> MeasuredJudge:
        if reading:
            report_reading(reading, stage.reporter)
        result = evaluate.evaluate_judge(judge, name, votes, data.source, probes, stage.reporter)
        stage.run.store_result(result.evidence.model_dump(mode="json"))
        note_audit(stage.run, identity, result.evidence.heldout.audit if result.evidence.heldout else None)
        publish_page(result.page, "reward", path, stage.run)
        return MeasuredJudge(result.as_json() | {"report": str(path)}, result.results)

    return measuring.carry_out(work)

"""The tasks that belong to no round: comparing policies, and measuring a judge."""

from collections.abc import Sequence
from pathlib import Path

from rlhf_core.console import say
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.promotion import position_after
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.stages import compare, evaluate
from rlhf_core.stages.records import report_reading
from rlhf_pipeline.artifacts.context import Destination, RoundContext
from rlhf_pipeline.artifacts.stages.outside_rounds import compare_request, evaluate_request
from rlhf_pipeline.tasks.reporting import open_stage, publish_page
from rlhf_pipeline.tasks.stage import stage_task


@stage_task
def compare_policies(context: RoundContext, models: Sequence[str], prompts: str) -> tuple[compare.Compared, Path]:
    """Returns the result and its report's path. The test prompts that it sees are spent for later rounds."""
    request = compare_request(context, models, prompts)
    context.ledger.record_comparison(position_after(request.given.split, request.given.prompts, 0))
    path = context.workspace.reports(context.name) / f"compare-{request.spec.key[:8]}.html"
    with open_stage(request.spec) as stage:
        result = compare.compare_policies(context.setup, request.given, stage)
        publish_page(result.page, "compare", path, stage.run)
    return result, path


@stage_task
def evaluate_judge(
    destination: Destination, judge: JudgeSettings, data: PreferenceSource, probes: int
) -> tuple[evaluate.Evaluated, Path]:
    """Returns the result and its report's path."""
    hardware = Hardware()
    say(f"Device: {hardware}.")
    request = evaluate_request(destination, judge, data, probes, hardware)
    path = destination.workspace.reports(destination.name) / f"{request.spec.key[:8]}.html"
    with open_stage(request.spec) as stage:
        if request.reading:
            report_reading(request.reading, stage.reporter)
        result = evaluate.evaluate_judge(request.given, stage.reporter)
        stage.run.store_result(result.evidence.model_dump(mode="json"))
        publish_page(result.page, "reward", path, stage.run)
    return result, path

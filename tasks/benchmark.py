"""Scoring policies on the tasks of `gold.benchmarks`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf_core.evaluation.benchmarks import TaskResult, run_task, task_identity
from rlhf_pipeline.tasks.wiring.context import RoundContext
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def score_benchmarks(context: RoundContext, policies: Sequence[str]) -> dict[str, dict[str, TaskResult]]:
    """Each policy's result on each task. A round scores each once, and the next does so again: data may change."""
    tasks = context.recipe.gold.benchmarks
    return {policy: {name: _score(context, policy, name) for name in tasks} for policy in dict.fromkeys(policies)}


def _score(context: RoundContext, policy: str, name: str) -> TaskResult:
    recipe = context.recipe
    task = recipe.gold.benchmarks[name]

    def work(stage: OpenStage) -> dict[str, Any]:
        folder = context.setup.catalog.resolve(policy).folder
        result = run_task(name, task, folder, context.setup.hardware, remote_code=recipe.trust_remote_code)
        stage.reporter.metrics({f"gold/benchmark/{name}": result.score})
        stage.reporter.say(
            f"  {policy} scores {result.score:.3f} ({result.metric}) on {len(result.examples):,} examples."
        )
        return asdict(result)

    settings = {"task": task.model_dump(exclude={"max_drop"}), "precision": recipe.hardware.precision}
    inputs = {"policy": policy, "task": task_identity(name, task)}
    return TaskResult(**Stage(context, f"benchmark {name}", settings, inputs).result(work).values)

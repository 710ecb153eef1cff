"""Fresh preferences from the champion's answers."""

from rlhf_core.judges.base import RankByScore
from rlhf_core.judges.collection import Collector, prompts_to_collect
from rlhf_core.models.hardware import Hardware
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import resolve_judge
from rlhf_pipeline.tasks.policies import load_policy
from rlhf_pipeline.tasks.preferences import publish_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import Stage, stage_task

PART = "collected"


@stage_task
def collect_preferences(job: Job, basis: Basis, policy: str) -> str:
    recipe = job.recipe
    assert recipe.collect is not None
    judge, version = resolve_judge(job.registry, recipe.collect.judge), resolve_model(job.registry, policy).identity
    settings = recipe.model_dump(mode="json", include={"collect", "seed"})
    settings["sampling"] = recipe.sampling.model_dump(mode="json")
    inputs = {"policy": version, "prompts": basis.prompts, "judge": judge.identity}
    stage = Stage(job, "collect", settings, inputs, "preferences", PART)
    if ref := stage.reusable():
        return ref
    with stage.open() as work:
        hardware = Hardware(recipe.hardware)
        comparer = RankByScore(judge.load(hardware), judge.name)
        collector = Collector(load_policy(job, policy, hardware), version, comparer, recipe.collect.responses)
        rows = prompts_to_collect(
            load_split(job.registry, basis.prompts), recipe.collect.prompts, job.round, recipe.seed
        )
        return publish_comparisons(work, collector.collect(rows, job.seed("collect"), work.folder, work.reporter))


def collected_this_round(job: Job) -> list[str]:
    """An open round keeps its votes when other settings change, unless the judge that gave them has changed."""
    if job.recipe.collect is None:
        return []
    judge = resolve_judge(job.registry, job.recipe.collect.judge).identity
    return [
        version.ref
        for version in job.registry.versions(f"{job.name}+{PART}", "preferences")
        if version.origin.details["round"] == job.round and version.origin.inputs["judge"] == judge
    ]

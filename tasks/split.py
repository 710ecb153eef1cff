"""Storing the split, which gives every prompt a side."""

from typing import Any

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.splits.sides import Split, side_sizes
from rlhf_core.rounds.outputs import report_reading
from rlhf_core.runtime.console import say
from rlhf_core.stages import split
from rlhf_core.stages.split import prompts_to_split
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.data import load_split, prompts_in
from rlhf_pipeline.artifacts.versions.registry import Version
from rlhf_pipeline.tasks.wiring.cache_keys import rows_identity
from rlhf_pipeline.tasks.wiring.context import RoundContext
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def split_prompts(context: RoundContext, imported: list[str], others: list[str]) -> str:
    """`others` are further preferences or demonstrations, whose prompts need a side and are never answered."""
    recipe = context.recipe
    registry = context.registry
    rules = {"split": recipe.split.model_dump(), "split_seed": recipe.split_seed}
    kept = _split_to_extend(context, rules)
    earlier = load_split(registry, kept.ref) if kept else Split()

    reading = read_prompts(recipe.prompts) if recipe.prompts else None
    voted_on = [row for ref in imported for row in prompts_in(registry, ref)]
    unanswered = [row for ref in others for row in prompts_in(registry, ref)]
    prompts = prompts_to_split(recipe, reading.records if reading else None, voted_on, unanswered)

    pool = split.as_pool(recipe, reading.records if reading else voted_on)
    inputs = {"pool": rows_identity(pool)}
    if kept and kept.origin.inputs["pool"] == inputs["pool"] and prompts.are_all_in(earlier):
        return kept.ref
    if kept:
        inputs["earlier"] = kept.ref
    for number, ref in enumerate([*imported, *others], 1):
        inputs[f"{Reference.parse(ref).kind}_{number}"] = ref
    if recipe.reward.steps:
        inputs["steps"] = reading_identity(recipe.reward.steps)
    settings = rules | {"prompts": recipe.prompts.model_dump() if recipe.prompts else None}

    def work(stage: OpenStage) -> str:
        if reading:
            report_reading(reading, stage.reporter)
        extended = split.split_prompts(recipe, earlier, prompts, stage.output)
        return stage.publish({"sides": side_sizes(extended), "system": recipe.policy.system})

    splitting = Stage(context, "split prompts", settings, inputs, "prompts")
    return splitting.version(work) if context.may_reuse_older_split else splitting.carry_out(work)


def _split_to_extend(context: RoundContext, rules: dict[str, Any]) -> Version | None:
    """The newest split. Until a round has finished nothing depends on the sides, so new rules may still redraw them."""
    versions = context.registry.versions(context.name, "prompts")
    if not versions:
        return None
    newest = versions[-1]
    if rules.items() <= newest.origin.settings.items():
        return newest
    if not context.ledger.finished():
        return None
    say("The split's settings have changed. A round has finished, so they apply only to new prompts.")
    return newest

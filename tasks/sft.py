"""Fine-tuning the base model into the original policy."""

from collections.abc import Sequence
from functools import cache

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.data.records import PromptRow
from rlhf_core.environments.environment import rows_to_play
from rlhf_core.runtime.console import say
from rlhf_core.stages import sft
from rlhf_core.stages.sft import Demonstrations, sort_demonstrations
from rlhf_pipeline.artifacts.versions.data import load_demonstrations, load_split
from rlhf_pipeline.tasks.wiring.cache_keys import in_one_role, rows_identity, sampling_settings
from rlhf_pipeline.tasks.wiring.context import RoundContext
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def fine_tune(context: RoundContext, base: str, prompts: str, sources: list[str]) -> str:
    registry = context.registry

    @cache
    def answers() -> list[AnsweredPrompt]:
        return [answer for ref in sources for answer in load_demonstrations(registry, ref)]

    def sorted_by(split: str) -> Demonstrations:
        return sort_demonstrations(answers(), load_split(registry, split))

    def tuned_on_the_same_answers() -> str | None:
        """A policy that differs only in its version of the prompts, where that changed no answer's side."""
        for version in registry.versions(context.name, "policy"):
            other = version.origin.inputs.get("prompts")
            is_alike = other and version.origin.key == _stage(context, base, other, sources).key
            if is_alike and other and sorted_by(other) == sorted_by(prompts):
                say(f"Fine-tune: unchanged, using {version.ref}")
                return version.ref
        return None

    def work(stage: OpenStage) -> str:
        given = sorted_by(prompts)
        tuned = sft.fine_tune(context.setup, base, given, stage)
        details = {"demonstrations": len(given.train), "steps": tuned.steps}
        return stage.publish_checkpoint(tuned.folder, tuned.steps, details)

    return _stage(context, base, prompts, sources).version(work, before=tuned_on_the_same_answers)


def _stage(context: RoundContext, base: str, prompts: str, sources: Sequence[str]) -> Stage:
    recipe = context.recipe
    settings = recipe.model_dump(mode="json", include={"sft", "policy"})
    settings |= {"precision": recipe.hardware.precision} | sampling_settings(context)
    if settings.pop("environment", None):  # of all that, it reads only the tools
        settings["tools"] = rows_identity(rows_to_play([PromptRow("")], recipe.environment))
    inputs = {"base": base, "prompts": prompts} | in_one_role("demonstrations", sources)
    return Stage(context, "fine-tune", settings, inputs, "policy")

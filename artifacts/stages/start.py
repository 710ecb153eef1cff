"""What a round's starting point is made from: the base model, its fine-tuning, and the sample of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.prompts import AnsweredPrompt
from rlhf_core.errors import InputError
from rlhf_core.models.source import ModelSource
from rlhf_core.stages.sft import Demonstrations, sort_demonstrations
from rlhf_core.stages.start import StartSample, sampled_prompts
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.artifacts.stages.cache_keys import numbered, sampling_settings
from rlhf_pipeline.artifacts.stages.data import last_preferences
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import load_comparisons, load_split
from rlhf_pipeline.artifacts.upkeep import first_rounds_base


def pinned_base(context: RoundContext) -> str | None:
    """The stored base, if the recipe still names it by the same Hub id or alias, which may have moved on since."""
    model = context.recipe.policy.model
    base = first_rounds_base(context.workspace, context.name)
    if base and model in (base.origin.settings["model"], base.ref) and not Path(model).is_dir():
        return base.ref
    return None


def base_spec(context: RoundContext, source: ModelSource) -> StageSpec:
    """For storing `policy.model`. Raises InputError if finished rounds started from another model."""
    settings = {"model": context.recipe.policy.model}
    inputs = {"model": source.identity}
    spec = StageSpec(context, "store the original policy", settings, inputs, "policy", every_round=False)
    base = first_rounds_base(context.workspace, context.name)
    if base and base.origin.key != spec.key:
        raise InputError(
            f"`policy.model` is not the model that '{context.name}' started from ({base.origin.settings['model']}, "
            f"stored as {base.ref}). Restore it, or give the recipe a new `name`."
        )
    return spec


def fine_tune_spec(context: RoundContext, base: str, prompts: str, sources: Sequence[str]) -> StageSpec:
    recipe = context.recipe
    settings = recipe.model_dump(mode="json", include={"sft", "policy"})
    settings |= {"precision": recipe.hardware.precision} | sampling_settings(context)
    inputs = {"base": base, "prompts": prompts} | numbered("demonstrations", sources)
    return StageSpec(context, "fine-tune", settings, inputs, "policy")


def earlier_fine_tuning(
    context: RoundContext, base: str, sources: Sequence[str], answers: Sequence[AnsweredPrompt], given: Demonstrations
) -> str | None:
    """A policy that was fine-tuned under another version of the prompts, on the very same answers."""
    for version in context.registry.versions(context.name, "policy"):
        prompts = version.origin.inputs.get("prompts")
        is_alike = prompts and version.origin.key == fine_tune_spec(context, base, prompts, sources).key
        if is_alike and prompts and sort_demonstrations(answers, load_split(context.registry, prompts)) == given:
            return version.ref
    return None


def lengths_spec(context: RoundContext, refs: RoundRefs) -> StageSpec:
    recipe = context.recipe
    settings = {"serving": recipe.policy.serving.model_dump(), "cap": recipe.optimize.max_new_tokens}
    inputs = {"start": refs.start, "original": refs.original, "prompts": refs.prompts}
    return StageSpec(context, "settle the answers' lengths", settings | sampling_settings(context), inputs)


def sample_spec(context: RoundContext, refs: RoundRefs) -> StageSpec:
    inputs = {"policy": refs.start, "prompts": refs.prompts}
    return StageSpec(context, "sample the starting policy", sampling_settings(context), inputs)


def store_sample(run: Run, sample: StartSample) -> None:
    """The prompts are left out, since the split and the seed give them again."""
    run.store_result({name: value for name, value in vars(sample).items() if name != "prompts"})


def stored_sample(context: RoundContext, refs: RoundRefs) -> StartSample | None:
    run = sample_spec(context, refs).finished_run()
    result = run.result() if run else None
    if not result:
        return None
    rows = sampled_prompts(context.setup, context.load_split(refs))
    return StartSample(rows, result["answers"], result["unfinished"], result["format"])


def starts_from_original(context: RoundContext) -> bool:
    """Whether the round trains the original policy, and not a champion that replaced it."""
    originals = [entry.original for entry in context.ledger.rounds()]
    return context.recipe.optimize.start == "original" or context.ledger.champion() in (None, *originals)


@dataclass(frozen=True)
class RoundSoFar:
    comparisons: int  # that it has before it collects any
    done: list[str]  # the stages whose results a resumed round already has


def round_so_far(context: RoundContext, imported: Sequence[str]) -> RoundSoFar:
    earlier = last_preferences(context)
    sources = [earlier] if earlier else imported
    comparisons = sum(len(load_comparisons(context.registry, ref)) for ref in sources)
    entry = context.ledger.rounds()[-1]
    results = {"collect": entry.preferences, "train-reward": entry.reward_run_id, "optimize": entry.policy}
    return RoundSoFar(comparisons, [stage for stage, result in results.items() if result])

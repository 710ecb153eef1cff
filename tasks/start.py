"""Storing the base model, and finding how the round's starting policy answers."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rlhf_core.checks.start import require_policy
from rlhf_core.data.transcripts import answers_as_json, answers_from_json
from rlhf_core.errors import InputError
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.files import have_the_same_weights
from rlhf_core.rounds import lengths
from rlhf_core.rounds.start import StartSample, sample_initial_answers, sampled_prompts
from rlhf_pipeline.artifacts.versions.bases import earlier_bases
from rlhf_pipeline.artifacts.versions.models import pin_model
from rlhf_pipeline.tasks.wiring.cache_keys import length_settings, sampling_settings
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def store_base(context: RoundContext) -> str:
    """Store `policy.model`, unless an earlier round has."""
    model = context.recipe.policy.model
    for base in earlier_bases(context.workspace, context.name):
        if model in (base.origin.settings["model"], base.ref) and not Path(model).is_dir():
            return base.ref  # the recipe still names it by the same Hub id or alias, which may have moved on since
    source = context.setup.catalog.resolve(model)
    inputs = {"model": source.identity}
    storing = Stage(context, "store the original policy", {"model": model}, inputs, "policy", every_round=False)

    def work(stage: OpenStage) -> str:
        pin_model(source, stage.output)
        return stage.publish({})

    def require_a_new_policy() -> None:
        for base in earlier_bases(context.workspace, context.name):
            if have_the_same_weights(source.folder, context.setup.catalog.resolve(base.ref).folder):
                raise InputError(
                    f"`policy.model` has the weights of {base.origin.settings['model']}, stored as {base.ref}, but is "
                    "not the same in its other files or its revision. Restore it, or give the recipe a new `name`. "
                    "`policy.serving` and `policy.system` change how a model is run."
                )
        require_policy(context.setup, source)

    return storing.version(work, before=require_a_new_policy)


@stage_task
def settle_lengths(context: RoundContext, refs: RoundRefs) -> RoundContext:
    """The context with the caps on answers chosen, and with the prompts that then fit."""
    split = context.load_split(refs)

    def work(stage: OpenStage) -> dict[str, Any]:
        setup = lengths.settle_cap(context.setup, refs.start, split.pool("train"), stage)
        setup = lengths.settle_serving(setup, refs.original, split.pool("train"), stage)
        return setup.sampling.model_dump(mode="json")

    settings = length_settings(context.recipe) | sampling_settings(context)
    inputs = {"start": refs.start, "original": refs.original, "prompts": refs.prompts}
    stored = Stage(context, "settle the answers' lengths", settings, inputs).result(work)
    settled = replace(context, sampling=Sampling.model_validate(stored.values))
    other_bases = [refs.champion] if refs.is_challenger else []
    return replace(settled, split=lengths.fit_prompts(settled.setup, refs.original, split, other_bases))


def start_sample(context: RoundContext, refs: RoundRefs) -> StartSample:
    """The starting policy's answers, which are sampled once in a round and then read back."""
    rows = sampled_prompts(context.setup, context.load_split(refs))

    def work(stage: OpenStage) -> dict[str, Any]:
        sample = sample_initial_answers(context.setup, refs.start, rows, stage)
        return {"answers": answers_as_json(sample.answers), "unfinished": sample.unfinished, "format": sample.format}

    inputs = {"policy": refs.start, "prompts": refs.prompts}
    stored = Stage(context, "sample the starting policy", sampling_settings(context), inputs).result(work)
    return StartSample(
        rows, answers_from_json(stored.values["answers"]), stored.values["unfinished"], stored.values["format"]
    )

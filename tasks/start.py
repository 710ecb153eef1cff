"""The tasks that prepare a round's starting policy, and check that the round can work."""

from dataclasses import replace

from rlhf_core.console import say
from rlhf_core.models.settings import Sampling
from rlhf_core.stages import countdown, hosted, lengths, memory, rendering, sft, start
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.lineage import unseen_prompts
from rlhf_pipeline.artifacts.models import pin_model
from rlhf_pipeline.artifacts.stages import start as specs
from rlhf_pipeline.artifacts.stored_data import load_demonstrations, load_split
from rlhf_pipeline.tasks.reporting import open_stage
from rlhf_pipeline.tasks.stage import stage_task


@stage_task
def store_base(context: RoundContext) -> str:
    """Store `policy.model`. It is the original policy, unless that is fine-tuned from it."""
    pinned = specs.pinned_base(context)
    if pinned:
        return pinned
    source = context.setup.catalog.resolve(context.recipe.policy.model)
    spec = specs.base_spec(context, source)
    stored = spec.stored_version()
    if stored:
        return stored
    start.require_policy(context.setup, source)
    with open_stage(spec) as stage:
        pin_model(source, stage.output)
        return stage.publish({})


@stage_task
def check_rendering(context: RoundContext, prompts: str, base: str) -> None:
    split = load_split(context.registry, prompts)
    rendering.check_rendering(context.setup, base, [row.prompt for row in split.prompts])


@stage_task
def fine_tune(context: RoundContext, base: str, prompts: str, sources: list[str]) -> str:
    spec = specs.fine_tune_spec(context, base, prompts, sources)
    stored = spec.stored_version()
    if stored:
        return stored
    answers = [answer for ref in sources for answer in load_demonstrations(context.registry, ref)]
    given = sft.sort_demonstrations(answers, load_split(context.registry, prompts))
    earlier = specs.earlier_fine_tuning(context, base, sources, answers, given)
    if earlier:
        say(f"Fine-tune: unchanged, using {earlier}")
        return earlier
    with open_stage(spec) as stage:
        tuned = sft.fine_tune(context.setup, base, given, stage)
        details = {"demonstrations": len(given.train), "steps": tuned.steps}
        return stage.publish_checkpoint(tuned.folder, tuned.steps, details)


@stage_task
def settle_lengths(context: RoundContext, refs: RoundRefs) -> RoundContext:
    """The context with the caps on answers chosen, and with the prompts that then fit."""
    split = context.load_split(refs)
    spec = specs.lengths_spec(context, refs)
    finished = spec.finished_run()
    if finished:
        sampling = Sampling.model_validate(finished.result())
    else:
        with open_stage(spec) as stage:
            setup = lengths.settle_cap(context.setup, refs.start, split.pool("train"), stage)
            sampling = lengths.settle_serving(setup, refs.original, split.pool("train"), stage).sampling
            stage.run.store_result(sampling.model_dump(mode="json"))
    context = replace(context, sampling=sampling)
    return replace(context, split=lengths.fit_prompts(context.setup, refs.original, split))


def start_sample(context: RoundContext, refs: RoundRefs) -> start.StartSample:
    """The starting policy's answers, which are sampled once in a round and then read back."""
    sample = specs.stored_sample(context, refs)
    if sample is None:
        rows = start.sampled_prompts(context.setup, context.load_split(refs))
        with open_stage(specs.sample_spec(context, refs)) as stage:
            sample = start.sample_initial_answers(context.setup, refs.start, rows, stage)
            specs.store_sample(stage.run, sample)
    return sample


@stage_task
def try_hosted_judges(context: RoundContext) -> None:
    hosted.try_hosted_judges(context.setup)


@stage_task
def check_fit(context: RoundContext, prompts: str, policy: str) -> None:
    pool = load_split(context.registry, prompts).pool("train")
    first_round = specs.starts_from_original(context)
    memory.require_room(context.setup, policy, pool, context.work_folder, first_round=first_round)


@stage_task
def check_start(context: RoundContext, refs: RoundRefs) -> None:
    """Find what would ruin the round before time is spent on it: too low a cap, or a judge that does not work."""
    sample = start_sample(context, refs)
    start.check_length_cap(context.setup, sample)
    if context.recipe.gold_judge:
        for side in ("validation", "test"):
            for model, count in unseen_prompts(context, refs, side).ruled_out.items():
                say(f"  {count:,} {side} prompts are left out: {model} was trained on them.")
    start.try_judges_and_texts(context.setup, refs, context.load_split(refs), sample)


@stage_task
def start_countdown(context: RoundContext, refs: RoundRefs, imported: list[str]) -> countdown.Countdown:
    sample = start_sample(context, refs)
    so_far = specs.round_so_far(context, imported)
    split = context.load_split(refs)
    return countdown.make_countdown(context.setup, refs, split, sample, so_far.comparisons, so_far.done)

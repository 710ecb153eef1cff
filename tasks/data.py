"""The tasks that store data: imported files, the split of the prompts, and collected and gathered votes."""

from dataclasses import dataclass, replace

from rlhf_core.data import gathering, withdrawal
from rlhf_core.data.demonstrations import read_demonstrations
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.settings import PreferenceSource, PromptSettings
from rlhf_core.stages import collect, prompts, revise
from rlhf_core.stages.records import count_votes, report_reading
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.stages import data, gather
from rlhf_pipeline.artifacts.stages.collect import collect_request, revise_specs
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import imported_by_hand, load_comparisons, load_split
from rlhf_pipeline.tasks.reporting import open_stage
from rlhf_pipeline.tasks.stage import stage_task


@stage_task
def import_preferences(context: RoundContext) -> list[str]:
    """Store the recipe's preference files. Returns their references, after those that `rlhf data import` stored."""
    refs = imported_by_hand(context.registry, context.name)
    for source in context.recipe.preferences.sources:
        if is_reference(source.source):
            refs.append(context.registry.get(source.source, "preferences").ref)
        else:
            refs.append(import_file(data.recipe_file_spec(context, source), source))
    return list(dict.fromkeys(refs))


def import_file(spec: StageSpec, source: PreferenceSource) -> str:
    stored = spec.stored_version()
    if stored:
        return stored
    reading = read_preferences(source)
    with open_stage(spec) as stage:
        report_reading(reading, stage.reporter)
        return data.publish_comparisons(stage, reading.records, skipped=len(reading.skipped))


@stage_task
def import_demonstrations(context: RoundContext) -> list[str]:
    assert context.recipe.sft is not None
    return list(dict.fromkeys(_import_answers(context, source) for source in context.recipe.sft.sources))


def _import_answers(context: RoundContext, source: PromptSettings) -> str:
    if is_reference(source.source):
        return context.registry.get(source.source, "demonstrations").ref
    spec = data.demonstrations_spec(context, source)
    stored = spec.stored_version()
    if stored:
        return stored
    reading = read_demonstrations(source)
    with open_stage(spec) as stage:
        report_reading(reading, stage.reporter)
        return data.publish_demonstrations(stage, reading.records)


@stage_task
def split_prompts(context: RoundContext, imported: list[str], others: list[str]) -> str:
    """Give every prompt a side. `others` are preferences or demonstrations whose prompts are never answered."""
    request = data.split_request(context, imported, others)
    if request.stored:
        return request.stored
    with open_stage(request.spec) as stage:
        if request.reading:
            report_reading(request.reading, stage.reporter)
        split = prompts.split_prompts(context.recipe, request.given, stage.output)
        return stage.publish({"sides": prompts.side_sizes(split)})


@stage_task
def collect_preferences(context: RoundContext, refs: RoundRefs, policy: str) -> str:
    """Have the recipe's judge rank fresh answers of `policy`."""
    request = collect_request(context, refs, policy)
    if request.stored:
        return request.stored
    with open_stage(request.spec) as stage:
        if request.dropped:
            stage.reporter.say(f"  The judge has changed, so this round no longer uses {', '.join(request.dropped)}.")
        return data.publish_comparisons(stage, collect.collect(context.setup, request.given, stage))


@dataclass(frozen=True)
class RevisedRefs:
    demonstrations: str
    preferences: str


@stage_task
def revise_answers(context: RoundContext, prompts: str, policy: str) -> RevisedRefs:
    context = replace(context, sampling=None)  # it may come before fine-tuning, and so settles a cap of its own
    specs = revise_specs(context, prompts, policy)
    preferences = specs.preferences.stored_version()
    demonstrations = specs.demonstrations.stored_version()
    if preferences and demonstrations:
        return RevisedRefs(demonstrations, preferences)
    with open_stage(specs.preferences) as stage:
        revisions = revise.revise_answers(context.setup, policy, load_split(context.registry, prompts), stage)
        if demonstrations is None:
            with open_stage(specs.demonstrations) as inner:
                demonstrations = data.publish_demonstrations(inner, revisions.demonstrations)
        return RevisedRefs(demonstrations, data.publish_comparisons(stage, revisions.comparisons))


@stage_task
def gather_preferences(context: RoundContext, added: list[str]) -> str | None:
    """The one version that the round learns from: the finished rounds' votes and these, less any withdrawn."""
    gathered = _gather(context, added)
    exclude = gather.exclusions(context)
    if gathered is None or not (exclude.annotators or exclude.sources):
        return gathered
    listed = [address for address in gather.addresses(context, added).values() if address]
    spec = gather.withdraw_spec(context, gathered, exclude, listed)
    stored = spec.stored_version()
    if stored:
        return stored
    comparisons = load_comparisons(context.registry, gathered)
    with open_stage(spec) as stage:
        for warning in withdrawal.unmatched_names(comparisons, context.recipe.preferences.exclude):
            stage.reporter.say(f"  {warning}")
        kept = withdrawal.without_withdrawn(comparisons, exclude, listed)
        withdrawn = count_votes(comparisons) - count_votes(kept)
        stage.reporter.say(f"  {withdrawn:,} vote(s) are withdrawn. They stay in {gathered}.")
        return data.publish_comparisons(stage, kept, withdrawn=withdrawn)


def votes_to_imitate(context: RoundContext, imported: list[str]) -> list[str]:
    """The preferences whose winners `sft.chosen` learns: those of the imports that still count."""
    counting = gather_preferences(context, imported) if gather.leaves_some_out(context, imported) else None
    return [counting] if counting else imported


def _gather(context: RoundContext, added: list[str]) -> str | None:
    earlier = gather.earlier_votes(context)
    if not added:
        return earlier
    added = [*gather.forerunners(context, added, earlier), *added]
    spec = gather.gather_spec(context, earlier, added)
    stored = spec.stored_version()
    if stored:
        return stored
    known = load_comparisons(context.registry, earlier) if earlier else []
    parts = gather.parts(context, added, earlier)
    whereabouts = gather.whereabouts(context.registry, context.name, earlier, known, parts)
    result = gathering.gather(known, parts, whereabouts)
    if earlier and not result.changed:
        return earlier
    with open_stage(spec) as stage:
        if earlier:
            stage.reporter.say(f"  The votes in {earlier} stay, unless they are excluded or their file has changed.")
        for note in result.notes:
            stage.reporter.say(f"  {note}")
        return data.publish_comparisons(stage, result.comparisons, addresses=gather.addresses(context, added))

"""Collecting votes on fresh answers."""

from dataclasses import replace
from typing import Any

from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import Batch, votes_would_be_lost
from rlhf_core.labelling.rubrics import same_words
from rlhf_core.rounds.allowance import share_calls
from rlhf_core.runtime.hashing import digest
from rlhf_core.stages import collect
from rlhf_core.stages.collect import CollectInput, selection_models
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.artifacts.versions.registry import Version
from rlhf_pipeline.tasks.wiring.cache_keys import essentials, in_one_role, sampling_settings
from rlhf_pipeline.tasks.wiring.context import COLLECTED, RoundContext, RoundRefs, rubric_of_batch
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def collect_preferences(context: RoundContext, refs: RoundRefs, policy: str) -> str:
    """Have the recipe's judge rank fresh answers of `policy`.

    If the round already has a smaller batch with the same settings, only the difference is asked for.
    """
    setup = context.setup
    assert context.recipe.collect is not None
    split = context.load_split(refs)
    allowance = share_calls(setup, refs, split)
    settings = context.recipe.collect.model_copy(update={"prompts": allowance.prompts})
    judge = setup.identify(settings.judge)
    source = setup.catalog.resolve(policy)
    advisers = selection_models(settings, [entry.reward for entry in context.ledger.finished() if entry.reward])

    sampling = sampling_settings(context)
    answer_inputs = {"policy": source.identity, "prompts": refs.prompts} | in_one_role("adviser", advisers)
    answers_key = digest(context.round, sampling, answer_inputs, settings.model_dump(exclude={"judge"}))
    stage_settings = {"collect": settings.model_dump(mode="json"), **sampling}
    inputs = answer_inputs | {"judge": judge.identity}
    collecting = Stage(context, "collect", stage_settings, inputs, "preferences", COLLECTED)

    batches = context.stored_batches()
    alike = [batch for batch in batches if _differs_only_in_size(batch, collecting)]
    largest = max((batch.origin.settings["collect"]["prompts"] for batch in alike), default=0)

    def work(stage: OpenStage) -> str:
        in_use = context.collected_votes()
        dropped = [batch.ref for batch in batches if batch.ref not in in_use]
        if dropped:
            stage.reporter.say(f"  With another judge or rubric, this round no longer uses {', '.join(dropped)}.")
        _note_earlier_rubrics(context, stage)
        voted = [comparison for batch in alike for comparison in load_comparisons(context.registry, batch.ref)]
        given = CollectInput(
            settings=settings,
            reserve=allowance.reserve,
            judge=judge,
            policy=source,
            original=refs.original,
            split=split,
            selection_models=advisers,
            prompts_needed=settings.prompts - largest,
            voted_prompts=frozenset(comparison.prompt for comparison in voted),
            answers_folder=context.work_folder / answers_key[:16],
        )
        return stage.publish_comparisons(collect.collect(setup, given, stage))

    def stand_in() -> str | None:
        if largest >= settings.prompts:
            return alike[-1].ref
        return _batch_under_test(context) if context.under_test() else None

    ref = collecting.version(work, before=stand_in)
    if settings.judge.asks_people and context.workspace.labels.exists():
        batch = Batch(context.name, context.round, "collect")
        LabelQueue(context.workspace.labels).settle(batch, settings.judge.model_dump().get("rubric"))
    return ref


def _batch_under_test(context: RoundContext) -> str:
    """The batch that people's candidate has learned from. Raises if the recipe now has another judge or rubric."""
    assert context.recipe.collect is not None
    judge = context.recipe.collect.judge
    queue = LabelQueue(context.workspace.labels)
    for batch in reversed(context.peoples_batches() if judge.asks_people else []):
        if queue.is_rewording(context.name, rubric_of_batch(batch), judge.model_dump().get("rubric")):
            return batch.ref
    raise votes_would_be_lost(context.votes_on_test())


def _note_earlier_rubrics(context: RoundContext, stage: OpenStage) -> None:
    """Say so if the round before asked people under another rubric."""
    assert context.recipe.collect is not None
    judge = context.recipe.collect.judge
    earlier = replace(context, round=context.round - 1).peoples_batches()
    if earlier and judge.asks_people and not same_words(rubric_of_batch(earlier[-1]), judge.model_dump().get("rubric")):
        stage.reporter.say("  The rubric has changed since the last round. Finished rounds' votes still count.")


def _differs_only_in_size(batch: Version, stage: Stage) -> bool:
    def without_size(settings: dict[str, Any]) -> Any:
        return essentials(settings | {"collect": settings["collect"] | {"prompts": None}}, stage.destination.settings)

    return batch.origin.inputs == stage.inputs and without_size(batch.origin.settings) == without_size(stage.settings)

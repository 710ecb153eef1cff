"""What collecting preferences and revising answers are made from."""

from dataclasses import dataclass
from typing import Any

from rlhf_core.hashing import digest
from rlhf_core.judges.registry import reviser_identity
from rlhf_core.stages.allowance import share_calls
from rlhf_core.stages.collect import CollectInput
from rlhf_core.stages.revise import answers_in_a_template
from rlhf_pipeline.artifacts.context import COLLECTED, RoundContext, RoundRefs
from rlhf_pipeline.artifacts.registry import Version
from rlhf_pipeline.artifacts.stages.cache_keys import essentials, numbered, sampling_settings
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import load_comparisons

REVISED = "revised"
MOST_SELECTION_MODELS = 3


@dataclass(frozen=True)
class CollectRequest:
    spec: StageSpec
    given: CollectInput
    stored: str | None  # a batch of this round that makes collecting needless
    dropped: list[str]  # this round's batches from a judge that has since been changed


def collect_request(context: RoundContext, refs: RoundRefs, policy: str) -> CollectRequest:
    """If the round already has a smaller batch with the same settings, only the difference is asked for."""
    recipe = context.recipe
    setup = context.setup
    assert recipe.collect is not None
    split = context.load_split(refs)
    allowance = share_calls(setup, refs, split)
    settings = recipe.collect.model_copy(update={"prompts": allowance.prompts})
    judge = setup.identify(settings.judge)
    source = setup.catalog.resolve(policy)
    selection_models = []
    if settings.choose != "random":
        selection_models = [entry.reward for entry in context.ledger.finished() if entry.reward][
            -MOST_SELECTION_MODELS:
        ]

    sampling = sampling_settings(context)
    answer_inputs = {"policy": source.identity, "prompts": refs.prompts} | numbered("adviser", selection_models)
    answers_key = digest(context.round, sampling, answer_inputs, settings.model_dump(exclude={"judge"}))
    stage_settings = {"collect": settings.model_dump(mode="json"), **sampling}
    inputs = answer_inputs | {"judge": judge.identity}
    spec = StageSpec(context, "collect", stage_settings, inputs, "preferences", COLLECTED)

    batches = context.stored_batches()
    alike = [batch for batch in batches if _differs_only_in_size(batch, spec)]
    largest = max((batch.origin.settings["collect"]["prompts"] for batch in alike), default=0)
    stored = spec.stored_version()
    if stored is None and largest >= settings.prompts:
        stored = alike[-1].ref
    comparisons = [comparison for batch in alike for comparison in load_comparisons(context.registry, batch.ref)]
    given = CollectInput(
        settings=settings,
        reserve=allowance.reserve,
        judge=judge,
        policy=source,
        original=refs.original,
        split=split,
        selection_models=selection_models,
        prompts_needed=settings.prompts - largest,
        voted_prompts=frozenset(comparison.prompt for comparison in comparisons),
        answers_folder=context.work_folder / answers_key[:16],
    )
    in_use = context.collected_votes()
    return CollectRequest(spec, given, stored, [batch.ref for batch in batches if batch.ref not in in_use])


def _differs_only_in_size(batch: Version, spec: StageSpec) -> bool:
    def without_size(settings: dict[str, Any]) -> Any:
        return essentials(settings | {"collect": settings["collect"] | {"prompts": None}}, spec.destination.settings)

    return batch.origin.inputs == spec.inputs and without_size(batch.origin.settings) == without_size(spec.settings)


@dataclass(frozen=True)
class ReviseSpecs:
    """Revising makes two versions."""

    preferences: StageSpec
    demonstrations: StageSpec


def revise_specs(context: RoundContext, prompts: str, policy: str) -> ReviseSpecs:
    recipe = context.recipe
    assert recipe.revise is not None
    settings = {"revise": recipe.revise.model_dump(mode="json"), "template": answers_in_a_template(recipe)}
    settings |= sampling_settings(context)
    inputs = {"policy": policy, "prompts": prompts, "reviser": reviser_identity(recipe.revise, context.setup.catalog)}
    return ReviseSpecs(
        StageSpec(context, "revise answers", settings, inputs, "preferences", REVISED),
        StageSpec(context, "keep the revisions", settings, inputs, "demonstrations", REVISED),
    )

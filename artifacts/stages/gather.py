"""What gathering a round's votes, and withdrawing some of them, are made from."""

from collections.abc import Sequence

from rlhf_core.data.gathering import Part
from rlhf_core.data.settings import Exclusions, PreferenceSource
from rlhf_core.hashing import digest
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.artifacts.context import RoundContext
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.stages.cache_keys import numbered
from rlhf_pipeline.artifacts.stages.data import last_preferences, recipe_file_spec
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import ALL_VOTES, address_of, import_address, load_comparisons, with_withdrawn


def earlier_votes(context: RoundContext) -> str | None:
    """Every vote that the finished rounds gathered, those that they withdrew included."""
    last = last_preferences(context)
    return last and with_withdrawn(context.registry, last)


def gather_spec(context: RoundContext, earlier: str | None, added: Sequence[str]) -> StageSpec:
    inputs = {"earlier": earlier} if earlier else {}
    return StageSpec(context, "gather preferences", {}, inputs | numbered("added", added), "preferences")


def addresses(context: RoundContext, added: Sequence[str]) -> dict[str, str | None]:
    """Where each version's votes are now. A file that was renamed keeps its version, and has its new address here."""
    found = {ref: import_address(context.registry.get(ref)) for ref in added}
    files: list[PreferenceSource] = [one for one in context.recipe.preferences.sources if not is_reference(one.source)]
    for source in reversed(files):  # of two copies, the first is the source
        ref = recipe_file_spec(context, source).stored_version()
        if ref in found:
            found[ref] = address_of(source.source, source.options)
    return found


def parts(context: RoundContext, added: Sequence[str]) -> list[Part]:
    return [Part(load_comparisons(context.registry, ref), at) for ref, at in addresses(context, added).items()]


def exclusions(context: RoundContext) -> Exclusions:
    """The recipe's, and the people whom a lead has excluded on the labelling page."""
    exclude = context.recipe.preferences.exclude
    if not context.workspace.labels.exists():
        return exclude
    by_a_lead = LabelQueue(context.workspace.labels).excluded_by_a_lead(context.name)
    return exclude.model_copy(update={"annotators": (*exclude.annotators, *by_a_lead)})


def withdraw_spec(context: RoundContext, gathered: str, exclude: Exclusions, listed: Sequence[str]) -> StageSpec:
    settings = {"exclude": exclude.model_dump(mode="json"), "listed": digest(sorted(listed))}
    return StageSpec(context, "withdraw votes", settings, {ALL_VOTES: gathered}, "preferences")

"""Gathering a round's votes with those of earlier rounds, and leaving out any that are withdrawn."""

from collections.abc import Sequence
from functools import cache

from rlhf_core.data.records import Comparison
from rlhf_core.data.settings import MLFLOW, DroppedRows, Exclusions, PreferenceSource
from rlhf_core.data.votes import gathering, withdrawal
from rlhf_core.data.votes.gathering import VoteSet
from rlhf_core.data.votes.withdrawal import is_named
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.rounds.outputs import count_votes
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.versions.data import (
    ALL_VOTES,
    address_of,
    import_address,
    load_comparisons,
    with_withdrawn,
)
from rlhf_pipeline.artifacts.versions.vote_sources import forerunners, gathered_imports, whereabouts
from rlhf_pipeline.tasks.imports import file_stage
from rlhf_pipeline.tasks.wiring.cache_keys import in_one_role
from rlhf_pipeline.tasks.wiring.context import RoundContext
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def gather_preferences(context: RoundContext, added: list[str]) -> str | None:
    """The one version that the round learns from: the finished rounds' votes and these, less any withdrawn."""
    last = context.last_preferences()
    earlier = last and with_withdrawn(context.registry, last)
    gathered = _gather(context, earlier, added) if added else earlier
    exclude = _exclusions(context)
    if gathered is None or not (exclude.annotators or exclude.sources):
        return gathered
    return _withdraw(context, gathered, exclude, _places(context, added))


def votes_to_imitate(context: RoundContext, imported: list[str]) -> list[str]:
    """The preferences whose winners `sft.chosen` learns: those of the imports that still count."""
    exclude = _exclusions(context)
    places = _places(context, imported)
    has_a_newer_import = len(set(places)) < len(places)
    leaves_some_out = exclude.annotators or exclude.sources or has_a_newer_import
    counting = gather_preferences(context, imported) if leaves_some_out else None
    return [counting] if counting else imported


def _gather(context: RoundContext, earlier: str | None, added: list[str]) -> str:
    registry = context.registry
    added = [*forerunners(registry, context.name, added, earlier), *added]

    @cache
    def gathered() -> gathering.Gathered:
        known = load_comparisons(registry, earlier) if earlier else []
        parts = _parts(context, added, earlier)
        return gathering.gather(known, parts, whereabouts(registry, context.name, earlier, known, parts))

    def earlier_if_unchanged() -> str | None:
        return None if gathered().changed else earlier

    def work(stage: OpenStage) -> str:
        if earlier:
            stage.reporter.say(f"  The votes in {earlier} stay, unless they are excluded or their file has changed.")
        for note in gathered().notes:
            stage.reporter.say(f"  {note}")
        return stage.publish_comparisons(gathered().comparisons, addresses=_addresses(context, added))

    settings = context.recipe.preferences.model_dump(include={"dropped_rows"}, exclude_defaults=True)
    inputs = ({"earlier": earlier} if earlier else {}) | in_one_role("added", added)
    return Stage(context, "gather preferences", settings, inputs, "preferences").version(work, earlier_if_unchanged)


def _withdraw(context: RoundContext, gathered: str, exclude: Exclusions, listed: Sequence[str]) -> str:
    def work(stage: OpenStage) -> str:
        comparisons = load_comparisons(context.registry, gathered)
        for warning in withdrawal.unmatched_names(comparisons, context.recipe.preferences.exclude):
            stage.reporter.say(f"  {warning}")
        kept = withdrawal.without_withdrawn(comparisons, exclude, listed)
        withdrawn = count_votes(comparisons) - count_votes(kept)
        stage.reporter.say(f"  {withdrawn:,} vote(s) are withdrawn. They stay in {gathered}.")
        return stage.publish_comparisons(kept, withdrawn=withdrawn)

    settings = {"exclude": exclude.model_dump(mode="json"), "listed": digest(sorted(listed))}
    return Stage(context, "withdraw votes", settings, {ALL_VOTES: gathered}, "preferences").version(work)


def _places(context: RoundContext, added: Sequence[str]) -> list[str]:
    """The addresses of those versions that came from a file."""
    return [address for address in _addresses(context, added).values() if address]


def _addresses(context: RoundContext, added: Sequence[str]) -> dict[str, str | None]:
    """Where each version's votes are now. A file that was renamed keeps its version, and has its new address here."""
    found = {ref: import_address(context.registry.get(ref)) for ref in added}
    files: list[PreferenceSource] = [one for one in context.recipe.preferences.sources if not is_reference(one.source)]
    for source in reversed(files):  # of two copies, the first is the source
        ref = file_stage(context, source).stored_version()
        if ref in found:
            found[ref] = address_of(source.source, source.options)
    return found


def _parts(context: RoundContext, added: Sequence[str], earlier: str | None) -> list[VoteSet]:
    """The votes to add. An import that has been gathered is left out once its file has a newer one."""
    registry = context.registry
    at = _addresses(context, added)
    content = {ref: registry.get(ref).origin.inputs.get("file", "") for ref in added}
    newest = {address: content[ref] for ref, address in at.items()}
    gathered = {ref for sources in gathered_imports(registry, earlier) for ref in sources}
    by_people = [batch.ref for batch in context.peoples_batches() if batch.ref in at]

    def comparisons(ref: str) -> list[Comparison]:
        stored = load_comparisons(registry, ref)
        if ref not in by_people[:-1]:
            return stored
        return gathering.without_changed_items(stored, load_comparisons(registry, by_people[-1]))

    return [
        VoteSet(comparisons(ref), address, content[ref], _dropped_rows(context, address))
        for ref, address in at.items()
        if address is None or ref not in gathered or content[ref] == newest[address]
    ]


def _dropped_rows(context: RoundContext, address: str | None) -> DroppedRows | None:
    answers = context.recipe.preferences.dropped_rows
    if address and address.startswith(MLFLOW):
        return "delete"  # its copy keeps old traces, so a vote is lost only by being overridden or deleted
    return next((answers[name] for name in answers if address and is_named(address, name)), None)


def _exclusions(context: RoundContext) -> Exclusions:
    """The recipe's, and the people whom a lead has excluded on the labelling page."""
    exclude = context.recipe.preferences.exclude
    if not context.workspace.labels.exists():
        return exclude
    by_a_lead = LabelQueue(context.workspace.labels).excluded_by_a_lead(context.name)
    return exclude.model_copy(update={"annotators": (*exclude.annotators, *by_a_lead)})

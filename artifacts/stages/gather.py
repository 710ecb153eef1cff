"""What gathering a round's votes, and withdrawing some of them, are made from."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from rlhf_core.data.gathering import Part
from rlhf_core.data.records import Comparison
from rlhf_core.data.renaming import Whereabouts
from rlhf_core.data.settings import DroppedRows, Exclusions, PreferenceSource
from rlhf_core.data.withdrawal import is_named
from rlhf_core.hashing import digest
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.artifacts.context import RoundContext
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.stages.cache_keys import numbered
from rlhf_pipeline.artifacts.stages.data import last_preferences, recipe_file_spec
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import ALL_VOTES, address_of, import_address, load_comparisons, with_withdrawn


def earlier_votes(context: RoundContext) -> str | None:
    """Every vote that the finished rounds gathered, those that they withdrew included."""
    last = last_preferences(context)
    return last and with_withdrawn(context.registry, last)


def forerunners(context: RoundContext, added: Sequence[str], earlier: str | None) -> list[str]:
    """What the same files held when an unfinished round gathered them, oldest first. They may have rolled since."""
    registry = context.registry
    taken = {ref for one in registry.versions(context.name, "preferences") for ref in one.origin.inputs.values()}
    gathered = {ref for sources in _gathered_imports(registry, earlier) for ref in sources}
    found: list[str] = []
    for version in map(registry.get, added):
        if import_address(version) is None or version.ref in gathered:
            continue
        stored = registry.versions(Reference.parse(version.ref).name, "preferences")
        readings = [one.ref for one in stored if one.origin.settings == version.origin.settings]
        older = readings[: readings.index(version.ref)]
        found += reversed(list(takewhile(lambda ref: ref not in gathered, reversed(older))))
    return [ref for ref in dict.fromkeys(found) if ref in taken and ref not in added]


def gather_spec(context: RoundContext, earlier: str | None, added: Sequence[str]) -> StageSpec:
    inputs = {"earlier": earlier} if earlier else {}
    settings = context.recipe.preferences.model_dump(include={"dropped_rows"}, exclude_defaults=True)
    return StageSpec(context, "gather preferences", settings, inputs | numbered("added", added), "preferences")


def addresses(context: RoundContext, added: Sequence[str]) -> dict[str, str | None]:
    """Where each version's votes are now. A file that was renamed keeps its version, and has its new address here."""
    found = {ref: import_address(context.registry.get(ref)) for ref in added}
    files: list[PreferenceSource] = [one for one in context.recipe.preferences.sources if not is_reference(one.source)]
    for source in reversed(files):  # of two copies, the first is the source
        ref = recipe_file_spec(context, source).stored_version()
        if ref in found:
            found[ref] = address_of(source.source, source.options)
    return found


def parts(context: RoundContext, added: Sequence[str], earlier: str | None) -> list[Part]:
    """The votes to add. An import that has been gathered is left out once its file has a newer one."""
    registry = context.registry
    at = addresses(context, added)
    content = {ref: registry.get(ref).origin.inputs.get("file", "") for ref in added}
    newest = {address: content[ref] for ref, address in at.items()}
    gathered = {ref for sources in _gathered_imports(registry, earlier) for ref in sources}
    return [
        Part(load_comparisons(registry, ref), address, content[ref], _dropped_rows(context, address))
        for ref, address in at.items()
        if address is None or ref not in gathered or content[ref] == newest[address]
    ]


def _dropped_rows(context: RoundContext, address: str | None) -> DroppedRows | None:
    answers = context.recipe.preferences.dropped_rows
    return next((answers[name] for name in answers if address and is_named(address, name)), None)


def whereabouts(
    registry: Registry, name: str, earlier: str | None, known: Sequence[Comparison], added: Sequence[Part]
) -> Whereabouts:
    """What has become of the sources of these votes, as far as this machine can see. `earlier` holds the `known`."""
    origins = {origin for comparison in known for vote in comparison.votes for origin in vote.origins}
    origins |= {part.address for part in added if part.address}
    paths = {origin: Path(origin.partition("#")[0]) for origin in origins}
    gone = frozenset(origin for origin, path in paths.items() if path.is_absolute() and not path.exists())
    history = list(_gathered_imports(registry, earlier))

    @cache
    def last_reading(address: str) -> list[Comparison] | None:
        for sources in history:
            versions = [registry.get(ref) for ref in sources if sources[ref] == address]
            if versions:
                newest = [one for one in versions if one.origin.inputs["file"] == versions[-1].origin.inputs["file"]]
                return [comparison for one in newest for comparison in load_comparisons(registry, one.ref)]
        return None

    return Whereabouts(gone, registry.has_exported(name, "preferences"), last_reading)


def _gathered_imports(registry: Registry, ref: str | None) -> Iterator[dict[str, str | None]]:
    """Yield the address of each version that went into these preferences, then into those before them, and so on."""
    while ref and registry.exists(ref):
        origin = registry.get(ref).origin
        added = [one for role, one in origin.inputs.items() if role.startswith("added_") and registry.exists(one)]
        noted = origin.details.get("addresses", {})
        yield {one: noted.get(one) or import_address(registry.get(one)) for one in added}
        ref = origin.inputs.get("earlier")


def exclusions(context: RoundContext) -> Exclusions:
    """The recipe's, and the people whom a lead has excluded on the labelling page."""
    exclude = context.recipe.preferences.exclude
    if not context.workspace.labels.exists():
        return exclude
    by_a_lead = LabelQueue(context.workspace.labels).excluded_by_a_lead(context.name)
    return exclude.model_copy(update={"annotators": (*exclude.annotators, *by_a_lead)})


def leaves_some_out(context: RoundContext, imported: Sequence[str]) -> bool:
    """Whether some votes of these imports may not count: they are excluded, or their file has a newer import."""
    exclude = exclusions(context)
    places = [address for address in addresses(context, imported).values() if address]
    return bool(exclude.annotators or exclude.sources) or len(set(places)) < len(places)


def withdraw_spec(context: RoundContext, gathered: str, exclude: Exclusions, listed: Sequence[str]) -> StageSpec:
    settings = {"exclude": exclude.model_dump(mode="json"), "listed": digest(sorted(listed))}
    return StageSpec(context, "withdraw votes", settings, {ALL_VOTES: gathered}, "preferences")

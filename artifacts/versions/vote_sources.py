"""Where stored votes came from: which readings of which files went into a round's preferences."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from rlhf_core.data.records import Comparison
from rlhf_core.data.votes.gathering import VoteSet
from rlhf_core.data.votes.renaming import Whereabouts
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.data import (
    import_address,
    load_comparisons,
)
from rlhf_pipeline.artifacts.versions.registry import Registry


def forerunners(registry: Registry, name: str, added: Sequence[str], earlier: str | None) -> list[str]:
    """What the same files held when an unfinished round gathered them, oldest first. They may have rolled since."""
    taken = {ref for one in registry.versions(name, "preferences") for ref in one.origin.inputs.values()}
    gathered = {ref for sources in gathered_imports(registry, earlier) for ref in sources}
    found: list[str] = []
    for version in map(registry.get, added):
        if import_address(version) is None or version.ref in gathered:
            continue
        stored = registry.versions(Reference.parse(version.ref).name, "preferences")
        readings = [one.ref for one in stored if one.origin.settings == version.origin.settings]
        older = readings[: readings.index(version.ref)]
        found += reversed(list(takewhile(lambda ref: ref not in gathered, reversed(older))))
    return [ref for ref in dict.fromkeys(found) if ref in taken and ref not in added]


def whereabouts(
    registry: Registry, name: str, earlier: str | None, known: Sequence[Comparison], added: Sequence[VoteSet]
) -> Whereabouts:
    """What has become of the sources of these votes, as far as this machine can see. `earlier` holds the `known`."""
    origins = {origin for comparison in known for vote in comparison.votes for origin in vote.origins}
    origins |= {part.address for part in added if part.address}
    paths = {origin: Path(origin.partition("#")[0]) for origin in origins}
    gone = frozenset(origin for origin, path in paths.items() if path.is_absolute() and not path.exists())
    history = list(gathered_imports(registry, earlier))

    @cache
    def last_reading(address: str) -> list[Comparison] | None:
        for sources in history:
            versions = [registry.get(ref) for ref in sources if sources[ref] == address]
            if versions:
                newest = [one for one in versions if one.origin.inputs["file"] == versions[-1].origin.inputs["file"]]
                return [comparison for one in newest for comparison in load_comparisons(registry, one.ref)]
        return None

    return Whereabouts(gone, registry.has_exported(name, "preferences"), last_reading)


def gathered_imports(registry: Registry, ref: str | None) -> Iterator[dict[str, str | None]]:
    """Yield the address of each version that went into these preferences, then into those before them, and so on."""
    while ref and registry.exists(ref):
        origin = registry.get(ref).origin
        added = [one for role, one in origin.inputs.items() if role.startswith("added_") and registry.exists(one)]
        noted = origin.details.get("addresses", {})
        yield {one: noted.get(one) or import_address(registry.get(one)) for one in added}
        ref = origin.inputs.get("earlier")

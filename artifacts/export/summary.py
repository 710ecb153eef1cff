"""What is stored under a name, and where each version came from, as plain data."""

from dataclasses import asdict
from typing import Any

from rlhf_core.labelling.overview import overviews
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry

# The fields of a round that only the pipeline needs, and users are not shown.
INTERNAL_FIELDS = {"fingerprint", "settings", "test_position", "test_reuses"}


def summarise(workspace: Workspace, name: str) -> dict[str, Any]:
    """Return a recipe's champion, its rounds with their reports' paths, and its promotions by hand, ready for JSON."""
    ledger = Ledger(workspace, name)
    rounds = [entry.model_dump(mode="json", exclude=INTERNAL_FIELDS) for entry in ledger.rounds()]
    for entry in rounds:
        paths = {kind: workspace.report(name, entry["round"], kind) for kind in ("reward", "policy")}
        entry["reports"] = {kind: str(path) for kind, path in paths.items() if path.exists()}
    promotions = [promotion.model_dump() for promotion in ledger.promotions()]
    return {"name": name, "champion": ledger.champion(), "rounds": rounds, "promotions": promotions}


def labelling(workspace: Workspace, name: str) -> list[dict[str, Any]]:
    """Return the counts, as they are now, of each batch that people are labelling, ready for JSON."""
    if not workspace.labels.exists():
        return []
    batches = []
    for overview in overviews(LabelQueue(workspace.labels), name):
        if overview.is_open:
            people = {person.name: person.current_votes for person in overview.people if not person.excluded_by}
            batches.append(asdict(overview.batch) | asdict(overview.progress) | {"people": people})
    return batches


def lineage(registry: Registry, ref: str) -> dict[str, Any]:
    """Return a version and all its ancestors, ready for JSON.

    "ref" is the version's reference, with any alias resolved. "versions" maps it and each ancestor's reference to that
    version's inputs, settings, details, hash and run, nearest ancestors first.
    """
    root = registry.get(ref).ref
    versions: dict[str, Any] = {}
    to_visit = [root]
    while to_visit:
        current = to_visit.pop(0)
        if current in versions or not registry.exists(current):
            continue
        version = registry.get(current)
        origin = version.origin
        versions[current] = {
            "inputs": origin.inputs,
            "settings": origin.settings,
            "details": origin.details,
            "sha256": version.files.sha256,
            "run_id": origin.run_id,
        }
        to_visit += [source for source in origin.inputs.values() if is_reference(source)]
    return {"ref": root, "versions": versions}

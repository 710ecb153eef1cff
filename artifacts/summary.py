"""What is stored under a name, and where each version came from, as plain data."""

from typing import Any

from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.workspace import Workspace

_INTERNAL = {"fingerprint", "defaults", "test_position", "test_reuses"}


def summarise(workspace: Workspace, name: str) -> dict[str, Any]:
    ledger = Ledger(workspace, name)
    rounds = [entry.model_dump(mode="json", exclude=_INTERNAL) for entry in ledger.rounds()]
    for entry in rounds:
        paths = {kind: workspace.report(name, entry["round"], kind) for kind in ("reward", "policy")}
        entry["reports"] = {kind: str(path) for kind, path in paths.items() if path.exists()}
    promotions = [promotion.model_dump() for promotion in ledger.promotions()]
    return {"name": name, "champion": ledger.champion(), "rounds": rounds, "promotions": promotions}


def lineage(registry: Registry, ref: str) -> dict[str, Any]:
    """A version and all its ancestors, each once."""
    versions: dict[str, Any] = {}
    waiting = [root := registry.get(ref).ref]
    while waiting:
        if (current := waiting.pop(0)) not in versions:
            version = registry.get(current)
            origin = version.origin
            versions[current] = {"inputs": origin.inputs, "settings": origin.settings, "details": origin.details}
            versions[current] |= {"sha256": version.files.sha256, "run_id": origin.run_id}
            waiting += filter(is_reference, origin.inputs.values())
    return {"ref": root, "versions": versions}

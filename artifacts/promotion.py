"""Rolling the champion forward or back by hand."""

from rlhf_core.errors import InputError
from rlhf_core.hashing import digest
from rlhf_pipeline.artifacts.lease import exclusive
from rlhf_pipeline.artifacts.ledger import Ledger, Promotion
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.registry import Origin, Registry, Version
from rlhf_pipeline.artifacts.workspace import Workspace

LONGEST_REASON = 500


def promote(workspace: Workspace, ref: str, by: str, reason: str | None) -> Promotion:
    if reason and len(reason) > LONGEST_REASON:
        raise InputError(f"The reason has {len(reason):,} characters. Keep it to {LONGEST_REASON}.")
    registry, name = Registry(workspace), Reference.parse(ref).name.partition("+")[0]
    registry.fetch(version := registry.get(ref, "policy"))  # a damaged policy must not become the champion
    with exclusive(workspace, name):
        ledger = Ledger(workspace, name)
        if Reference.parse(ref).name != name:
            version = _as_own(registry, name, version)
        promotion = Promotion(policy=version.ref, previous=ledger.champion(), by=by, reason=reason)
        if promotion.policy != promotion.previous:
            ledger.record_promotion(promotion)
        ledger.sync_alias()
    return promotion


def _as_own(registry: Registry, name: str, version: Version) -> Version:
    """A sweep's policy becomes a version of the recipe's own, with the same files, so that the alias can name it."""
    key, old = digest("promoted", version.ref), version.origin
    origin = Origin(key, old.settings, old.inputs | {"sweep": version.ref}, old.details, old.run_id)
    return registry.find(name, "policy", key) or registry.publish(name, "policy", version.files, origin)

"""Rolling the champion forward or back by hand."""

from rlhf_core.data.parquet import SPLIT_FILE, read_split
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
            _require_same_footing(registry, ledger, version)
            version = _as_own(registry, name, version)
        promotion = Promotion(policy=version.ref, previous=ledger.champion(), by=by, reason=reason)
        if promotion.policy != promotion.previous:
            ledger.record_promotion(promotion)
        ledger.sync_alias()
    return promotion


def _require_same_footing(registry: Registry, ledger: Ledger, version: Version) -> None:
    """Later rounds measure the champion against the recipe's original, on prompts that it must not have seen."""
    inputs, last = version.origin.inputs, next((entry for entry in reversed(ledger.rounds()) if entry.original), None)
    remedy = "Put the sweep's settings in the recipe, and run its round."
    if last is None or not (last.original and last.prompts) or "original" not in inputs:
        raise InputError(f"{version.ref} can only follow a round of the recipe's own. {remedy}")
    if registry.get(inputs["original"]).files.sha256 != registry.get(last.original).files.sha256:
        raise InputError(f"{version.ref} comes from another model than {last.original}. {remedy}")
    then, now = (
        read_split(registry.fetch(registry.get(ref)) / SPLIT_FILE) for ref in (inputs["prompts"], last.prompts)
    )
    if now.holds_back_training_of(then):
        raise InputError(f"{version.ref} was trained on prompts that {last.prompts} holds back. {remedy}")


def _as_own(registry: Registry, name: str, version: Version) -> Version:
    """A sweep's policy becomes a version of the recipe's own, with the same files, so that the alias can name it."""
    key, old = digest("promoted", version.ref), version.origin
    origin = Origin(key, old.settings, old.inputs | {"sweep": version.ref}, old.details, old.run_id)
    return registry.find(name, "policy", key) or registry.publish(name, "policy", version.files, origin)

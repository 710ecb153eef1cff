"""Rolling the champion forward or back by hand."""

from dataclasses import replace

from rlhf_core.errors import InputError
from rlhf_core.hashing import digest
from rlhf_pipeline.artifacts.lease import exclusive
from rlhf_pipeline.artifacts.ledger import Ledger, Promotion
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.registry import Registry, Version
from rlhf_pipeline.artifacts.stored_data import load_split
from rlhf_pipeline.artifacts.workspace import Workspace

LONGEST_REASON = 500


def promote(workspace: Workspace, ref: str, by: str, reason: str | None) -> Promotion:
    """Make a stored policy its recipe's champion with no test, and record in the ledger who did it and why."""
    if reason and len(reason) > LONGEST_REASON:
        raise InputError(f"The reason has {len(reason):,} characters. Keep it to {LONGEST_REASON}.")
    reference = Reference.parse(ref)
    name = reference.name.partition("+")[0]
    is_from_sweep = reference.name != name  # a sweep's versions are under `NAME+sweep`
    registry = Registry(workspace)
    version = registry.get(ref, "policy")
    registry.fetch(version)  # checks its hash: a damaged policy must not become the champion

    with exclusive(workspace, name):
        ledger = Ledger(workspace, name)
        if is_from_sweep:
            _require_same_original_and_split(registry, ledger, version)
            version = _republish_under(name, registry, version)
        promotion = Promotion(policy=version.ref, previous=ledger.champion(), by=by, reason=reason)
        if promotion.policy != promotion.previous:
            ledger.record_promotion(promotion)
        ledger.sync_alias()
    return promotion


def _require_same_original_and_split(registry: Registry, ledger: Ledger, version: Version) -> None:
    """Raise unless a sweep's policy comes from the recipe's original policy and never trained on its held-back prompts.

    Later rounds measure the champion against that original, on those prompts.
    """
    inputs = version.origin.inputs
    last_round = next((entry for entry in reversed(ledger.rounds()) if entry.original), None)
    remedy = "Put the sweep's settings in the recipe, and run its round."
    if last_round is None or not last_round.original or not last_round.prompts or "original" not in inputs:
        raise InputError(f"{version.ref} can only follow a round of the recipe's own. {remedy}")

    sweep_original = registry.get(inputs["original"])
    recipe_original = registry.get(last_round.original)
    if sweep_original.files.sha256 != recipe_original.files.sha256:
        raise InputError(f"{version.ref} comes from another model than {last_round.original}. {remedy}")

    sweep_split = load_split(registry, inputs["prompts"])
    recipe_split = load_split(registry, last_round.prompts)
    if recipe_split.holds_back_training_of(sweep_split):
        raise InputError(f"{version.ref} was trained on prompts that {last_round.prompts} holds back. {remedy}")


def _republish_under(name: str, registry: Registry, version: Version) -> Version:
    """Return a version of `NAME/policy` with the files of a sweep's policy, so that the champion alias can name it."""
    key = digest("promoted", version.ref)
    existing = registry.find(name, "policy", key)
    if existing:
        return existing
    origin = replace(version.origin, key=key, inputs=version.origin.inputs | {"sweep": version.ref})
    return registry.publish(name, "policy", version.files, origin)

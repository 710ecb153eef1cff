"""The base models that a recipe name has had. Each has an original policy: itself, or its fine-tuned form."""

from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry, Version


def base_version(registry: Registry, policy: str) -> Version:
    """The stored `policy.model` from which a policy descends."""
    version = registry.get(policy)
    for role in ("original", "base"):
        if role in version.origin.inputs:
            version = registry.get(version.origin.inputs[role])
    return version


def have_one_base(registry: Registry, policy: str, other: str) -> bool:
    """Whether two policies descend from the same weights."""
    return policy == other or base_version(registry, policy).files.sha256 == base_version(registry, other).files.sha256


def earlier_bases(workspace: Workspace, name: str) -> list[Version]:
    """The bases of the finished rounds, the newest first."""
    return [base_version(Registry(workspace), original) for original in _originals(Ledger(workspace, name))]


def settled_original(registry: Registry, ledger: Ledger, base: str) -> str | None:
    """The original policy that finished rounds have had on this base. None if the base is new."""
    return next((original for original in _originals(ledger) if have_one_base(registry, original, base)), None)


def _originals(ledger: Ledger) -> list[str]:
    return list(dict.fromkeys(entry.original for entry in reversed(ledger.finished()) if entry.original))

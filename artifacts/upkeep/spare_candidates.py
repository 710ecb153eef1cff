"""Removing the weights of candidates that were never promoted, as `storage.keep_candidates` allows."""

from mlflow.entities.model_registry import ModelVersion

from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.connection import connect, ensure_registered, every_page, files_at
from rlhf_pipeline.artifacts.store.references import SWEEP, Reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import REMOVED_TAG, Registry, Version

SETTING_TAG = "rlhf.keep_candidates"  # on the registered model of a recipe's policies
BUILDS_ON = ("base", "start", "original")  # the roles in which a version's input is a model that it was trained from


def note_keep_candidates(workspace: Workspace, name: str, keep: int | None) -> None:
    """Record the recipe's setting in the store, where `rlhf gc` finds it without the recipe."""
    if keep is None and not Registry(workspace).versions(name, "policy"):
        return
    client = connect(workspace)
    ensure_registered(client, f"{name}.policy")
    client.set_registered_model_tag(f"{name}.policy", SETTING_TAG, "all" if keep is None else str(keep))


def spare_candidates(workspace: Workspace, name: str) -> list[Version]:
    """Return the policies whose weights may go, oldest first.

    They come from finished rounds and their sweeps. One stays if it has been the champion, awaits approval, has an
    alias, has been registered again under another name, or was the start of another model.
    """
    registry = Registry(workspace)
    ledger = Ledger(workspace, name)
    finished = ledger.finished()
    if not finished:
        return []
    client = connect(workspace)
    setting = client.get_registered_model(f"{name}.policy").tags.get(SETTING_TAG, "all")
    if setting == "all":
        return []

    needed = {ledger.champion(), *ledger.former_champions()}
    if waiting := ledger.awaiting_approval():
        needed.add(waiting.policy)
    for version in registry.all_versions():
        needed.update(version.origin.inputs.get(role) for role in BUILDS_ON)

    # People's own versions share the files. They name them by the logged model's id, or by our version's address.
    theirs = [version for version in every_page(client.search_model_versions) if not _is_ours(version)]
    mentions = " ".join(f"{version.source} {version.model_id} " for version in theirs)

    policies = [*registry.versions(name, "policy"), *registry.versions(f"{name}+{SWEEP}", "policy")]
    candidates = []
    for version in sorted(policies, key=lambda policy: policy.origin.details["round"]):
        ref = Reference.parse(version.ref)
        is_candidate = "start" in version.origin.inputs and 1 <= version.origin.details["round"] <= len(finished)
        is_shared = str(version.files.model_id) in mentions or f"models:/{ref.name}.policy/{ref.number} " in mentions
        if is_candidate and not is_shared and version.ref not in needed:
            aliases = client.get_model_version(f"{ref.name}.policy", str(ref.number)).aliases
            if not aliases:
                candidates.append(version)
    return candidates[: max(0, len(candidates) - int(setting))]


def _is_ours(version: ModelVersion) -> bool:
    """Whether a round registered the version. A copy of one has its tags, but names it as its source."""
    return "rlhf.format" in version.tags and not (version.source or "").startswith("models:/")


def weight_files(workspace: Workspace, version: Version) -> dict[str, int]:
    """Return the size of each stored file of a version's weights, by its path."""
    store = files_at(workspace, version.files.location)
    entries = [*store.list_artifacts(), *store.list_artifacts("adapter")]
    return {entry.path: entry.file_size or 0 for entry in entries if entry.path.endswith(".safetensors")}


def remove_weights(workspace: Workspace, version: Version) -> None:
    """Delete a version's weights. It is marked first, so that it is never taken for whole, or for damaged."""
    ref = Reference.parse(version.ref)
    client = connect(workspace)
    client.set_model_version_tag(f"{ref.name}.{ref.kind}", str(ref.number), REMOVED_TAG, "true")
    if version.files.model_id:  # runs find a model to reuse by this tag
        client.set_logged_model_tags(version.files.model_id, {"sha256": "removed"})
    for path in weight_files(workspace, version):
        files_at(workspace, version.files.location).delete_artifacts(path)

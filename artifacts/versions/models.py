"""Finding and pinning a model's files, whether it is named by a reference, a folder or a Hub id."""

import json
from dataclasses import replace
from pathlib import Path

from rlhf_core.errors import InputError, require_format
from rlhf_core.models.storage.adapter_folders import base_of, merge_into_base
from rlhf_core.models.storage.catalog import ImplicitTraining, ModelCatalog, find_on_hub
from rlhf_core.models.storage.source import ModelSource, copy_model
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.references import Reference, is_reference
from rlhf_pipeline.artifacts.versions.merged_copies import merged_copy
from rlhf_pipeline.artifacts.versions.registry import Registry

POINTER_FILE = "hub.json"  # stands in for the files of a stored model that came from the Hub unchanged
POINTER_FORMAT = 1


def resolve_model(registry: Registry, name: str) -> ModelSource:
    """Return where a model's files are, downloading them, or merging its adapter, if need be.

    The identity of a stored model is its reference, with any alias replaced by the version number.
    """
    if not is_reference(name):
        return ModelCatalog().resolve(name)

    kind = Reference.parse(name).kind
    if kind not in ("policy", "reward"):
        raise InputError(f"{name} holds {kind}, and a model is needed here.")
    version = registry.get(name)
    folder = registry.fetch(version)
    base = base_of(folder)
    if base is not None:

        def merge(output: Path) -> None:
            say(f"  Merging the adapter {version.ref} into {base}.")
            merge_into_base(folder, resolve_model(registry, base), output)

        return ModelSource(name, merged_copy(registry.workspace, version.files.sha256, merge), version.ref)
    hub_model = pinned_hub_model(folder, version.ref)
    if hub_model is None:
        return ModelSource(name, folder, version.ref)
    return replace(hub_model, name=name, identity=version.ref, commit=None)


def pinned_hub_model(folder: Path, what: str) -> ModelSource | None:
    """Return the Hub model that a stored folder stands in for, if it does. `what` names the folder in an error."""
    if not (folder / POINTER_FILE).exists():
        return None
    pointer = json.loads((folder / POINTER_FILE).read_text())
    require_format(pointer["format"], POINTER_FORMAT, what)
    return find_on_hub(pointer["model"], pointer["commit"])


def hub_pointer(registry: Registry, identity: str) -> dict[str, str] | None:
    """Return the `model` and the `commit` on the Hub of the model with this identity, if that is where it lies."""
    if not is_reference(identity):
        model, _, commit = identity.partition("@")
        return {"model": model, "commit": commit} if commit else None
    path = registry.fetch(registry.get(identity)) / POINTER_FILE
    if not path.exists():
        return None
    pointer = json.loads(path.read_text())
    return {"model": pointer["model"].partition("@")[0], "commit": pointer["commit"]}


def pin_model(source: ModelSource, folder: Path) -> None:
    """Write into `folder` what is needed to get exactly this model again: its Hub commit, or else its files."""
    if source.commit is None:
        copy_model(source, folder)
    else:
        pointer = {"format": POINTER_FORMAT, "model": source.name, "commit": source.commit}
        (folder / POINTER_FILE).write_text(json.dumps(pointer) + "\n")


class WorkspaceCatalog(ModelCatalog):
    """Knows references such as `demo/policy:2`, besides folders and Hub ids."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def resolve(self, name: str) -> ModelSource:
        return resolve_model(self._registry, name)

    def config_folder(self, name: str) -> Path:
        if not is_reference(name):
            return super().config_folder(name)
        stored = self._registry.fetch(self._registry.get(name))
        return stored if (stored / "config.json").exists() else self.resolve(name).folder

    def implicit_training(self, name: str) -> ImplicitTraining | None:
        """The reference and β of a stored policy that was trained directly on preferences."""
        if not is_reference(name):
            return None
        origin = self._registry.get(name).origin
        optimize = origin.settings.get("optimize")
        if not optimize or "reward" in origin.inputs:
            return None
        loss = optimize.get(optimize["algorithm"], optimize["dpo"])  # one with no section of its own takes DPO's β
        return ImplicitTraining(origin.inputs[optimize["kl"]["reference"]], loss["beta"])

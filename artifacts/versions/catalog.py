"""The models that a workspace stores, for the core's stages to find by reference."""

from pathlib import Path

from rlhf_core.models.storage.catalog import ImplicitTraining, ModelCatalog
from rlhf_core.models.storage.source import ModelSource
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.versions.models import resolve_model
from rlhf_pipeline.artifacts.versions.registry import Registry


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

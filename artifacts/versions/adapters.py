"""Deciding the form in which a model that was trained with LoRA becomes a version.

It stays an adapter if its base is a whole model that will not go away, and that MLflow's loaders can reach: one on the
Hub, or a version in a store on this machine. Otherwise it is merged.
"""

import shutil
from pathlib import Path

from mlflow.utils.uri import is_local_uri

from rlhf_core.models.storage.adapter_folders import as_plain_model, base_of
from rlhf_core.models.storage.adapter_stacking import can_stack, stack_adapters
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.runtime.atomic import remove
from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.versions.models import hub_pointer, resolve_model
from rlhf_pipeline.artifacts.versions.registry import Registry


def form_to_store(registry: Registry, folder: Path, scratch: Path, source: ModelSource | None = None) -> Path:
    """Return the folder to store for the trained model in `folder`: that one, or a new one inside `scratch`.

    `source` is the model that was trained. It is needed only if that may be a folder outside the workspace.
    """
    base = base_of(folder)
    if base is None:
        return folder
    lower = registry.fetch(registry.get(base)) if is_reference(base) else None
    first_base = base_of(lower) if lower else None
    if first_base is None and _is_within_reach(registry, base):
        return folder
    if lower and first_base and can_stack(lower, folder):
        stacked = scratch / ".stacked"
        remove(stacked)
        shutil.copytree(folder, stacked)
        stack_adapters(lower, folder, stacked)
        return stacked
    return as_plain_model(folder, source or resolve_model(registry, base), scratch)


def _is_within_reach(registry: Registry, base: str) -> bool:
    if hub_pointer(registry, base):
        return True
    return is_reference(base) and is_local_uri(registry.get(base).files.location, is_tracking_or_registry_uri=False)

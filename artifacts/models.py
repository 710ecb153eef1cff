"""Finding and copying a model's files, whether it is named by a reference, a folder or a Hub id."""

import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

from rlhf_core.errors import InputError, require_format
from rlhf_core.models.source import MEMBER, ModelSource, find_config, find_model, model_files
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Registry

POINTER_FILE = "hub.json"  # stands in for the files of a stored model that came from the Hub unchanged
POINTER_FORMAT = 1

# A Hub name keeps the commit that it first had, so that it cannot change between the stages of one command.
_find_on_hub = cache(find_model)


def resolve_model(registry: Registry, name: str) -> ModelSource:
    """Return where a model's files are, downloading them if need be.

    The identity of a stored model is its reference, with any alias replaced by the version number.
    """
    if not is_reference(name):
        if Path(name).expanduser().exists():
            return find_model(name)
        return _find_on_hub(name)

    kind = Reference.parse(name).kind
    if kind not in ("policy", "reward"):
        raise InputError(f"{name} holds {kind}, and a model is needed here.")
    version = registry.get(name)
    folder = registry.fetch(version)
    if not (folder / POINTER_FILE).exists():
        return ModelSource(name, folder, version.ref)
    pointer = json.loads((folder / POINTER_FILE).read_text())
    require_format(pointer["format"], POINTER_FORMAT, version.ref)
    hub_model = _find_on_hub(pointer["model"], pointer["commit"])
    return replace(hub_model, name=name, identity=version.ref, commit=None)


def copy_model(source: ModelSource, folder: Path) -> None:
    """Copy the files that make up a model into `folder`."""
    for path in model_files(source.folder):
        copy = folder / path.relative_to(source.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def pin_model(source: ModelSource, folder: Path) -> None:
    """Write into `folder` what is needed to get exactly this model again: its Hub commit, or else its files."""
    if source.commit is None:
        copy_model(source, folder)
    else:
        pointer = {"format": POINTER_FORMAT, "model": source.name, "commit": source.commit}
        (folder / POINTER_FILE).write_text(json.dumps(pointer) + "\n")


def config_folders(registry: Registry, name: str) -> list[Path]:
    """Return the folder with a model's configuration, or one for each ensemble member. A Hub id costs no weights."""
    folder = resolve_model(registry, name).folder if is_reference(name) else find_config(name)
    return sorted(folder.glob(f"{MEMBER}*")) or [folder]

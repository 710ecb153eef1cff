"""Describing a stored model to MLflow, so that its loaders and `mlflow models serve` work with the same weights."""

import json
import os
import platform
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
import yaml
from mlflow.utils.file_utils import local_file_uri_to_path

from rlhf_core.models.storage.adapter_folders import ADAPTER_FOLDER, base_of
from rlhf_core.models.storage.files import model_files
from rlhf_pipeline.artifacts.store.connection import files_at
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.environment import environment_files
from rlhf_pipeline.artifacts.versions.hashing import FLAVOURS_FILE, TOKENIZER_FOLDER
from rlhf_pipeline.artifacts.versions.models import POINTER_FILE, hub_pointer
from rlhf_pipeline.artifacts.versions.registry import Files, Registry

TASKS = {"policy": "text-generation", "reward": "text-classification"}
# MLflow passes on only the parameters that are declared. A value below 0 stands for the model's own.
POLICY_PARAMETERS = [
    {"name": "max_new_tokens", "type": "long", "default": -1, "shape": None},
    {"name": "temperature", "type": "double", "default": -1.0, "shape": None},
    {"name": "seed", "type": "long", "default": 0, "shape": None},
]


def add_flavours(registry: Registry, kind: str, files: Files, folder: Path) -> None:
    """Add MLflow's files to a stored model, of which `folder` is a local copy. They are no part of its hash."""
    loader = {
        "loader_module": "rlhf_pipeline.artifacts.serving",
        "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
        "python_version": platform.python_version(),
    }
    flavours: dict[str, Any] = {"python_function": loader}
    description: dict[str, Any] = {"flavors": flavours, "metadata": {"kind": kind}}
    if kind == "policy":
        outputs = json.dumps([{"type": "string", "required": True}])
        description["signature"] = {"inputs": None, "outputs": outputs, "params": json.dumps(POLICY_PARAMETERS)}

    flavour: dict[str, str] | None
    base = base_of(folder)
    with TemporaryDirectory() as scratch:
        if base is not None:
            description["metadata"]["base"] = _base_for_pyfunc(registry, base)
            flavour = _flavour_of_adapter(registry, kind, base, files, folder, Path(scratch, TOKENIZER_FOLDER))
        elif (folder / POINTER_FILE).exists():
            flavour = _flavour_of_hub_model(kind, json.loads((folder / POINTER_FILE).read_text()))
        else:
            flavour = _flavour_of_folder(folder, Path(scratch, TOKENIZER_FOLDER))
        if flavour:
            common = {"task": TASKS[kind], "components": ["tokenizer"], "tokenizer_type": "AutoTokenizer"}
            flavours["transformers"] = common | flavour | {"transformers_version": transformers.__version__}
        Path(scratch, FLAVOURS_FILE).write_text(yaml.safe_dump(description))
        for name, text in environment_files().items():
            if not (folder / name).exists():
                Path(scratch, name).write_bytes(text.encode())
        patiently(lambda: files_at(registry.workspace, files.location).log_artifacts(scratch))


def _base_for_pyfunc(registry: Registry, base: str) -> dict[str, str]:
    """Where an adapter's base is: its `model` and `commit` on the Hub, or else its `uri` in MLflow."""
    pointer = hub_pointer(registry, base)
    if pointer:
        return pointer
    ref = Reference.parse(base)
    return {"uri": f"models:/{ref.name}.{ref.kind}/{ref.number}"}


def _flavour_of_adapter(
    registry: Registry, kind: str, base: str, files: Files, folder: Path, tokenizer_folder: Path
) -> dict[str, str] | None:
    """Have MLflow load the base, and PEFT put the adapter on it. None for a reward, whose head the base lacks."""
    if kind != "policy":
        return None
    adapter = {"peft_adaptor": ADAPTER_FOLDER}
    pointer = hub_pointer(registry, base)
    if pointer:
        return _flavour_of_hub_model(kind, pointer) | adapter
    flavour = _flavour_of_folder(folder, tokenizer_folder)
    # A relative path still holds after the workspace has been moved.
    weights = os.path.relpath(registry.fetch(registry.get(base)), local_file_uri_to_path(files.location))
    return flavour and flavour | adapter | {"model_binary": weights}


def _flavour_of_hub_model(kind: str, pointer: dict[str, str]) -> dict[str, str]:
    return {
        "pipeline_model_type": "AutoModelForCausalLM" if kind == "policy" else "AutoModelForSequenceClassification",
        "source_model_name": pointer["model"],
        "source_model_revision": pointer["commit"],
        "tokenizer_name": pointer["model"],
        "tokenizer_revision": pointer["commit"],
    }


def _flavour_of_folder(folder: Path, tokenizer_folder: Path) -> dict[str, str] | None:
    """Copy the tokenizer to where MLflow looks for it. None for an ensemble, or a class that transformers lacks."""
    config = folder / "config.json"
    classes = json.loads(config.read_text()).get("architectures") if config.exists() else None
    if not classes or not hasattr(transformers, classes[0]):
        return None
    tokenizer_folder.mkdir(parents=True)
    for path in model_files(folder):
        if ".safetensors" not in path.suffixes:
            shutil.copy(path, tokenizer_folder)
    return {"pipeline_model_type": classes[0], "model_binary": "."}

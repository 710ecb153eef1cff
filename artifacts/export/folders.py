"""Taking a stored version out of the workspace: to a folder, as an adapter alone, or on to the Hub."""

import json
import shutil
from pathlib import Path

import httpx
import httpx2
from huggingface_hub import HfApi

from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_core.models.storage.adapter_folders import ADAPTER_FOLDER, base_of, merge_into_base
from rlhf_core.models.storage.files import ADAPTER_CONFIG
from rlhf_core.models.storage.source import ModelSource, copy_model, note_gate_failures
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.export.card import default_gate_failures, model_card
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.models import hub_pointer, resolve_model
from rlhf_pipeline.artifacts.versions.registry import Registry, Version

ADAPTER_NOTE = (
    "\nThis folder holds only its LoRA adapter. `adapter_config.json` names the model that it goes on top of.\n"
)


def write_version(registry: Registry, version: Version, folder: Path, *, adapter: bool = False) -> None:
    """Write a version's files into a new folder. A model gets a card."""
    stored = registry.fetch(version)
    base = base_of(stored)
    if adapter:
        if base is None:
            raise InputError(f"{version.ref} has no adapter: it is stored as a whole model. Leave out `--adapter`.")
        _write_adapter(registry, stored, base, folder)
    elif base is not None:
        merge_into_base(stored, resolve_model(registry, base), folder)
    elif Reference.parse(version.ref).kind in ("policy", "reward"):
        copy_model(resolve_model(registry, version.ref), folder)
    else:
        shutil.copytree(stored, folder)
        return
    if not adapter:
        rounds = Ledger(registry.workspace, Reference.parse(version.ref).name).rounds()
        for entry in rounds:
            if entry.reward == version.ref and entry.outcome == "gate_refused":
                failures = default_gate_failures(registry.workspace, entry)
                note_gate_failures(folder, failures or ["it missed a limit that its recipe set"])
    card = model_card(registry.workspace, version.ref)
    if adapter:
        card = card.replace("library_name: transformers", "library_name: peft", 1) + ADAPTER_NOTE
    (folder / "README.md").write_text(card, encoding="utf-8")


def add_modelfile(registry: Registry, version: Version, folder: Path) -> None:
    """Make the folder into which a policy has been written one that Ollama takes."""
    from rlhf_core.generation.ollama.modelfile import write_for_ollama  # slow to import
    from rlhf_pipeline.artifacts.versions.served import served_model

    write_for_ollama(
        folder, served_model(registry, version, ModelSource(version.ref, folder, version.ref)), version.ref
    )


def _write_adapter(registry: Registry, stored: Path, base: str, folder: Path) -> None:
    """Write the adapter of a stored version, with its base named where PEFT looks for it."""
    shutil.copytree(stored / ADAPTER_FOLDER, folder)
    pointer = hub_pointer(registry, base)
    if pointer:
        named = {"base_model_name_or_path": pointer["model"], "revision": pointer["commit"]}
    else:
        named = {"base_model_name_or_path": base}
        say(f"The adapter goes on top of {base}, and of no other model. Export that too.")
    config = json.loads((folder / ADAPTER_CONFIG).read_text())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | named, indent=2))


def push_to_hub(folder: Path, repository: str, ref: str, *, public: bool = False) -> str:
    """Upload an exported model, and return its address. Only with `public` may the repository be public."""
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        if not public and not hub.repo_info(address.repo_id).private:
            raise InputError(
                f"{folder} is written, but not uploaded: {repository} is public. Name a private or new repository, or "
                "add `--public` to publish the model."
            )
        hub.upload_folder(repo_id=address.repo_id, folder_path=folder, commit_message=f"Add {ref}")
    except (OSError, ValueError, httpx.HTTPError, httpx2.HTTPError) as error:  # which of the two, its version decides
        raise RlhfError(
            f"{folder} is written, but the Hub did not take it ({brief(error)}). Check the network and "
            "`hf auth login`, and export again to a new folder."
        ) from error
    return str(address)

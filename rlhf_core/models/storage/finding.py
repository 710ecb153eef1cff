"""Finding a model's files, on disk or on the Hugging Face Hub."""

import json
from contextlib import nullcontext
from pathlib import Path

from rlhf_core.errors import InputError, brief
from rlhf_core.models.storage.files import ADAPTER_CONFIG, BASE_FILE, MEMBER, NOTES_FILE
from rlhf_core.models.storage.source import ModelSource, local_identity, read_notes

HUB_FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken")


def find_model(name: str, commit: str | None = None) -> ModelSource:
    """Find the model in the folder `name`, or else download that Hub model and pin it to its commit.

    A Hub id may end in `@REVISION`. A PEFT adapter is merged into its base model, and the result is returned.
    """
    folder = Path(name).expanduser()
    is_local = commit is None and folder.is_dir()
    if not is_local:
        folder = _download(name, commit)
    _require_weights(name, folder / f"{MEMBER}1" if read_notes(folder, "ensemble") else folder, is_local=is_local)
    if is_local:
        source = ModelSource(name, folder, local_identity(folder))
    else:
        commit = folder.name  # the Hub's cache names a snapshot after its commit
        source = ModelSource(name, folder, identity=f"{name.partition('@')[0]}@{commit}", commit=commit)
    if not _is_adapter(folder):
        return source

    from rlhf_core.models.storage.peft_folders import merged_model  # which imports torch

    return merged_model(source, find_model(_base_of_adapter(name, folder)))


def find_config(name: str) -> Path:
    """The folder that holds the model's configuration. No weights are downloaded."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name, None, ("config.json", ADAPTER_CONFIG, NOTES_FILE))
    return find_config(_base_of_adapter(name, folder)) if _is_adapter(folder) else folder


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not any(folder.glob("model*.safetensors"))


def _base_of_adapter(name: str, folder: Path) -> str:
    """The name of the model that a PEFT adapter was trained on. A relative path is also looked for near the adapter."""
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        base = settings["base_model_name_or_path"].strip()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"'{name}' is a PEFT adapter whose {ADAPTER_CONFIG} has no base_model_name_or_path.") from None
    nearby = [parent / base for parent in folder.absolute().parents if (parent / base / "config.json").is_file()]
    if nearby and not Path(base).is_dir():
        base = str(nearby[0])
    is_missing = _looks_like_a_path(base) and not Path(base).expanduser().is_dir()
    if is_missing or Path(base).resolve() == folder.resolve():
        raise InputError(
            f"'{name}' is a PEFT adapter for {base}, where there is no base model. Correct base_model_name_or_path in "
            f"its {ADAPTER_CONFIG}."
        )
    return f"{base}@{settings['revision']}" if settings.get("revision") and not Path(base).is_dir() else base


def _require_weights(name: str, folder: Path, *, is_local: bool) -> None:
    """Raise InputError, with the cause, unless the folder has a configuration and safetensors weights."""
    has_config = (folder / "config.json").is_file() or _is_adapter(folder)
    if has_config and any(folder.glob("*.safetensors")):
        return
    if (folder / BASE_FILE).is_file():
        raise InputError(
            f"'{name}' holds only a LoRA adapter, for the model that its {BASE_FILE} names. Give the version's "
            "reference, or the folder that `rlhf export` writes."
        )
    pickles = [path.name for pattern in ("*model*.bin", "*.pt", "*.pth") for path in folder.glob(pattern)]
    if any(folder.glob("*.gguf")):
        raise InputError(f"'{name}' is in GGUF, which is made for serving. Give the model that it was converted from.")
    if has_config and (pickles or not is_local):
        found = f"keeps its weights in {min(pickles)}" if pickles else "has no safetensors weights on the Hub"
        raise InputError(
            f"'{name}' {found}. Only safetensors are loaded, since a pickle (.bin) can run code. If you trust it, "
            "load it with `from_pretrained` and write a copy with `save_pretrained`."
        )
    missing = "safetensors weights" if has_config else "config.json"
    raise InputError(f"'{name}' lacks {missing}. Save the model with `save_pretrained`.")


def _looks_like_a_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).is_file()


def _download(name: str, commit: str | None, files: tuple[str, ...] = HUB_FILES) -> Path:
    """Download a Hub model's top-level `files` and Python code, unless they are cached. Returns their folder."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    repository, _, revision = name.partition("@")
    if revision and Path(repository).expanduser().is_dir():
        raise InputError(f"{repository} is a folder, and only a model on the Hub has a revision. Remove '{revision}'.")
    if _looks_like_a_path(repository):
        raise InputError(f"There is no model folder at {name}. Give a folder, a Hub id or a reference.")
    try:
        is_cached = try_to_load_from_cache(repository, "config.json")
        with disable_progress_bars() if is_cached else nullcontext():
            folder = snapshot_download(
                repository,
                revision=commit or revision or _present_commit(repository),
                allow_patterns=[*files, "*.py"],
                ignore_patterns="*/*",
            )
            return Path(folder)
    except Exception as error:
        raise InputError(
            f"The model '{name}' is not a folder, and the Hugging Face Hub did not serve it ({brief(error)}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def _present_commit(repository: str) -> str | None:
    """The commit that transformers would load: that of the configuration. A mirror may list a newer one than it holds.

    None if there is no configuration, as for an adapter.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(repository, "config.json")).parent.name
    except EntryNotFoundError:
        return None

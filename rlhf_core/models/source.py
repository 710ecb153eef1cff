"""Finding a model's files, on disk or on the Hugging Face Hub, and identifying exactly which they are."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_core.distributed.remote_code import REMOTE_CODE as REMOTE_CODE
from rlhf_core.distributed.remote_code import remote_code as remote_code
from rlhf_core.errors import InputError, brief, require_format
from rlhf_core.hashing import hash_files

NOTES_FILE = "rlhf.json"
NOTES_FORMAT = 1
MEMBER = "member-"  # an ensemble keeps each of its models in a subfolder: member-1, member-2 and so on
MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken")


@dataclass(frozen=True)
class ModelSource:
    """A model whose files are on this machine."""

    name: str  # as the user wrote it
    folder: Path
    identity: str  # `HUB-ID@COMMIT`, or a hash of the files
    commit: str | None = None  # on the Hub. None for a local folder


def has_custom_code(folder: Path) -> bool:
    """Whether the model or its tokenizer is defined by Python files that come with it."""
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    return any(b'"auto_map"' in path.read_bytes() for path in configs if path.is_file())


def model_files(folder: Path) -> list[Path]:
    """The files that make up the model in `folder`, those of an ensemble's members included."""
    files: list[Path] = []
    for model_folder in [folder, *folder.glob(f"{MEMBER}*")]:
        patterns = list(MODEL_FILES)
        if has_custom_code(model_folder):
            patterns.append("*.py")
        for pattern in patterns:
            files += [path for path in model_folder.glob(pattern) if path.is_file()]
    return sorted(files)


def find_model(name: str, commit: str | None = None) -> ModelSource:
    """Find the model in the folder `name`, or else download that Hub model and pin it to its commit."""
    folder = Path(name).expanduser()
    is_local = commit is None and folder.is_dir()
    if not is_local:
        folder = _download(name, commit)
    first_model = folder / f"{MEMBER}1" if read_notes(folder, "ensemble") else folder
    has_config = (first_model / "config.json").is_file()
    has_weights = any(first_model.glob("*.safetensors"))
    if not has_config or not has_weights:
        raise InputError(f"'{name}' lacks config.json or safetensors weights. Save the model with `save_pretrained`.")
    if is_local:
        return ModelSource(name, folder, f"sha256:{hash_files(folder, model_files(folder))}")
    commit = folder.name  # the Hub's cache names a snapshot after its commit
    return ModelSource(name, folder, identity=f"{name}@{commit}", commit=commit)


def find_config(name: str) -> Path:
    """The folder that holds the model's configuration. No weights are downloaded."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    return _download(name, None, ("config.json", NOTES_FILE))


def _download(name: str, commit: str | None, files: tuple[str, ...] = MODEL_FILES) -> Path:
    """Download a Hub model's top-level `files` and Python code, unless they are cached. Returns their folder."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    looks_like_a_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).is_file()
    if looks_like_a_path:
        raise InputError(f"There is no model folder at {name}. Give a folder, a Hub id or a reference.")
    try:
        is_cached = try_to_load_from_cache(name, "config.json")
        with disable_progress_bars() if is_cached else nullcontext():
            patterns = [*files, "*.py"]
            return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:
        raise InputError(
            f"The model '{name}' is not a folder, and the Hugging Face Hub did not serve it ({brief(error)}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def write_notes(folder: Path, kind: str, notes: dict[str, Any]) -> None:
    """Store beside the weights what a consumer needs to use them as they were trained, under the key `kind`."""
    (folder / NOTES_FILE).write_text(json.dumps({"format": NOTES_FORMAT, kind: notes}, indent=2) + "\n")


def read_notes(folder: Path, kind: str) -> dict[str, Any]:
    """What `write_notes` stored under `kind`, or an empty dictionary."""
    path = folder / NOTES_FILE
    if not path.exists():
        return {}
    notes = json.loads(path.read_text())
    require_format(notes["format"], NOTES_FORMAT, str(path))
    return notes.get(kind, {})

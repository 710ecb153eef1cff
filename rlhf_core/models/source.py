"""Where a model's files are, and exactly which they are."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_core.errors import InputError, brief, require_format
from rlhf_core.hashing import hash_files

NOTES_FILE = "rlhf.json"
NOTES_FORMAT = 1
MEMBER = "member-"  # and a number: the folders of an ensemble
MODEL_FILES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.tiktoken")
REMOTE_CODE = ContextVar("remote_code", default=False)


@contextmanager
def remote_code(*, trusted: bool) -> Iterator[None]:
    """Whether models that load in this block may run the code that comes with them."""
    token = REMOTE_CODE.set(trusted)
    try:
        yield
    finally:
        REMOTE_CODE.reset(token)


def has_own_code(folder: Path) -> bool:
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    return any(b'"auto_map"' in path.read_bytes() for path in configs if path.is_file())


@dataclass(frozen=True)
class ModelSource:
    name: str  # as the user wrote it
    folder: Path
    identity: str  # `HUB-ID@COMMIT`, or a hash of the files
    commit: str | None = None


def model_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for own in [folder, *folder.glob(f"{MEMBER}*")]
        for pattern in [*MODEL_FILES, *["*.py"] * has_own_code(own)]
        for path in own.glob(pattern)
        if path.is_file()
    )


def find_model(name: str, commit: str | None = None) -> ModelSource:
    """A local folder, or a Hub model, downloaded and pinned to its commit."""
    folder = Path(name).expanduser()
    local = commit is None and folder.is_dir()
    if not local:
        folder = _download(name, commit)
    first = folder / f"{MEMBER}1" if read_notes(folder, "ensemble") else folder
    if not (first / "config.json").is_file() or not any(first.glob("*.safetensors")):
        raise InputError(f"'{name}' lacks config.json or safetensors weights. Save the model with `save_pretrained`.")
    if local:
        return ModelSource(name, folder, f"sha256:{hash_files(folder, model_files(folder))}")
    return ModelSource(name, folder, f"{name}@{folder.name}", folder.name)


def find_config(name: str) -> Path:
    """The model's folder, for which no weights are downloaded."""
    return (
        folder if (folder := Path(name).expanduser()).is_dir() else _download(name, None, ("config.json", NOTES_FILE))
    )


def _download(name: str, commit: str | None, files: tuple[str, ...] = MODEL_FILES) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars

    if name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).is_file():
        raise InputError(f"There is no model folder at {name}. Give a folder, a Hub id or a reference.")
    try:
        with disable_progress_bars() if try_to_load_from_cache(name, "config.json") else nullcontext():
            patterns = [*files, "*.py"]
            return Path(snapshot_download(name, revision=commit, allow_patterns=patterns, ignore_patterns="*/*"))
    except Exception as error:
        raise InputError(
            f"The model '{name}' is not a folder, and the Hugging Face Hub did not serve it ({brief(error)}). "
            "Check the name and the network; a gated model needs `hf auth login`."
        ) from error


def write_notes(folder: Path, kind: str, notes: dict[str, Any]) -> None:
    """Store beside the weights what a consumer needs to use them as they were trained."""
    (folder / NOTES_FILE).write_text(json.dumps({"format": NOTES_FORMAT, kind: notes}, indent=2) + "\n")


def read_notes(folder: Path, kind: str) -> dict[str, Any]:
    path = folder / NOTES_FILE
    if not path.exists():
        return {}
    notes = json.loads(path.read_text())
    require_format(notes["format"], NOTES_FORMAT, str(path))
    return notes.get(kind, {})

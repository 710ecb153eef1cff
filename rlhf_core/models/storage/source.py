"""A model whose files have been found, with an identity that says exactly which they are."""

from dataclasses import dataclass
from pathlib import Path

from rlhf_core.models.storage.files import model_files
from rlhf_core.runtime.hashing import hash_files


@dataclass(frozen=True)
class ModelSource:
    """A model whose files are on this machine."""

    name: str  # as the user wrote it
    folder: Path
    identity: str  # `HUB-ID@COMMIT`, or a hash of the files
    commit: str | None = None  # on the Hub. None for a local folder


def local_identity(folder: Path) -> str:
    """The identity of the model in a folder, which no other file beside it changes."""
    return f"sha256:{hash_files(folder, model_files(folder))}"

"""A model's folder: its identity, and its notes, which say how it was trained and so how it is to be used."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlhf_core.errors import require_format
from rlhf_core.migrations import upgrade_notes
from rlhf_core.models.storage.files import NOTES_FILE, model_files
from rlhf_core.runtime.hashing import hash_files

NOTES_FORMAT = 4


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


def write_notes(folder: Path, kind: str, notes: dict[str, Any]) -> None:
    """Store beside the weights what a consumer needs to use them as they were trained, under the key `kind`."""
    (folder / NOTES_FILE).write_text(json.dumps({"format": NOTES_FORMAT, kind: notes}, indent=2) + "\n")


def note_gate_failures(folder: Path, failures: Sequence[str]) -> None:
    """Add to a reward model's notes why the gate refused it, so that it is refused wherever its folder goes."""
    if failures:
        notes = {kind: read_notes(folder, kind) for kind in ("reward", "ensemble") if read_notes(folder, kind)}
        content = {"format": NOTES_FORMAT, **notes, "gate": {"failures": list(failures)}}
        (folder / NOTES_FILE).write_text(json.dumps(content, indent=2) + "\n")


def read_notes(folder: Path, kind: str) -> dict[str, Any]:
    """What `write_notes` stored under `kind`, or an empty dictionary."""
    path = folder / NOTES_FILE
    if not path.exists():
        return {}
    notes = json.loads(path.read_text())
    require_format(notes["format"], NOTES_FORMAT, str(path))
    upgrade_notes(notes)
    return notes.get(kind, {})


def copy_model(source: ModelSource, folder: Path) -> None:
    """Copy the weights, configuration and tokenizer into `folder`, and nothing else that lies beside them."""
    for path in model_files(source.folder):
        copy = folder / path.relative_to(source.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)

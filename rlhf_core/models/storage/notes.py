"""A model's notes: what is stored beside its weights, so that it is used as it was trained."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf_core.errors import require_format
from rlhf_core.migrations import upgrade_notes
from rlhf_core.models.storage.files import NOTES_FILE

NOTES_FORMAT = 3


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

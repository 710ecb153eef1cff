"""Copying a model's files."""

import shutil
from pathlib import Path

from rlhf_core.models.storage.files import model_files
from rlhf_core.models.storage.source import ModelSource


def copy_model(source: ModelSource, folder: Path) -> None:
    """Copy the weights, configuration and tokenizer into `folder`, and nothing else that lies beside them."""
    for path in model_files(source.folder):
        copy = folder / path.relative_to(source.folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)

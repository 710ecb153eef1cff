"""The hash of a stored version's folder."""

from pathlib import Path

from rlhf_core.runtime.hashing import hash_files

# What MLflow's loaders need beside a model's own files.
FLAVOURS_FILE = "MLmodel"
TOKENIZER_FOLDER = "components/tokenizer"


def hash_version(folder: Path) -> str:
    """Return one SHA-256 over a version's files, without those that only describe it to MLflow."""
    for_mlflow = (folder / FLAVOURS_FILE, folder / TOKENIZER_FOLDER)
    own = [path for path in folder.rglob("*") if path.is_file() and not any(map(path.is_relative_to, for_mlflow))]
    return hash_files(folder, own)

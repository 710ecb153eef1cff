"""The hash of a version's files, which leaves out those that only describe it to MLflow."""

import time
from functools import cache
from pathlib import Path

from rlhf_core.runtime.hashing import hash_files

# What MLflow's loaders need beside a model's own files.
FLAVOURS_FILE = "MLmodel"
TOKENIZER_FOLDER = "components/tokenizer"
# Those of its environment start with this line. A version of format 1 or 2 may hold a `requirements.txt` of its own.
ENVIRONMENT_FILES = ("requirements.txt", "python_env.yaml", "conda.yaml")
ENVIRONMENT_HEADING = "# What MLflow needs to load this model of rlhf-pipeline.\n"
SECONDS_TO_SETTLE = 2  # a file that changed more recently than this could change again and keep its timestamp


def hash_version(folder: Path) -> str:
    """Return one SHA-256 over a version's files, without those that only describe it to MLflow."""
    environment = [folder / name for name in ENVIRONMENT_FILES]
    for_mlflow = [folder / FLAVOURS_FILE, folder / TOKENIZER_FOLDER, *filter(is_environment_file, environment)]
    own = [path for path in folder.rglob("*") if path.is_file() and not any(map(path.is_relative_to, for_mlflow))]
    return hash_files(folder, own)


def is_environment_file(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(ENVIRONMENT_HEADING.encode())


def cached_version_hash(folder: Path) -> str:
    """Return `hash_version`. A process reads the files again only if one of them has been touched."""
    stats = {path: path.stat() for path in sorted(folder.rglob("*"))}
    if any(time.time() - stat.st_ctime < SECONDS_TO_SETTLE for stat in stats.values()):
        return hash_version(folder)
    file_states = tuple((path, stat.st_ino, stat.st_size, stat.st_ctime_ns) for path, stat in stats.items())
    return _hash_in_state(folder, file_states)


@cache
def _hash_in_state(folder: Path, file_states: object) -> str:
    """Hash a folder. `file_states` is here only to be part of the cache's key."""
    return hash_version(folder)

"""Content hashes, and the seeds derived from them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np


def digest(*parts: object) -> str:
    """Return the SHA-256, in hexadecimal, of JSON-serialisable values. The order of keys does not matter."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(folder: Path, paths: Iterable[Path]) -> str:
    """Return one SHA-256 over the files' contents and their names within the folder."""
    return digest({path.relative_to(folder).as_posix(): hash_file(path) for path in paths})


def hash_folder(folder: Path) -> str:
    """Return one SHA-256 over the names and contents of all the files in a folder and below."""
    return hash_files(folder, filter(Path.is_file, folder.rglob("*")))


def derive_seed(*parts: object) -> int:
    """Return a 60-bit seed that depends only on `parts`, which name its purpose.

    All randomness is derived from where it is used (seed, round, step…), so there is no random state to
    save, and a resumed run draws what an unbroken one would.
    """
    return int(digest(*parts)[:15], 16)


def generator(*parts: object) -> np.random.Generator:
    """Return a NumPy random generator that is seeded with `derive_seed(*parts)`."""
    return np.random.default_rng(derive_seed(*parts))

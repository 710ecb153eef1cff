"""Rows from a file, a folder or a Hub data set."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, cast

from rlhf_core.data.decoding import bounded_lines, open_text
from rlhf_core.data.json_rows import json_rows
from rlhf_core.data.rows import BadSource, IsHeader, PlacedRows
from rlhf_core.data.settings import PreferenceSource, PromptSettings, Source
from rlhf_core.data.tables import csv_rows
from rlhf_core.errors import InputError, brief
from rlhf_core.hashing import digest, hash_file

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt")
# These have no `train`, and their published scores are on the split named here.
BENCHMARK_SPLITS = {"allenai/reward-bench": "filtered", "allenai/reward-bench-2": "test"}


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_remote(settings: Source) -> bool:
    path = Path(settings.source)
    return (
        bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", settings.source))
        and _suffix(path) not in SUFFIXES
        and not path.exists()
    )


def source_files(path: Path) -> list[Path]:
    """A file, or the data files in a folder and below, apart from hidden ones and spreadsheets' lock files."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path; in a recipe, it is relative to the recipe.")
    if not path.is_dir():
        if _suffix(path) not in SUFFIXES:
            raise InputError(f"{path} is of no known type. Save it as one of {', '.join(SUFFIXES)}.")
        return [path]
    visible = (p for p in path.rglob("*") if not any(part[0] in ".~" for part in p.relative_to(path).parts))
    if not (files := sorted(p for p in visible if p.is_file() and _suffix(p) in SUFFIXES)):
        raise InputError(f"The folder {path} has no data files. Their names must end in one of {', '.join(SUFFIXES)}.")
    return files


def require_source(settings: Source) -> None:
    if not _is_remote(settings):
        source_files(Path(settings.source))


def source_identity(settings: Source) -> str:
    if _is_remote(settings):
        return f"{settings.source}@sha256:{digest([digest(repr(row)) for _, row in _hub_rows(settings)])}"
    hashes = [hash_file(path) for path in source_files(Path(settings.source))]
    return f"sha256:{hashes[0] if len(hashes) == 1 else digest(hashes)}"


def reading_identity(settings: Source) -> str:
    """Its content, and the options that decide what is read from it."""
    known = {*PreferenceSource.model_fields, *PromptSettings.model_fields} - {"source"}
    options = settings.model_dump(mode="json", include=known, exclude_defaults=True)
    return source_identity(settings) + (f" ({digest(options)[:8]})" if options else "")


def source_rows(settings: Source, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    """`is_header` tells a table's header from the titles above it."""
    if _is_remote(settings):
        yield from _hub_rows(settings)
        return
    root = Path(settings.source)
    for path in source_files(root):
        prefix = f"{path.relative_to(root)}, " if root.is_dir() else ""
        try:
            for place, row in _file_rows(path, settings, is_header, note):
                yield prefix + place, row
        except BadSource as error:
            raise InputError(f"{path}: {error}") from None
        except (OSError, EOFError, ValueError, KeyError, SyntaxError, zlib.error, zipfile.BadZipFile) as error:
            raise InputError(f"{path} cannot be read ({brief(error)}). Repair it or export it again.") from error


def _file_rows(path: Path, settings: Source, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    suffix = _suffix(path)
    with path.open("rb") as stored:
        compressed = stored.read(2) == b"\x1f\x8b"
        stored.seek(0)
        raw = cast(BinaryIO, gzip.GzipFile(fileobj=stored) if compressed else stored)
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            yield from _numbered(row for batch in pq.ParquetFile(raw).iter_batches(1024) for row in batch.to_pylist())
        elif suffix == ".xlsx":
            from rlhf_core.data.workbooks import sheet_rows

            yield from sheet_rows(raw, settings.sheet, is_header, note)
        else:
            with open_text(raw, settings.encoding, note) as text:
                if suffix in (".json", ".jsonl", ".ndjson"):
                    yield from json_rows(text, one_per_line=suffix != ".json")
                elif suffix != ".txt" or (is_header((first := text.readline(4096)).split("\t")) and "\t" in first):
                    yield from csv_rows(text, is_header, note)  # spreadsheets save "Unicode text" as a .txt table
                else:
                    text.seek(0)
                    lines = enumerate(bounded_lines(text), 1)
                    yield from ((f"line {number}", line.rstrip("\r\n")) for number, line in lines if line.strip())


def _hub_rows(settings: Source) -> PlacedRows:
    import datasets

    split = BENCHMARK_SPLITS.get(settings.source, "train") if settings.split == "train" else settings.split
    try:
        return _numbered(datasets.load_dataset(settings.source, settings.subset, split=split))
    except Exception as error:
        raise InputError(
            f"'{settings.source}' is not a file, and could not be loaded as a Hub data set ({brief(error)}). "
            "Check the name, `subset` and `split`."
        ) from error


def _numbered(rows: Iterable[object]) -> PlacedRows:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))

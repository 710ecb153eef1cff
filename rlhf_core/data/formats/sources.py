"""Finds a source's files and reads their rows. A source is a file, a folder of files or a Hub data set."""

import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import chardet

from rlhf_core.data.formats.json_rows import json_rows
from rlhf_core.data.formats.tables import csv_rows
from rlhf_core.data.rows import BadSource, IsHeader, PlacedRows, bounded_lines, numbered
from rlhf_core.data.settings import PreferenceSource, PromptSettings, Source
from rlhf_core.errors import InputError, brief
from rlhf_core.runtime.hashing import digest, hash_file

READER_VERSION = 3  # raise it when a file may read differently, so that no stored reading of it is used again
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt")
# These data sets have no `train` split, and their published scores are on the split named here.
BENCHMARK_SPLITS = {"allenai/reward-bench": "filtered", "allenai/reward-bench-2": "test"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_GZIP_START = b"\x1f\x8b"
# A gzipped file may unpack to this many times its size, or to this many bytes if that is more.
MAX_COMPRESSION_RATIO = 200
ALWAYS_UNPACKED_BYTES = 2**26
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice|changelog|dataset_infos?|dataset_dict)\b.*", re.IGNORECASE)
# What the libraries for gzip, Parquet and workbooks raise on a damaged file.
_DAMAGED_FILE_ERRORS = (OSError, EOFError, ValueError, KeyError, SyntaxError, zlib.error, zipfile.BadZipFile)
_BYTES_EXAMINED = 2**24
# Those in which Excel and Notepad save. Left to choose among all that it knows, chardet takes Windows-1252 text with
# few accents for another Latin code page, and some of its letters change.
_ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32".split()
_ENCODINGS += "cp1252 cp1251 cp1253 cp1255 cp1256 cp874 gb18030 big5 cp932 cp949".split()


def is_data_file(name: str) -> bool:
    """Return whether a name ends as that of a file of rows does."""
    return _suffix(Path(name)) in SUFFIXES


def _suffix(path: Path) -> str:
    """Return a file's suffix in lower case, looking past any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _is_hub_name(source: str) -> bool:
    """Return whether a source looks like `owner/name`, and is neither on disk nor named like a data file."""
    path = Path(source)
    return bool(_HUB_NAME.fullmatch(source)) and _suffix(path) not in SUFFIXES and not path.exists()


def source_files(path: Path) -> list[Path]:
    """Return the file at a path, or the data files in a folder and below. Raise `InputError` if there are none."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path; in a recipe, it is relative to the recipe.")
    if not path.is_dir():
        if _suffix(path) not in SUFFIXES:
            raise InputError(f"{path} is of no known type. Save it as one of {', '.join(SUFFIXES)}.")
        return [path]
    files = sorted(file for file in _visible_entries(path) if _is_data_file(file))
    if not files:
        raise InputError(
            f"The folder {path} has no data files. Their names must end in one of {', '.join(SUFFIXES)}. "
            f"{_skipped_files_note(path)}".strip()
        )
    return files


def _visible_entries(folder: Path) -> list[Path]:
    """Return all in a folder and below that is not hidden. Spreadsheet programs' lock files start with a tilde."""
    entries = folder.rglob("*")
    return [path for path in entries if not any(part.startswith((".", "~")) for part in path.relative_to(folder).parts)]


def _is_data_file(file: Path) -> bool:
    return file.is_file() and _suffix(file) in SUFFIXES and not _ABOUT_THE_DATA.fullmatch(file.name)


def _skipped_files_note(folder: Path) -> str:
    """Return a sentence that names each file and each link in a folder that is not read, or else ""."""
    entries = [path for path in _visible_entries(folder) if path.is_symlink() or not path.is_dir()]
    skipped = sorted(str(path.relative_to(folder)) for path in entries if not _is_data_file(path))
    if not skipped:
        return ""
    return f"Not read, being of another type, notes on the data or links to folders: {', '.join(skipped)}."


def require_source(settings: Source) -> None:
    """Raise `InputError` if a local source has no data file. A Hub data set is not looked up."""
    if not _is_hub_name(settings.source) and settings.experiment is None:
        source_files(Path(settings.source))


def require_copy(settings: Source) -> Path:
    """Return the file with the traces of an `mlflow:` source. Raise `InputError` where none is made."""
    if settings.traces_file is None:
        raise InputError(
            f"{settings.source} can be read by `rlhf data check` and `rlhf data import`, and as a recipe's `prompts`, "
            "`preferences.sources` or `sft.sources`. Here, give a file or the table of `mlflow.search_traces`."
        )
    return settings.traces_file


def source_identity(settings: Source) -> str:
    """Return a hash of a source's content: of its files' bytes, or of a Hub data set's rows."""
    if settings.experiment:
        return f"sha256:{hash_file(require_copy(settings))}"
    answers = getattr(settings, "answers", None)
    if answers:
        parts = [
            source_identity(settings.model_copy(update={"answers": None})),
            source_identity(Source(source=answers)),
        ]
        return f"sha256:{digest(parts)}"
    if _is_hub_name(settings.source):
        row_hashes = [digest(repr(row)) for _, row in _hub_rows(settings)]
        return f"{settings.source}@sha256:{digest(row_hashes)}"
    hashes = [hash_file(path) for path in source_files(Path(settings.source))]
    return f"sha256:{hashes[0] if len(hashes) == 1 else digest(hashes)}"


def reading_identity(settings: Source) -> str:
    """Return `source_identity`, followed by a hash of any options that decide what is read from the source."""
    option_names = {*PreferenceSource.model_fields, *PromptSettings.model_fields} - {"source", "answers"}
    options = settings.model_dump(mode="json", include=option_names, exclude_defaults=True)
    identity = source_identity(settings)
    return f"{identity} ({digest(options)[:8]})" if options else identity


def source_rows(
    settings: Source, is_header: IsHeader, note: Callable[[str], None], on_file: Callable[[Path], None] | None = None
) -> PlacedRows:
    """Yield every row of a source, with its place. A file that cannot be read raises `InputError`.

    `is_header` tells a table's header from the titles above it, and `note` is called with what had to be assumed.
    `on_file` is called before the rows of each file in a folder, with its path from there.
    """
    if settings.experiment:  # it has traces, and no rows
        require_copy(settings)
        return
    if _is_hub_name(settings.source):
        yield from _hub_rows(settings)
        return
    root = Path(settings.source)
    skipped_files = _skipped_files_note(root) if root.is_dir() else ""
    if skipped_files:
        note(skipped_files)
    for path in _without_copies(source_files(root), note):
        file_prefix = f"{path.relative_to(root)}, " if root.is_dir() else ""
        if on_file and root.is_dir():
            on_file(path.relative_to(root))
        try:
            for place, row in _file_rows(path, settings, is_header, note):
                yield file_prefix + place, row
        except BadSource as error:
            raise InputError(f"{path}: {error}") from None
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 30) : error.start].decode(error.encoding, "ignore")
            raise InputError(
                f"{path} is damaged, or is not in {error.encoding}: after {near!r} it has bytes that are not text. "
                "Repair it or export it again, or name its encoding with `--encoding` (in a recipe, `encoding`)."
            ) from None
        except _DAMAGED_FILE_ERRORS as error:
            raise InputError(f"{path} cannot be read ({brief(error)}). Repair it or export it again.") from error


def _without_copies(files: list[Path], note: Callable[[str], None]) -> list[Path]:
    """Return the first of each set of files that have the same bytes."""
    if len(files) == 1:
        return files
    first_by_hash: dict[str, Path] = {}
    for path in files:
        first = first_by_hash.setdefault(hash_file(path), path)
        if first != path:
            note(f"{path} is not read, being a copy of {first}.")
    return list(first_by_hash.values())


def _file_rows(path: Path, settings: Source, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    """Yield the rows of one file, which may be gzipped, with the reader that its suffix calls for."""
    suffix = _suffix(path)
    with path.open("rb") as stored:
        is_gzipped = stored.read(len(_GZIP_START)) == _GZIP_START
        stored.seek(0)
        raw = cast(BinaryIO, gzip.GzipFile(fileobj=stored) if is_gzipped else stored)
        if is_gzipped:
            _require_modest_unpacking(raw, path.stat().st_size)
        if suffix == ".parquet":
            yield from _parquet_rows(raw)
        elif suffix == ".xlsx":
            from rlhf_core.data.formats.workbooks import sheet_rows  # openpyxl is slow to import

            yield from sheet_rows(raw, settings.sheet, is_header, note)
        else:
            with _open_text(raw, settings.encoding, note) as text:
                yield from _text_rows(text, suffix, is_header, note)


def _require_modest_unpacking(unpacked: BinaryIO, packed_bytes: int) -> None:
    """Raise `BadSource` if a gzipped file unpacks to far more than real data does."""
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_COMPRESSION_RATIO * packed_bytes)
    unpacked.seek(limit)
    if unpacked.read(1):
        raise BadSource(
            f"it unpacks to over {MAX_COMPRESSION_RATIO} times its size. If that is right, unpack it first."
        )
    unpacked.seek(0)


def _parquet_rows(raw: BinaryIO) -> PlacedRows:
    import pyarrow.parquet as pq  # slow to import

    batches = pq.ParquetFile(raw).iter_batches(1024)
    return numbered(row for batch in batches for row in batch.to_pylist())


def _open_text(raw: BinaryIO, encoding: str | None, note: Callable[[str], None]) -> TextIO:
    """Open a binary file as text, in the given encoding or the one that chardet detects. A bad byte then raises."""
    if encoding is None:
        sample = raw.read(_BYTES_EXAMINED + 1)  # the extra byte tells chardet that it may end within a character
        options = {"include_encodings": _ENCODINGS, "no_match_encoding": "utf-8", "compat_names": False}
        encoding = chardet.detect(sample, max_bytes=_BYTES_EXAMINED, **options)["encoding"] or "utf-8"  # type: ignore[arg-type]
        if not encoding.startswith("utf") and _is_mostly_utf8(sample):
            encoding = "utf-8"  # so that it is refused at its damage: chardet would garble every accent in it
        if not encoding.startswith("utf"):
            note(f"It is not UTF-8, and was read as {encoding}. If its text looks wrong, give `--encoding`.")
    raw.seek(0)
    return io.TextIOWrapper(raw, "utf-8-sig" if encoding in ("utf-8", "utf8") else encoding, newline="")


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _text_rows(text: TextIO, suffix: str, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    if suffix in (".json", ".jsonl", ".ndjson"):
        return json_rows(text, one_per_line=suffix != ".json")
    if suffix == ".txt" and not _starts_with_header(text, is_header):
        return _plain_lines(text)
    return csv_rows(text, is_header, note)


def _starts_with_header(text: TextIO, is_header: IsHeader) -> bool:
    """Return whether a `.txt` file is a table with tabs, which is how spreadsheets save "Unicode text"."""
    first_line = text.readline(4096)
    text.seek(0)
    return "\t" in first_line and is_header(first_line.split("\t"))


def _plain_lines(text: TextIO) -> PlacedRows:
    for number, line in enumerate(bounded_lines(text), 1):
        if line.strip():
            yield f"line {number}", line.rstrip("\r\n")


def _hub_rows(settings: Source) -> PlacedRows:
    import datasets  # slow to import

    split = settings.split
    if split == "train":
        split = BENCHMARK_SPLITS.get(settings.source, "train")
    try:
        dataset = datasets.load_dataset(settings.source, settings.subset, data_dir=settings.data_dir, split=split)
    except Exception as error:
        raise InputError(
            f"'{settings.source}' is not a file, and could not be loaded as a Hub data set ({brief(error)}). "
            "Check the name, `subset`, `data_dir` and `split`."
        ) from error
    return numbered(dataset)

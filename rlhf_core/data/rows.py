"""Rows from a file or a Hub data set, whatever they mean."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TextIO, TypeVar

from rlhf_core.data.records import Row
from rlhf_core.errors import InputError, brief

T = TypeVar("T")
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
MAX_CELL_CHARACTERS = 2**26


class BadRow(ValueError):
    """Why one row cannot be used."""


@dataclass(frozen=True)
class Skipped:
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass(frozen=True)
class Reading(Generic[T]):
    source: str
    records: list[T]
    skipped: list[Skipped]

    def describe_skipped(self) -> str:
        more = f"; and {len(self.skipped) - 5} more" if len(self.skipped) > 5 else ""
        return f"{self.source}: left out {len(self.skipped)} row(s): {'; '.join(map(str, self.skipped[:5]))}{more}"


Placed = Iterator[tuple[str, object]]  # where a row is, and the row or a BadRow


def parse_rows(source: str, rows: Placed, parse: Callable[[Any], T]) -> Reading[T]:
    """Every row becomes a record or is counted with its place and reason."""
    records, skipped = [], []
    for place, row in rows:
        try:
            if isinstance(row, BadRow):
                raise row
            records.append(parse(row))
        except BadRow as problem:
            skipped.append(Skipped(place, str(problem)))
    if not records:
        cause = f"Of {len(skipped)} row(s), the first is {skipped[0]}." if skipped else "It is empty."
        raise InputError(f"{source} has no usable rows. {cause}")
    return Reading(source, records, skipped)


def take_column(row: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of these columns that has a value, ignoring case and outer spaces."""
    for name in names:
        for key in row:
            if key.strip().lower() == name.strip().lower() and row[key] is not None:
                return row.pop(key)
    return None


def as_columns(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise BadRow("it is not an object with named fields")
    return dict(row)


def plain_values(row: Row) -> Row:
    """The columns as they will read after storage."""
    return json.loads(json.dumps(row, default=str)) if row else {}


def is_hub_id(source: str) -> bool:
    looks_like_file = source.lower().removesuffix(".gz").endswith(SUFFIXES)
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)) and not looks_like_file


def hub_rows(name: str, subset: str | None, split: str) -> Placed:
    import datasets

    try:
        rows = datasets.load_dataset(name, subset, split=split)
    except Exception as error:
        raise InputError(
            f"'{name}' is not a file, and could not be loaded as a Hub data set ({brief(error)}). "
            "Check the name, `prompts.subset` and `prompts.split`."
        ) from error
    return _numbered(rows)


def require_file(path: Path) -> Path:
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Give a file's path; in a recipe, it is relative to the recipe.")
    return path


def file_rows(path: Path) -> Placed:
    require_file(path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is of no known type. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix == ".parquet":
            import pyarrow.parquet as pq

            yield from _numbered(row for batch in pq.ParquetFile(path).iter_batches() for row in batch.to_pylist())
            return
        with _open_text(path) as file:
            if suffix == ".txt":
                yield from ((f"line {n}", line.rstrip("\r\n")) for n, line in enumerate(file, 1) if line.strip())
            elif suffix in (".csv", ".tsv"):
                yield from _table_rows(file)
            else:
                yield from _json_rows(file)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({brief(error)}). Save it as UTF-8.") from error
    except (OSError, EOFError, ValueError, RecursionError, csv.Error, zlib.error) as error:
        raise InputError(f"{path} cannot be read ({brief(error)}). Repair it or export it again.") from error


def _numbered(rows: Any) -> Placed:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _open_text(path: Path) -> TextIO:
    raw = gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb")
    wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    raw.seek(0)
    return io.TextIOWrapper(raw, encoding="utf-16" if wide else "utf-8-sig", newline="")


def _json_rows(file: TextIO) -> Placed:
    """One array, or a value on each line: people name both `.json` and `.jsonl`."""
    first = next((line.strip() for line in file if line.strip()), "")
    file.seek(0)
    if first.startswith("[") or first == "{":
        try:
            whole = json.load(file)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data" or error.lineno < 2 or first in ("{", "["):
                raise
            file.seek(0)
        else:
            yield from _numbered(whole if isinstance(whole, list) else [whole])
            return
    for number, line in enumerate(file, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                yield f"line {number}", BadRow(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")


def _table_rows(file: TextIO) -> Placed:
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    first = next((line for line in file if line.strip()), "")
    file.seek(0)
    reader = csv.reader(file, delimiter=max(",\t;|", key=first.count), strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = cells
                names = [name.strip().lower() for name in header if name.strip()]
                if len(set(names)) < len(names):
                    raise csv.Error("two columns have the same name")
            elif any(cells[len(header) :]) or any(header[len(cells) :]):
                yield place, BadRow(f"it has {len(cells)} cells and the header has {len(header)}")
            else:
                yield place, {name: cell for name, cell in zip(header, cells, strict=False) if name or cell}
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from error

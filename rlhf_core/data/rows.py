"""What all readers share: rows with their places, the errors that reject a row or a file, and the result of reading.

Every row is either used, or counted with its place (such as `line 7`) and the reason why it was left out.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any, Generic, TextIO, TypeVar

from rlhf_core.data.records import Row
from rlhf_core.errors import InputError

T = TypeVar("T")
R = TypeVar("R")
MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
MAX_SKIPPED_ROWS = 50_000  # past this, a source is refused as soon as more of its rows are left out than used
_SKIPPED_ROWS_SHOWN = 5
_MEDIA = re.compile(
    r"(?:input_)?(?:image|img|picture|photo|screenshot|audio|video)s?(?:_(?:url|path|file|bytes|\d+)s?)?"
)

# Each item is where a row is, such as "line 7", and either the row or the BadRow that says why it cannot be read.
PlacedRows = Iterator[tuple[str, object]]
# Says whether a table's row of cells is its header.
IsHeader = Callable[[Sequence[str]], bool]


class BadRow(ValueError):
    """One row cannot be used. It is left out, and the message says why."""


class BadSource(ValueError):
    """The whole source cannot be read, or not without guessing. The caller adds the source's name to the message."""


class TableRow(dict[str, Any]):
    """A row of a CSV file, a sheet or a DataFrame, in which a cell of text may spell out a list."""


@dataclass(frozen=True)
class Skipped:
    """A row that was left out."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass
class Reading(Generic[T]):
    """The result of reading a source: its records, the rows that were left out, and what was assumed."""

    source: str
    records: list[T] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Record an assumption for the user to see, unless it is already recorded."""
        if text not in self.notes:
            self.notes.append(text)

    def parse(self, rows: PlacedRows, parse: Callable[[Any], R]) -> Iterator[tuple[str, R]]:
        """Yield each row's place and `parse(row)`. A row that raises `BadRow` goes into `skipped`."""
        for count, (place, row) in enumerate(rows):
            if len(self.skipped) > max(MAX_SKIPPED_ROWS, count / 2):
                raise InputError(
                    f"{self.source} has over {MAX_SKIPPED_ROWS:,} rows that cannot be used, which is most of those so "
                    f"far. The first is {self.skipped[0]}. Mend or remove them."
                )
            try:
                if isinstance(row, BadRow):
                    raise row
                record = parse(row)
            except BadRow as problem:
                self.skipped.append(Skipped(place, str(problem)))
            except BadSource as problem:
                raise InputError(f"{self.source}, {place}: {problem}") from None
            else:
                yield place, record

    def require_records(self) -> None:
        """Raise `InputError` if no row could be used."""
        if self.records:
            return
        cause = f"Of {len(self.skipped)} row(s), the first is {self.skipped[0]}." if self.skipped else "It is empty."
        raise InputError(f"{self.source} has no usable rows. {cause}")

    def remarks(self) -> list[str]:
        """Return the lines to show the user: the notes, then a summary of any rows that were left out."""
        if not self.skipped:
            return list(self.notes)
        examples = "; ".join(str(row) for row in self.skipped[:_SKIPPED_ROWS_SHOWN])
        summary = f"Left out {len(self.skipped)} row(s): {examples}"
        if len(self.skipped) > _SKIPPED_ROWS_SHOWN:
            summary += f"; and {len(self.skipped) - _SKIPPED_ROWS_SHOWN} more"
        return [*self.notes, summary]


def with_first(rows: PlacedRows) -> tuple[object, PlacedRows]:
    """Return the first row that can be read, or None, and all the rows."""
    start = []
    for place, row in islice(rows, MAX_SKIPPED_ROWS):
        start.append((place, row))
        if not isinstance(row, BadRow):
            return row, chain(start, rows)
    return None, chain(start, rows)


def numbered(rows: Iterable[object]) -> PlacedRows:
    """Give rows the places `row 1`, `row 2` and so on."""
    for number, row in enumerate(rows, 1):
        yield f"row {number}", row


@lru_cache(4096)
def column_key(name: str) -> str:
    """Return a column's name in snake case: `Response A`, `responseA` and `response-a` are all `response_a`."""
    separated = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", "_", name)
    words = re.findall(r"[^\W_]+", separated.casefold())
    return "_".join(words) or name


def take_column(row: dict[str, Any], *names: str) -> Any:
    """Remove the first of these columns that has a value from the row, and return the value, or else None."""
    for name in names:
        for key in row:
            if column_key(key) == column_key(name) and row[key] is not None:
                return row.pop(key)
    return None


def parse_text(value: object, what: str) -> str:
    """Return a text, number or boolean as text, or raise `BadRow`. `what` names the value in the message."""
    if isinstance(value, int | float) and value == value:  # NaN is unequal to itself
        return str(value).lower()
    if not isinstance(value, str):
        raise BadRow(f"{what} is {'missing' if value is None else 'not text'}")
    if not value.isascii():
        try:
            value.encode()  # fails on half of an emoji, which JSON can hold
        except UnicodeEncodeError:
            raise BadRow(f"{what} holds half of a character, as where an emoji was cut") from None
    return value


def as_columns(row: object) -> dict[str, Any]:
    """Return the row if it is a dictionary with no picture or sound, and raise `BadRow` if not."""
    if not isinstance(row, dict):
        raise BadRow("it is not an object with named fields")
    refuse_media(row)
    return row


def refuse_media(row: Row) -> None:
    """Raise `BadRow` if a column holds a picture, a sound or a video. Without it the text would mean something else."""
    for name in _media_columns(tuple(row)):
        if isinstance(row[name], str | bytes | list | dict) and row[name] and row[name] != "[]":
            raise BadRow(f"it has `{name}`, and only text can be learned from")


@lru_cache(256)
def _media_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _MEDIA.fullmatch(column_key(name))]


def plain_values(row: Row) -> Row:
    """Return a copy of the row with only JSON's types, which is how it will read after being stored."""
    if all(value is None or type(value) in (str, int, float, bool) for value in row.values()):
        return dict(row)
    _require_shallow(row)
    return json.loads(json.dumps(row, default=str))


def _require_shallow(row: Row) -> None:
    """Raise `BadSource` if lists and dictionaries are nested more than `MAX_NESTING` deep in the row."""
    containers: list[Any] = [row]
    for _ in range(MAX_NESTING):
        children: list[Any] = []
        for container in containers:
            children.extend(container.values() if isinstance(container, dict) else container)
        containers = [child for child in children if isinstance(child, dict | list)]
        if not containers:
            return
    raise too_deep()


def too_deep() -> BadSource:
    """Return the error for a row that is nested past `MAX_NESTING`."""
    return BadSource(f"a row is nested more than {MAX_NESTING} levels deep. Flatten or remove it.")


def too_long() -> BadSource:
    """Return the error for a row that is longer than `MAX_ROW_CHARACTERS`."""
    return BadSource(
        f"a row is longer than {MAX_ROW_CHARACTERS:,} characters. Look for an unclosed quote, or remove it."
    )


def bounded_lines(text: TextIO) -> Iterator[str]:
    """Yield a file's lines, raising `BadSource` at one that is past `MAX_ROW_CHARACTERS` without reading all of it."""
    lines = iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise BadSource(f"line {number}: {too_long()}")
        yield line


def listed_columns(names: Iterable[str]) -> str:
    """Return columns' names for a message. A long one is cut, as where a file's first row is taken for its header."""
    return ", ".join(name[:60] for name in islice(names, 200))

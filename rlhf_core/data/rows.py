"""Rows, whatever they mean and wherever they come from: each is used, or counted with its place and reason."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Generic, TypeVar

from rlhf_core.data.records import Row
from rlhf_core.errors import InputError

T = TypeVar("T")
R = TypeVar("R")
MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64

Placed = Iterator[tuple[str, object]]  # where a row is, and the row or a BadRow
IsHeader = Callable[[Sequence[str]], bool]


class BadRow(ValueError):
    """Why one row cannot be used."""


class Unclear(ValueError):
    """Why the whole source cannot be read without guessing, or at all."""


class TableRow(dict[str, str]):
    """A row of a CSV file or a sheet: all its cells are text, and a list in one is spelled out."""


@dataclass(frozen=True)
class Skipped:
    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


@dataclass
class Reading(Generic[T]):
    source: str
    records: list[T] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was assumed in reading it

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def parse(self, rows: Placed, parse: Callable[[Any], R]) -> Iterator[tuple[str, R]]:
        for place, row in rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                record = parse(row)
            except BadRow as problem:
                self.skipped.append(Skipped(place, str(problem)))
            except Unclear as problem:
                raise InputError(f"{self.source}, {place}: {problem}") from None
            else:
                yield place, record

    def require_records(self) -> None:
        if not self.records:
            skipped = self.skipped
            cause = f"Of {len(skipped)} row(s), the first is {skipped[0]}." if skipped else "It is empty."
            raise InputError(f"{self.source} has no usable rows. {cause}")

    def remarks(self) -> list[str]:
        more = f"; and {len(self.skipped) - 5} more" if len(self.skipped) > 5 else ""
        left_out = f"Left out {len(self.skipped)} row(s): {'; '.join(map(str, self.skipped[:5]))}{more}"
        return [*self.notes, *([left_out] if self.skipped else [])]


@lru_cache(4096)
def column_key(name: str) -> str:
    """`Response A`, `responseA` and `response-a` are all `response_a`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", "_", name)
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold())) or name


def take_column(row: dict[str, Any], *names: str) -> Any:
    """Remove and return the first of these columns that has a value."""
    for name in names:
        for key in row:
            if column_key(key) == column_key(name) and row[key] is not None:
                return row.pop(key)
    return None


def as_columns(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise BadRow("it is not an object with named fields")
    return row


def plain_values(row: Row) -> Row:
    """The columns as they will read after storage."""
    if all(value is None or type(value) in (str, int, float, bool) for value in row.values()):
        return dict(row)
    level: list[Any] = [row]
    for _ in range(MAX_NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [value for values in inner for value in values if isinstance(value, dict | list)]):
            return json.loads(json.dumps(row, default=str))
    raise too_deep()


def too_deep() -> Unclear:
    return Unclear(f"a row is nested more than {MAX_NESTING} levels deep. Flatten or remove it.")


def too_long() -> Unclear:
    return Unclear(f"a row is longer than {MAX_ROW_CHARACTERS:,} characters. Look for an unclosed quote, or remove it.")

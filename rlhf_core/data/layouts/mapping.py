"""What a user says of a source's rows: `columns` gives their columns roles, and `where` keeps only some of them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlhf_core.data.records import Row
from rlhf_core.data.rows import BadRow, Reading, column_key, listed_columns, parse_text, take_column
from rlhf_core.errors import InputError

ColumnMap = Mapping[str, str | tuple[str, ...]]  # for each role, its column or columns


def as_names(mapped: str | Sequence[str]) -> Sequence[str]:
    """Return a value of the user's mapping, which is one column's name or several, as a sequence."""
    return [mapped] if isinstance(mapped, str) else mapped


def mapped_names(columns: ColumnMap) -> list[str]:
    return [name for mapped in columns.values() for name in as_names(mapped)]


class MappingCheck:
    """Finds a name in the user's mapping that no row has. A role with several columns would otherwise just lack it."""

    def __init__(self, columns: ColumnMap) -> None:
        self._unseen = {column_key(name): name for name in mapped_names(columns)}
        self._others: dict[str, None] = {}

    def see(self, row: Mapping[str, Any]) -> None:
        """Note the columns of one row, which has its nested fields already."""
        for name in row if self._unseen else ():
            self._unseen.pop(column_key(name), None)
            self._others[name] = None

    def require_all_seen(self, source: str) -> None:
        for name in self._unseen.values():
            raise InputError(f"{source} has no column '{name}' (its columns: {listed_columns(self._others)}).")


def with_nested_fields(row: dict[str, Any], columns: ColumnMap) -> dict[str, Any]:
    """Return the row with a column for each dotted path in the mapping, such as `info.post` or `answers.0.text`."""
    paths = [name for name in mapped_names(columns) if "." in name and name not in row]
    if not paths:
        return row
    found = {path: field_at(row, path) for path in paths}
    return type(row)(row | {path: value for path, value in found.items() if value is not None})


def field_at(value: Any, path: str) -> Any:
    """Return what lies at a dotted path in nested objects and lists, or None."""
    for step in path.split("."):
        if isinstance(value, str):  # a table's cell may spell out an object
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, dict):
            value = take_column(dict(value), step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def with_roles_as_names(row: dict[str, Any], columns: ColumnMap) -> dict[str, Any]:
    """Return the row with each mapped column renamed to its role. Several columns for one role become paragraphs."""
    unmapped = dict(with_nested_fields(row, columns))
    present = {column_key(name) for name in unmapped}
    renamed = {}
    for role, mapped in columns.items():
        names = as_names(mapped)
        if names and not any(column_key(name) in present for name in names):
            raise BadRow(f"it has no column '{names[0]}' (its columns: {listed_columns(row)})")
        values = [take_column(unmapped, name) for name in names]
        if len(values) == 1:
            renamed[role] = values[0]
        else:
            renamed[role] = "\n\n".join(parse_text(value, f"the {role}") for value in values if value not in (None, ""))
    return renamed | {name: value for name, value in unmapped.items() if column_key(name) not in renamed}


class Conditions:
    """Says which rows meet every condition, and counts the others."""

    def __init__(self, where: Mapping[str, Any] | None) -> None:
        """`where` has, for a column or a dotted path into one, the value to keep or a list of them."""
        self._wanted = {name: _spellings(value) for name, value in (where or {}).items()}
        self._unseen = set(self._wanted)
        self._columns: dict[str, None] = {}
        self._kept = 0
        self._left_out = 0

    def are_met_by(self, row: object) -> bool:
        """Whether the row is kept. A cell that holds a list, such as of tags, needs only one of the values."""
        if not self._wanted:
            return True
        columns: Row = row if isinstance(row, dict) else {}
        found = {name: columns[name] if name in columns else field_at(columns, name) for name in self._wanted}
        self._unseen -= {name for name, value in found.items() if value is not None}
        self._columns.update(dict.fromkeys(columns if self._unseen else ()))
        is_kept = all(_spellings(found[name]) & self._wanted[name] for name in found)
        self._kept += is_kept
        self._left_out += not is_kept
        return is_kept

    def report(self, reading: Reading[Any], *, may_keep_none: bool = False) -> None:
        """Note how many rows were left out. Raise `InputError` if that is all of them."""
        if not self._left_out:
            return
        reading.note(f"`where` keeps {self._kept:,} row(s), and leaves out {self._left_out:,}.")
        if self._kept or may_keep_none:
            return
        for name in sorted(self._unseen):
            known = listed_columns(self._columns)
            raise InputError(f"`where` names '{name}', which no row of {reading.source} has (its columns: {known}).")
        raise InputError(f"None of the {self._left_out:,} row(s) of {reading.source} has the values in `where`.")


def _spellings(value: Any) -> set[str]:
    """Each value as text, since a table's cell has `7.0` or `TRUE` where a recipe has 7 or true."""
    values = value if isinstance(value, list | tuple) else [value]
    return {"" if one is None else str(one).strip().casefold().removesuffix(".0") for one in values}

"""Applies the user's `columns` to a row: reaching into nested fields, and giving columns their usual names."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from rlhf_core.data.rows import BadRow, column_key, listed_columns, parse_text, take_column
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

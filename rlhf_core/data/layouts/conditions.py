"""A source's `where`: keeping only the rows that have certain values."""

from collections.abc import Mapping
from typing import Any

from rlhf_core.data.layouts.mapping import field_at
from rlhf_core.data.records import Row
from rlhf_core.data.rows import Reading, listed_columns
from rlhf_core.errors import InputError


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

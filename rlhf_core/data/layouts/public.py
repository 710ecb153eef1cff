"""Rewrites the rows of public data sets whose columns follow conventions of their own."""

from collections.abc import Callable
from typing import Any

from rlhf_core.data.layouts.fields import parse_number
from rlhf_core.data.rows import column_key, take_column

_SIGNED_SCALES = ("overall_preference", "preference_strength")


def in_usual_columns(row: dict[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
    """Return a row of SHP or of HelpSteer with a prompt, two responses and a winner. Any other comes back as it is."""
    keys = {column_key(name) for name in row}
    if {"history", "human_ref_a", "human_ref_b", "labels"} <= keys:
        note("The columns are those of SHP, in which `labels` is 1 if A wins and 0 if B does.")
        return _from_shp(type(row)(row))
    scale = next((name for name in _SIGNED_SCALES if name in keys), None)
    if scale and {"response_1", "response_2"} <= keys and not keys & {"winner", "preference", "choice", "label"}:
        return _from_signed_scale(type(row)(row), scale, note)
    return row


def _from_shp(row: dict[str, Any]) -> dict[str, Any]:
    label = parse_number(take_column(row, "labels"), "`labels`")
    row["prompt"] = take_column(row, "history")
    row["response_a"] = take_column(row, "human_ref_a")
    row["response_b"] = take_column(row, "human_ref_b")
    row["winner"] = {1.0: "a", 0.0: "b", None: None}.get(label)
    return row


def _from_signed_scale(row: dict[str, Any], scale: str, note: Callable[[str], None]) -> dict[str, Any]:
    """HelpSteer gives a number from -3 to 3. A file that only shares its columns' names holds words there."""
    value = str(take_column(dict(row), scale)).strip()
    if not value.lstrip("+-").replace(".", "", 1).isdecimal():
        return row
    note(f"`{scale}` is read as in HelpSteer: below 0 the first answer wins, above 0 the second, and 0 is a tie.")
    take_column(row, scale)
    number = float(value)
    if number == 0:
        row["winner"] = "tie"
    else:
        row["winner"] = "first" if number < 0 else "second"
    row["strength"] = abs(number)
    return row

"""Reads rows from JSON: a value on each line, one array, or objects one after another.

The standard library parses all of it. The streaming parsers refuse things that Python's own `json.dump` writes, such
as NaN or half of an emoji, and their errors name no line.
"""

import json
import re
from typing import Any, TextIO

from rlhf_core.data.rows import (
    MAX_ROW_CHARACTERS,
    BadRow,
    BadSource,
    PlacedRows,
    bounded_lines,
    numbered,
    too_deep,
    too_long,
)

_CHARACTERS_EXAMINED = 2**20
# An object whose first key is one of these, and holds a list, is only a wrapper around the rows.
_WRAPPER_KEYS = ("data", "rows", "items", "records", "examples", "train")
_NOT_SPACE = re.compile(r"\S")


class _RepeatsAKey(dict[str, Any]):
    """A JSON object that gives one key twice. The parser would silently keep the last value."""


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An object of the parser. One that holds an object with a repeated key is marked as well, unless it holds rows."""
    row = dict(pairs)
    is_marked = len(row) < len(pairs) or (not _is_wrapper(row) and any(map(_repeats_a_key, row.values())))
    return _RepeatsAKey(row) if is_marked else row


def _repeats_a_key(value: Any) -> bool:
    return isinstance(value, _RepeatsAKey) or (isinstance(value, list) and any(map(_repeats_a_key, value)))


def _checked(row: Any) -> object:
    return BadRow("it gives one key twice") if _repeats_a_key(row) else row


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_as_object)  # not strict: a text may hold a raw tab


def json_rows(text: TextIO, *, one_per_line: bool) -> PlacedRows:
    """Return the rows of a JSON or JSON Lines file.

    `one_per_line` is what the file's suffix says. People swap `.json` and `.jsonl`, so it settles only what the
    content leaves open.
    """
    start = text.read(_CHARACTERS_EXAMINED)
    text.seek(0)
    if _is_json_lines(start, suffix_says_so=one_per_line):
        return _line_rows(text)
    return _document_rows(text, may_be_wrapped=not one_per_line)


def _is_json_lines(start: str, *, suffix_says_so: bool) -> bool:
    """Return whether a file that starts with this text has a value on each line."""
    first_line, *more_lines = re.split(r"[\r\n]+", start.strip(), maxsplit=1)
    if more_lines and _is_json(first_line):
        return True
    opens_a_document = first_line.startswith("[") or first_line.strip() == "{"
    return suffix_says_so and not opens_a_document


def _is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _line_rows(text: TextIO) -> PlacedRows:
    """Yield the value on each line. A line that is not JSON costs only its own row."""
    for number, line in enumerate(bounded_lines(text), 1):
        if not line.strip():
            continue
        try:
            row = _checked(_DECODER.decode(line))
        except json.JSONDecodeError as error:
            row = BadRow(f"it is not valid JSON ({error.msg})")
        except ValueError as error:  # such as an integer with more digits than Python converts
            row = BadRow(f"it is not valid JSON ({error})")
        except RecursionError:
            raise BadSource(f"line {number}: {too_deep()}") from None
        yield f"line {number}", row


def _document_rows(text: TextIO, *, may_be_wrapped: bool) -> PlacedRows:
    """Yield the rows of a file that holds an array, an object that wraps one, or objects one after another."""
    values = _parse_values(text.read())
    if not values:
        return
    if may_be_wrapped and _is_wrapper(values[0]):
        rows, *other_fields = values[0].values()
        if _holds_rows([*other_fields, *values[1:]]):
            raise BadSource("it holds several lists of rows. Save the one to be read as a file of its own.")
    elif isinstance(values[0], list):
        rows = []
        for value in values:
            rows.extend(value if isinstance(value, list) else [value])
    else:
        rows = values
    for place, row in numbered(rows):
        if len(str(row)) > MAX_ROW_CHARACTERS:
            raise BadSource(f"{place}: {too_long()}")
        yield place, _checked(row)


def _parse_values(document: str) -> list[Any]:
    """Return the JSON values that follow one another in a text. Most files have just one."""
    values = []
    start = _NOT_SPACE.search(document)
    while start:
        try:
            value, end = _DECODER.raw_decode(document, start.start())
        except json.JSONDecodeError as error:
            message = f"line {error.lineno} is not valid JSON ({error.msg}). Repair it or export it again."
            raise BadSource(message) from None
        except RecursionError:
            raise too_deep() from None
        values.append(value)
        start = _NOT_SPACE.search(document, end)
    return values


def _is_wrapper(value: Any) -> bool:
    if type(value) is not dict or not value:
        return False
    first_key = next(iter(value))
    return first_key in _WRAPPER_KEYS and isinstance(value[first_key], list)


def _holds_rows(values: list[Any]) -> bool:
    """Return whether any of the values is a list of objects, or is an object with one somewhere inside."""
    for value in values:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return True
        if isinstance(value, dict) and _holds_rows(list(value.values())):
            return True
    return False

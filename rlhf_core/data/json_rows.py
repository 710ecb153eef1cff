"""JSON, read a row at a time: a value on each line, one array, or objects one after another."""

import json
import re
from typing import TextIO

from rlhf_core.data.decoding import bounded_lines
from rlhf_core.data.rows import MAX_ROW_CHARACTERS, BadRow, BadSource, PlacedRows, too_deep, too_long

_BLOCK = 2**20
_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|items|records|examples|train)"\s*:\s*\[')
_ARRAY = re.compile(r"\s*\[")
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")


def _refuse_repeated_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(row := dict(pairs)) < len(pairs):
        raise BadRow("it gives one key twice")
    return row


_DECODER = json.JSONDecoder(strict=False)
_LINE_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_refuse_repeated_keys)


def json_rows(text: TextIO, *, one_per_line: bool) -> PlacedRows:
    """People swap `.json` and `.jsonl`, so `one_per_line` settles only what the content leaves open."""
    start = text.read(_BLOCK)
    text.seek(0)
    first, *rest = re.split(r"[\r\n]+", start.strip(), maxsplit=1)
    try:
        _DECODER.decode(first)
        by_line = bool(rest) or (one_per_line and first[0] != "[")
    except (ValueError, RecursionError):
        by_line = one_per_line and first.strip() != "{" and not first.startswith("[")
    return _lines(text) if by_line else _values(text, None if one_per_line else _WRAPPER.match(start))


def _lines(text: TextIO) -> PlacedRows:
    for number, line in enumerate(bounded_lines(text), 1):
        if line := line.strip().strip("\ufeff\x1a").removesuffix(","):
            try:
                yield f"line {number}", _LINE_DECODER.decode(line)
            except BadRow as problem:
                yield f"line {number}", problem
            except ValueError as error:
                yield f"line {number}", BadRow(f"it is not valid JSON ({getattr(error, 'msg', error)})")
            except RecursionError:
                raise BadSource(f"line {number}: {too_deep()}") from None


def _values(text: TextIO, wrapper: re.Match[str] | None) -> PlacedRows:
    buffer = text.read(_BLOCK)
    opening = wrapper or _ARRAY.match(buffer)
    at, counted, line, number, in_array = opening.end() if opening else 0, 0, 1, 0, bool(opening)
    while True:
        at = _BETWEEN.match(buffer, at).end()  # type: ignore[union-attr]  # it matches the empty text too
        line, counted = line + buffer.count("\n", counted, at), at
        if buffer[at : at + 1] == ("]" if in_array else "[") and opening:
            if wrapper and re.search(r":\s*\[\s*\{", buffer[at:] + text.read(_BLOCK)):
                raise BadSource("it holds several lists of rows. Save the one to be read as a file of its own.")
            if wrapper:
                return
            at, in_array = at + 1, not in_array
            continue
        try:
            row, at = _DECODER.raw_decode(buffer, at)
        except RecursionError:
            raise BadSource(f"line {line}: {too_deep()}") from None
        except json.JSONDecodeError as error:
            # Near the buffer's end, or in a string that runs to it, the value may only be incomplete.
            cut_short = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
            if cut_short and len(buffer) - at > MAX_ROW_CHARACTERS:
                raise BadSource(f"line {line}: {too_long()}") from None
            if cut_short and (more := text.read(max(_BLOCK, len(buffer) - at))):
                buffer, at, counted = buffer[at:] + more, 0, 0
                continue
            if at == len(buffer) and not in_array:
                return
            where = line + buffer.count("\n", at, error.pos)
            raise BadSource(f"line {where} is not valid JSON ({error.msg}). Repair it or export it again.") from None
        number += 1
        yield f"row {number} (line {line})", row

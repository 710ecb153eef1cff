"""A sheet of an xlsx workbook, as the text that its cells show."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from datetime import datetime, time
from itertools import islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape

from rlhf_core.data.rows import BadSource, IsHeader, PlacedRows
from rlhf_core.data.tables import HEADER_WITHIN, PlacedCells, table_rows

MAX_UNPACKED_BYTES = 2**31


def sheet_rows(raw: BinaryIO, name: str | None, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    if sum(part.file_size for part in zipfile.ZipFile(raw).infolist()) > MAX_UNPACKED_BYTES:
        raise BadSource(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
    names = [sheet.title for sheet in _open(raw, results=False).worksheets]
    if name is None:
        known = [n for n in names if any(is_header(cells) for _, cells in islice(_cells(raw, n), HEADER_WITHIN))]
        if len(known) > 1:
            raise BadSource(
                f"the sheets {', '.join(known)} all have data. Choose with `--sheet` (in a recipe, `sheet`)."
            )
        name = (known or names)[0]
        if len(names) > 1:
            note(f"Of its {len(names)} sheets, '{name}' was read.")
    elif name not in names:
        raise BadSource(f"it has no sheet '{name}'. Its sheets are {', '.join(names)}.")
    return table_rows(_cells(raw, name), is_header, note)


def _open(raw: BinaryIO, *, results: bool) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        return openpyxl.load_workbook(raw, read_only=True, data_only=results)


def _rows(raw: BinaryIO, name: str, *, results: bool) -> Iterator[tuple[int, Any]]:
    sheet = _open(raw, results=results)[name]
    sheet.reset_dimensions()  # some programs record them wrongly
    yield from enumerate(sheet.iter_rows(), 1)


def _cells(raw: BinaryIO, name: str) -> PlacedCells:
    """A formula counts as its result. One with none was never calculated: it is text that starts with `=`."""
    results, width = _rows(raw, name, results=True), 0
    for number, row in _rows(raw, name, results=False):
        if any(cell.data_type == "f" for cell in row):
            calculated = next(cells for at, cells in results if at == number)
            row = [own if result.value is None else result for own, result in zip(row, calculated, strict=True)]
        width = max(width, len(row))
        yield f"row {number}", [*map(_shown, row), *[""] * (width - len(row))]


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        if match := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
            decimals = len(match[2] or "")
            width = len(match[1]) + decimals + bool(decimals)
            scaled = value * (100 if match[3] else 1)
            if abs(round(scaled, decimals) - scaled) < 1e-9:  # a format that hides digits would make scores tie
                return f"{scaled:0{width}.{decimals}f}{match[3]}"
        return f"{value:.15g}"
    return str(value)

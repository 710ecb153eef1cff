"""Reads a sheet of an xlsx workbook as the text that its cells show."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from datetime import datetime, time
from itertools import islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.utils.escape import unescape

from rlhf_core.data.formats.tables import HEADER_WITHIN, PlacedCells, table_rows
from rlhf_core.data.rows import BadSource, IsHeader, PlacedRows

MAX_UNPACKED_BYTES = 2**31
# Excel's formats for a fixed number of digits, such as `000`, `0.00` and `0%`.
_FIXED_DIGITS = re.compile(r"(?P<whole>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")


def sheet_rows(raw: BinaryIO, name: str | None, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    """Return the rows of the sheet with this name or, given none, of the one that has a known header."""
    unpacked_bytes = sum(part.file_size for part in zipfile.ZipFile(raw).infolist())
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise BadSource(f"it unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save it as CSV.")
    names = [sheet.title for sheet in _open_workbook(raw, formula_results=False).worksheets]
    if name is None:
        name = _find_sheet(raw, names, is_header)
        if len(names) > 1:
            note(f"Of its {len(names)} sheets, '{name}' was read.")
    elif name not in names:
        raise BadSource(f"it has no sheet '{name}'. Its sheets are {', '.join(names)}.")
    return table_rows(_sheet_cells(raw, name), is_header, note)


def _find_sheet(raw: BinaryIO, names: list[str], is_header: IsHeader) -> str:
    """Return the name of the one sheet that has a known header or, if none has, of the first."""
    with_data = []
    for name in names:
        top_rows = islice(_sheet_cells(raw, name), HEADER_WITHIN)
        if any(is_header(cells) for _, cells in top_rows):
            with_data.append(name)
    if len(with_data) > 1:
        raise BadSource(
            f"the sheets {', '.join(with_data)} all have data. Choose with `--sheet` (in a recipe, `sheet`)."
        )
    return with_data[0] if with_data else names[0]


def _open_workbook(raw: BinaryIO, *, formula_results: bool) -> Any:
    """Open a workbook, in which a formula's cell holds either its stored result or the formula itself."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions, which are not read
        return openpyxl.load_workbook(raw, read_only=True, data_only=formula_results)


def _numbered_rows(raw: BinaryIO, name: str, *, formula_results: bool) -> Iterator[tuple[int, Any]]:
    sheet = _open_workbook(raw, formula_results=formula_results)[name]
    sheet.reset_dimensions()  # some programs record them wrongly
    yield from enumerate(sheet.iter_rows(), 1)


def _sheet_cells(raw: BinaryIO, name: str) -> PlacedCells:
    """Yield the text of each row's cells, padded to the widest row so far.

    A formula counts as its result. One with no result was never calculated: it is text that starts with `=`.
    """
    result_rows = _numbered_rows(raw, name, formula_results=True)  # lazy: only a sheet with formulas is read twice
    width = 0
    for number, row in _numbered_rows(raw, name, formula_results=False):
        if any(cell.data_type == "f" for cell in row):
            results = next(cells for result_number, cells in result_rows if result_number == number)
            row = [cell if result.value is None else result for cell, result in zip(row, results, strict=True)]
        width = max(width, len(row))
        texts = [_cell_text(cell) for cell in row]
        padding = [""] * (width - len(row))
        yield f"row {number}", texts + padding


def _cell_text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return unescape(value or "")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format or "")
    return str(value)


def _number_text(value: float, number_format: str) -> str:
    """Return a number as its format shows it, such as 7 as `007`, but never with digits hidden: scores would tie."""
    fixed = _FIXED_DIGITS.fullmatch(number_format)
    if fixed:
        decimals = len(fixed["decimals"] or "")
        width = len(number_format.removesuffix("%"))
        scaled = value * 100 if fixed["percent"] else value
        if abs(round(scaled, decimals) - scaled) < 1e-9:
            return f"{scaled:0{width}.{decimals}f}{fixed['percent']}"
    return f"{value:.15g}"

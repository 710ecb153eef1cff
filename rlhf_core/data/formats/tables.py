"""Reads tables as people save them: any separator, titles above the header, blank rows, line breaks in cells."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TextIO

from rlhf_core.data.rows import (
    MAX_ROW_CHARACTERS,
    BadRow,
    BadSource,
    IsHeader,
    PlacedRows,
    TableRow,
    bounded_lines,
    column_key,
    too_long,
)

HEADER_WITHIN = 50  # rows from the top
SEPARATORS = ",\t;|"
# Two columns of our own CSV exports. The first lists the cells that got a leading quote to keep them from being
# formulas. The second holds the comparison's extra columns, as JSON.
QUOTED_CELLS = "quoted_cells"
OTHER_COLUMNS = "other_columns"
_END_OF_FILE_MARK = "\x1a"  # Ctrl-Z, which some Windows programs append

# Each item is where a row is, such as "line 7", and the text of its cells.
PlacedCells = Iterator[tuple[str, Sequence[str]]]


@dataclass(frozen=True)
class _Dialect:
    separator: str
    space_after_separator: bool = False
    quotes_are_text: bool = False


def csv_rows(text: TextIO, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    """Return the rows of a CSV or TSV file, whichever separator it uses."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    text.seek(0)
    dialect = _find_dialect(text.read(2**16), is_header)
    if dialect.separator == "\t" and _has_bare_quotes(text, dialect):
        note("Its quotation marks do not enclose cells, so they are read as text.")
        dialect = replace(dialect, quotes_are_text=True)
    text.seek(0)
    return table_rows(_csv_cells(text, dialect), is_header, note)


def _has_bare_quotes(text: TextIO, dialect: _Dialect) -> bool:
    """Return whether a TSV file is a table only if quotes are text, as they are where cells are just joined by tabs."""
    text.seek(0)
    tab_counts = {line.count("\t") for line in bounded_lines(text) if line.strip()}
    if len(tab_counts) != 1:
        return False
    text.seek(0)
    cell_count = tab_counts.pop() + 1
    try:
        return any(len(cells) != cell_count for _, cells in _csv_cells(text, dialect) if _has_text(cells))
    except BadSource:
        return True


def _find_dialect(start: str, is_header: IsHeader) -> _Dialect:
    """Return the dialect that gives the start of a file the earliest header and, among those, the widest."""
    candidates = []
    for preference, separator in enumerate(SEPARATORS):
        rows = csv.reader(io.StringIO(start, newline=""), delimiter=separator)
        for row_number, cells in enumerate(islice(rows, HEADER_WITHIN)):
            if is_header(cells):
                rank = (row_number, -len(cells), preference)
                candidates.append((rank, _Dialect(separator, _has_space_after_separator(cells))))
    if candidates:
        _, dialect = min(candidates, key=lambda candidate: candidate[0])
        return dialect
    first_line = start.strip().partition("\n")[0]
    return _Dialect(max(SEPARATORS, key=first_line.count))


def _has_space_after_separator(header: Sequence[str]) -> bool:
    if len(header) < 2 or header[0].startswith(" "):
        return False
    return all(name.startswith(" ") for name in header[1:])


def _csv_cells(text: TextIO, dialect: _Dialect) -> PlacedCells:
    """Yield the cells of each row, with the line on which the row starts."""
    reader = csv.reader(
        bounded_lines(text),
        delimiter=dialect.separator,
        skipinitialspace=dialect.space_after_separator,
        quoting=csv.QUOTE_NONE if dialect.quotes_are_text else csv.QUOTE_MINIMAL,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):  # the csv module has one exception type for all its faults
            raise BadSource(f"line {line}: {too_long()}") from None
        raise BadSource(f"line {line} has a stray or unclosed quote ({error}). Repair it or export it again.") from None


def table_rows(rows: PlacedCells, is_header: IsHeader, note: Callable[[str], None]) -> PlacedRows:
    """Find a table's header, and yield each row below it as a dictionary. Blank rows are passed over."""
    filled_rows = ((place, cells) for place, cells in rows if _has_text(cells))
    top_rows = list(islice(filled_rows, HEADER_WITHIN))
    if not top_rows:
        return
    first_place, first_cells = top_rows[0]
    positions = [str(number) for number in range(1, len(first_cells) + 1)]
    if is_header(positions) and not any(is_header(cells) for _, cells in top_rows):
        note(f"The columns are named by position, so {first_place} is read as a row and not as a header.")
        top_rows.insert(0, (first_place, positions))
    header_index = next((index for index, (_, cells) in enumerate(top_rows) if is_header(cells)), 0)
    header_place, header_cells = top_rows[header_index]
    if header_index:
        note(f"The header is on {header_place}; the {header_index} row(s) above it were taken as titles.")
    header = [name.strip() for name in header_cells]
    require_distinct_names(header)
    for place, cells in chain(top_rows[header_index + 1 :], filled_rows):
        yield place, _table_row(header, cells)


def _has_text(cells: Sequence[str]) -> bool:
    return any(cell.strip(_END_OF_FILE_MARK).strip() for cell in cells)


def require_distinct_names(header: Iterable[str]) -> None:
    """Raise `BadSource` if two columns have the same name, whatever its case and spacing."""
    counts = Counter(column_key(name) for name in header if name)
    for key, count in counts.items():
        if count > 1:
            raise BadSource(f"two columns are called '{key}'. Rename one.")


def _table_row(header: list[str], cells: Sequence[str]) -> TableRow | BadRow:
    """Return one row's cells by column name, or the reason why they do not fit the header."""
    has_surplus_cells = any(cell.strip() for cell in cells[len(header) :])
    lacks_cells = any(header[len(cells) :])
    if has_surplus_cells or lacks_cells:
        return BadRow(f"it has {len(cells)} cells and the header has {len(header)}")
    if [cell.strip().lstrip("\ufeff") for cell in cells] == header:
        return BadRow("it repeats the header")
    row = TableRow()
    for number, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if name or cell:
            row[name or f"column {number}"] = cell
    remove_formula_quotes(row)
    return row


def remove_formula_quotes(row: TableRow) -> None:
    """Take the leading quote off the cells that our CSV export listed in `quoted_cells`, and drop that column."""
    quoted_names = str(row.pop(QUOTED_CELLS, None) or "").split()
    for name in quoted_names:
        row[name] = str(row.get(name, "")).removeprefix("'")

"""Tables as people save them: any separator, titles above the header, blank rows, line breaks in cells."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import TextIO

from rlhf_core.data.decoding import bounded_lines
from rlhf_core.data.rows import MAX_ROW_CHARACTERS, BadRow, IsHeader, Placed, TableRow, Unclear, column_key, too_long

HEADER_WITHIN = 50
SEPARATORS = ",\t;|"
# The column in which our own exports list the cells that got a leading quote to keep them from being formulas.
QUOTED = "quoted_cells"
OTHER_COLUMNS = "other_columns"  # where they keep the extra columns, as JSON

Cells = Iterator[tuple[str, Sequence[str]]]


def csv_rows(text: TextIO, is_header: IsHeader, note: Callable[[str], None]) -> Placed:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    text.seek(0)
    separator, spaced = _dialect(text.read(2**16), is_header)
    text.seek(0)
    return table_rows(_records(text, separator, spaced), is_header, note)


def _dialect(start: str, is_header: IsHeader) -> tuple[str, bool]:
    """The separator that makes the earliest and widest header, and whether a space follows it."""
    found = []
    for separator in SEPARATORS:
        rows = islice(csv.reader(io.StringIO(start, newline=""), delimiter=separator), HEADER_WITHIN)
        for number, cells in enumerate(rows):
            if is_header(cells):
                spaced = all(cell[:1] == " " for cell in cells[1:]) and cells[0][:1] != " "
                found.append((number, -len(cells), SEPARATORS.index(separator), spaced and len(cells) > 1))
    if found:
        return SEPARATORS[min(found)[2]], min(found)[3]
    return max(SEPARATORS, key=start.strip().partition("\n")[0].count), False


def _records(text: TextIO, separator: str, spaced: bool) -> Cells:
    reader, line = csv.reader(bounded_lines(text), delimiter=separator, skipinitialspace=spaced, strict=True), 1
    try:
        for cells in reader:
            yield f"line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise Unclear(f"line {line}: {too_long()}") from None
        raise Unclear(f"line {line} has a stray or unclosed quote ({error}). Repair it or export it again.") from None


def table_rows(rows: Cells, is_header: IsHeader, note: Callable[[str], None]) -> Placed:
    filled = ((place, cells) for place, cells in rows if any(cell.strip("\x1a").strip() for cell in cells))
    top = list(islice(filled, HEADER_WITHIN))
    if not top:
        return
    index = next((i for i, (_, cells) in enumerate(top) if is_header(cells)), 0)
    if index:
        note(f"The header is on {top[index][0]}; the {index} row(s) above it were taken as titles.")
    header = [name.strip() for name in top[index][1]]
    keys = [column_key(name) for name in header if name]
    if repeated := next((key for key in keys if keys.count(key) > 1), None) if len(set(keys)) < len(keys) else None:
        raise Unclear(f"two columns are called '{repeated}'. Rename one.")
    for place, cells in chain(top[index + 1 :], filled):
        if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            yield place, BadRow(f"it has {len(cells)} cells and the header has {len(header)}")
        elif [cell.strip().lstrip("\ufeff") for cell in cells] == header:
            yield place, BadRow("it repeats the header")
        else:
            pairs = enumerate(zip(header, cells, strict=False), 1)
            row = TableRow((name or f"column {n}", cell) for n, (name, cell) in pairs if name or cell)
            for name in row.pop(QUOTED, "").split():
                row[name] = row.get(name, "").removeprefix("'")
            yield place, row

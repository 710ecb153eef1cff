"""Reads comparisons from rows of preferences, finding each row's layout from its column names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from rlhf_core.data.layouts.columns import Columns, as_names, find_columns
from rlhf_core.data.layouts.fields import Fields
from rlhf_core.data.layouts.label_studio import flatten_task, is_task, label_studio
from rlhf_core.data.layouts.ordered import chosen_and_rejected, ranked_list
from rlhf_core.data.layouts.scored import ScoredAnswer, group_scored, scored_answer
from rlhf_core.data.layouts.side_by_side import side_by_side
from rlhf_core.data.merging import merge_repeats
from rlhf_core.data.records import Comparison, with_criterion
from rlhf_core.data.rows import BadRow, PlacedRows, Reading, as_columns, column_key
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.sources import source_rows

# A layout is a function that reads one row. Its name is shown to the user, with spaces for underscores.
Layout = Callable[[Fields], Comparison | ScoredAnswer]


def read_preferences(settings: PreferenceSource, rows: PlacedRows | None = None) -> Reading[Comparison]:
    """Read the comparisons in a source, merging the votes that are on the same answers.

    Each row's layout is found from its own columns, so a folder may mix layouts. If `rows` is given, it is read in
    place of the source's files.
    """
    reading: Reading[Comparison] = Reading(settings.source)
    parser = _RowParser(settings, reading.note)
    if rows is None:
        rows = source_rows(settings, parser.is_header, reading.note)
    comparisons = _comparisons(rows, parser, reading)
    reading.records = merge_repeats(with_criterion(comparison, settings.criterion) for comparison in comparisons)
    reading.require_records()
    return reading


def _comparisons(rows: PlacedRows, parser: "_RowParser", reading: Reading[Comparison]) -> Iterator[Comparison]:
    """Yield each row's comparison. Rows with one scored answer are held to the end, and grouped by prompt."""
    scored: list[tuple[str, ScoredAnswer]] = []
    for place, record in reading.parse(rows, parser.parse):
        if isinstance(record, ScoredAnswer):
            scored.append((place, record))
        else:
            yield record
    yield from group_scored(scored, reading.skipped)


@dataclass(frozen=True)
class _Plan:
    """How to read the rows that have one set of column names."""

    columns: Columns
    layout: Layout | None  # None if no layout fits


class _RowParser:
    """Reads each row in the layout that fits its columns, and notes each layout the first time that it is used."""

    def __init__(self, settings: PreferenceSource, note: Callable[[str], None]) -> None:
        self._settings = settings
        self._note = note
        self._noted_layouts: set[Layout] = set()
        self._plan_for = lru_cache(256)(self._make_plan)  # most files have the same columns in every row

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether these cells, taken as column names, fit a layout."""
        return self._plan_for(tuple(cells)).layout is not None

    def parse(self, value: object) -> Comparison | ScoredAnswer:
        """Return the record in one row, or raise `BadRow`."""
        row = as_columns(value)
        from_label_studio = is_task(row)
        if from_label_studio:
            row = flatten_task(row)
        names = tuple(row)
        plan = self._plan_for(names)
        layout = label_studio if from_label_studio else plan.layout
        if layout is None:
            raise BadRow(_why_no_layout_fits(names, self._settings))
        fields = Fields(row, plan.columns, self._settings, self._note)
        record = layout(fields)
        if layout not in self._noted_layouts:
            self._noted_layouts.add(layout)
            layout_name = layout.__name__.replace("_", " ")
            self._note(f"Layout: {layout_name}, from the columns {', '.join(fields.used_columns)}.")
        return record

    def _make_plan(self, names: tuple[str, ...]) -> _Plan:
        columns = find_columns(names, self._settings)
        if _missing_mapped_columns(names, self._settings):
            return _Plan(columns, None)
        return _Plan(columns, _choose_layout(columns, self._settings))


def _choose_layout(columns: Columns, settings: PreferenceSource) -> Layout | None:
    """Return the first layout that fits the columns, preferring one whose roles the user has mapped."""
    has_verdict = bool(columns.winners) or any(columns.has_series(kind) for kind in ("won", "score", "rank"))
    has_list = any(role in columns for role in ("ranked", "responses", "ranking", "response"))
    fitting: dict[Layout, set[str]] = {}  # each layout that fits, with the roles that point to it
    if "chosen" in columns and "rejected" in columns:
        fitting[chosen_and_rejected] = {"chosen", "rejected"}
    if len(columns.suffixes) > 1 and has_verdict:
        fitting[side_by_side] = {"response_a", "response_b", "winner"}
    if "response" in columns and ("score" in columns or "ranks" in columns):
        fitting[scored_answer] = {"response", "score"}
    if "prompt" in columns and has_list:
        fitting[ranked_list] = {"ranked", "responses"}
    for layout, roles in fitting.items():
        if roles & settings.columns.keys():
            return layout
    return next(iter(fitting), None)


def _missing_mapped_columns(names: Sequence[str], settings: PreferenceSource) -> list[str]:
    """Return the columns that the user's mapping names and the row lacks.

    Where a role is mapped to several columns, such as one for each annotator, one of them is enough.
    """
    keys = {column_key(name) for name in names}
    missing = []
    for mapped in settings.columns.values():
        wanted = as_names(mapped)
        if wanted and not any(column_key(name) in keys for name in wanted):
            missing.append(wanted[0])
    return missing


def _why_no_layout_fits(names: Sequence[str], settings: PreferenceSource) -> str:
    listed = ", ".join(names)[:300]
    missing = _missing_mapped_columns(names, settings)
    if missing:
        return f"it has no column '{missing[0]}' (its columns: {listed})"
    return (
        f"its columns ({listed}) match no known layout; give their roles, such as `--column prompt=NAME --column "
        "chosen=NAME --column rejected=NAME`, or `response_a`, `response_b` and `winner` "
        "(in a recipe or Python, `columns`)"
    )

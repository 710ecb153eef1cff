"""Comparisons from a source in any known layout."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from rlhf_core.data.layouts.columns import Columns, find_columns
from rlhf_core.data.layouts.fields import Fields
from rlhf_core.data.layouts.label_studio import flatten_task, is_task, label_studio
from rlhf_core.data.layouts.ordered import chosen_and_rejected, ranked_list
from rlhf_core.data.layouts.scored import ScoredAnswer, group_scored, scored_answer
from rlhf_core.data.layouts.side_by_side import side_by_side
from rlhf_core.data.merging import merge_repeats
from rlhf_core.data.records import Comparison, with_criterion
from rlhf_core.data.rows import BadRow, Reading, as_columns, column_key
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.sources import source_rows

Layout = Callable[[Fields], Comparison | ScoredAnswer]


def read_preferences(settings: PreferenceSource) -> Reading[Comparison]:
    """Each row's layout is found from its own columns, so a folder may mix them."""
    reading: Reading[Comparison] = Reading(settings.source)
    scored: list[tuple[str, ScoredAnswer]] = []
    described: set[Layout] = set()

    @lru_cache(256)
    def plan(names: tuple[str, ...]) -> tuple[Columns, Layout | None]:
        columns = find_columns(names, settings)
        return columns, None if _unmapped(names, settings) else _layout(columns, settings)

    def parse(value: object) -> Comparison | ScoredAnswer:
        row = as_columns(value)
        if task := is_task(row):
            row = flatten_task(row)
        columns, layout = plan(tuple(row))
        if (layout := label_studio if task else layout) is None:
            raise BadRow(_unknown(tuple(row), settings))
        record = layout(fields := Fields(row, columns, settings, reading.note))
        if layout not in described:
            described.add(layout)
            reading.note(f"Layout: {layout.__name__.replace('_', ' ')}, from the columns {', '.join(fields.used)}.")
        return record

    def comparisons() -> Iterator[Comparison]:
        rows = source_rows(settings, lambda cells: plan(tuple(cells))[1] is not None, reading.note)
        for place, record in reading.parse(rows, parse):
            if isinstance(record, ScoredAnswer):
                scored.append((place, record))
            else:
                yield record
        yield from group_scored(scored, reading.skipped)

    reading.records = merge_repeats(with_criterion(comparison, settings.criterion) for comparison in comparisons())
    reading.require_records()
    return reading


def _layout(columns: Columns, settings: PreferenceSource) -> Layout | None:
    """Where several fit, one whose answers the user has mapped comes first."""
    verdict = columns.winners or any(map(columns.has_series, ("won", "score", "rank")))
    listed = any(role in columns for role in ("ranked", "responses", "ranking"))
    fitting: list[tuple[Layout, set[str], object]] = [
        (chosen_and_rejected, {"chosen", "rejected"}, "chosen" in columns and "rejected" in columns),
        (side_by_side, {"response_a", "response_b", "winner"}, len(columns.suffixes) > 1 and verdict),
        (scored_answer, {"response", "score"}, "response" in columns and ("score" in columns or "ranks" in columns)),
        (ranked_list, {"ranked", "responses"}, "prompt" in columns and (listed or "response" in columns)),
    ]
    fitting.sort(key=lambda option: not option[1] & settings.columns.keys())
    return next((layout for layout, _, fits in fitting if fits), None)


def _unmapped(names: Sequence[str], settings: PreferenceSource) -> list[str]:
    """Columns that the mapping names and the row lacks. One of several annotators' may be absent."""
    keys = set(map(column_key, names))
    wanted = [[each] if isinstance(each, str) else each for each in settings.columns.values()]
    return [options[0] for options in wanted if options and not keys & set(map(column_key, options))]


def _unknown(names: Sequence[str], settings: PreferenceSource) -> str:
    found = ", ".join(names)[:300]
    if missing := _unmapped(names, settings):
        return f"it has no column '{missing[0]}' (its columns: {found})"
    return (
        f"its columns ({found}) match no known layout; give their roles, such as `--column prompt=NAME --column "
        "chosen=NAME --column rejected=NAME`, or `response_a`, `response_b` and `winner` (in a recipe, `columns`)"
    )

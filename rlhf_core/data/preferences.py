"""Reads comparisons from rows of preferences, finding each row's layout from its column names."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from rlhf_core.data.formats.sources import source_rows
from rlhf_core.data.layouts.columns import Columns, find_columns
from rlhf_core.data.layouts.feedback import edited_answer, thumbs
from rlhf_core.data.layouts.fields import Fields, is_blank
from rlhf_core.data.layouts.joining import Joiner, has_id
from rlhf_core.data.layouts.label_studio import flatten_task, is_task, label_studio
from rlhf_core.data.layouts.mapping import Conditions, MappingCheck, as_names, with_nested_fields
from rlhf_core.data.layouts.ordered import chosen_and_rejected, ranked_list
from rlhf_core.data.layouts.public import in_usual_columns, reply_tree, tree_in
from rlhf_core.data.layouts.scored import ScoredAnswer, group_scored, scored_answer
from rlhf_core.data.layouts.side_by_side import side_by_side
from rlhf_core.data.logs.reading import copied_traces, read_traces, second_file, tool_of
from rlhf_core.data.logs.votes import logged_votes
from rlhf_core.data.privacy.screening import Screen
from rlhf_core.data.records import Comparison, with_criterion
from rlhf_core.data.rows import (
    BadRow,
    PlacedRows,
    Reading,
    TableRow,
    as_columns,
    column_key,
    listed_columns,
    with_first,
)
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.data.votes.identity import merge_repeats

# A layout is a function that reads one row. Its name is shown to the user, with spaces for underscores.
RowLayout = Callable[[Fields], Comparison | Sequence[Comparison | ScoredAnswer]]

TEST_COLUMN = "test_of"  # marks people's votes on tests, in a project's table of votes


def read_preferences(settings: PreferenceSource, rows: PlacedRows | None = None) -> Reading[Comparison]:
    """Read the comparisons in a source, merging the votes that are on the same answers.

    Each row's layout is found from its own columns, so a folder may mix layouts. If `rows` is given, it is read in
    place of the source's files.
    """
    reading: Reading[Comparison] = Reading(settings.source)
    comparisons: Iterable[Comparison]
    if settings.experiment:
        comparisons = logged_votes(copied_traces(settings), settings, reading)
    else:
        comparisons = _in_files(settings, rows, reading)
    kept = (with_criterion(comparison, settings.criterion) for comparison in comparisons)
    reading.records = merge_repeats(kept)
    reading.require_records()
    return reading


def _in_files(
    settings: PreferenceSource, rows: PlacedRows | None, reading: Reading[Comparison]
) -> Iterable[Comparison]:
    """Return the comparisons in a production log, or in rows of any layout."""
    parser = _RowParser(settings, reading.note)
    if rows is None:
        rows = source_rows(settings, parser.is_header, reading.note, parser.enter_file)
    first, rows = with_first(rows)
    first_answer, answers = with_first(second_file(settings, reading))
    # A log's traces may have verdicts in columns or in a file of the user's own, and are then rows like any others.
    has_own_verdicts = settings.columns or settings.answers or parser.finds_a_verdict(first)
    if tool := tool_of([first, first_answer], with_feedback=bool(has_own_verdicts)):
        if settings.columns or settings.join:
            reading.note("A log's own fields say what is what, so `columns` and `join` are not used.")
        return logged_votes(read_traces(tool, chain(rows, answers), settings, reading), settings, reading)

    if settings.answers:
        parser.join_to(answers)
    screen = Screen(settings, is_a_log=tool_of([first, first_answer]) is not None)
    comparisons = screen.comparisons(_comparisons(rows, parser, reading, settings.good_from))
    parser.conditions.report(reading)
    screen.report(reading)
    if comparisons:
        parser.mapping_check.require_all_seen(settings.source)
    return comparisons


def _comparisons(
    rows: PlacedRows, parser: "_RowParser", reading: Reading[Comparison], good_from: float | None
) -> Iterator[Comparison]:
    """Yield each row's comparison. Rows with one scored answer are held to the end, and grouped by prompt."""
    scored: list[tuple[str, ScoredAnswer]] = []
    for place, records in reading.parse(rows, parser.parse):
        for record in records:
            if isinstance(record, ScoredAnswer):
                scored.append((place, record))
            else:
                yield record
    yield from group_scored(scored, reading, good_from)


@dataclass(frozen=True)
class _Plan:
    """How to read the rows that have one set of column names."""

    columns: Columns
    layout: RowLayout | None  # None if no layout fits


class _RowParser:
    """Reads each row in the layout that fits its columns, and notes each layout the first time that it is used."""

    def __init__(self, settings: PreferenceSource, note: Callable[[str], None]) -> None:
        self._settings = settings
        self._note = note
        self._file = settings.source.rpartition("/")[2]
        self.mapping_check = MappingCheck(settings.columns)
        self._noted_layouts: set[RowLayout] = set()
        self._plan_for = lru_cache(256)(self._make_plan)  # most files have the same columns in every row
        self.conditions = Conditions(settings.where)
        self._joiner: Joiner | None = None

    def join_to(self, answers: PlacedRows) -> None:
        """Complete each row from the rows of the second file, which holds what the votes are on."""
        name = (self._settings.answers or "").rpartition("/")[2]
        self._joiner = Joiner(name, answers, self._settings.join, self._note)

    def enter_file(self, within_folder: Path) -> None:
        """Give the votes that follow a source such as `votes/may/first.csv`, which starts with the folder's name."""
        self._file = f"{Path(self._settings.source).resolve().name}/{within_folder.as_posix()}"

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether these cells, taken as column names, fit a layout or hold the id to join by."""
        if self._settings.answers:
            return has_id(cells, self._settings.join)
        row = self._in_usual_columns(dict.fromkeys(cells, "1"), note=lambda text: None)
        return self._plan_for(tuple(row)).layout is not None

    def finds_a_verdict(self, row: object) -> bool:
        """Return whether a row's column names show a verdict. Any prompt with an answer may be a ranked list."""
        return isinstance(row, dict) and self._plan_for(tuple(row)).layout not in (None, ranked_list)

    def _in_usual_columns(self, row: dict[str, Any], note: Callable[[str], None]) -> dict[str, Any]:
        """Return the row with its nested fields or, if the user has said nothing of it, a public data set's columns."""
        settings = self._settings
        if settings.columns or settings.winner_values:
            return with_nested_fields(row, settings.columns)
        return in_usual_columns(row, note)

    def parse(self, value: object) -> Sequence[Comparison | ScoredAnswer]:
        """Return the records in one row, or raise `BadRow`."""
        row = as_columns(value)
        if not is_blank(row.get(TEST_COLUMN)):
            raise BadRow(f"it is a vote on a test, and so trains nothing; to use it, remove `{TEST_COLUMN}`")
        if self._joiner:
            row = as_columns(self._joiner.completed(row))
        if not self.conditions.are_met_by(row):
            return []
        row = self._in_usual_columns(row, self._note)
        from_label_studio = is_task(row)
        if from_label_studio:
            row = flatten_task(row)
        names = tuple(row)
        plan = self._plan_for(names)
        self.mapping_check.see(row)
        layout = label_studio if from_label_studio else plan.layout
        if not self._settings.columns and tree_in(row):
            layout = reply_tree
        if layout is None:
            raise BadRow(_why_no_layout_fits(row, plan.columns, self._settings))
        fields = Fields(row, plan.columns, self._settings, self._note, self._file)
        record = layout(fields)
        if layout not in self._noted_layouts:
            self._noted_layouts.add(layout)
            layout_name = layout.__name__.replace("_", " ")
            self._note(f"Layout: {layout_name}, from the columns {', '.join(fields.used_columns)}.")
        return [record] if isinstance(record, Comparison) else record

    def _make_plan(self, names: tuple[str, ...]) -> _Plan:
        columns = find_columns(names, self._settings)
        if _missing_mapped_columns(names, self._settings):
            return _Plan(columns, None)
        return _Plan(columns, _choose_layout(columns, self._settings))


def _choose_layout(columns: Columns, settings: PreferenceSource) -> RowLayout | None:
    """Return the first layout that fits the columns, preferring one whose roles the user has mapped."""
    has_series = any(columns.has_series(kind) for kind in ("won", "score", "rank"))
    has_listed_verdict = bool({"pair_winners", "ranks"} & settings.columns.keys())
    has_verdict = bool(columns.winners or columns.criteria) or has_series or has_listed_verdict
    has_prompt = "prompt" in columns or settings.prompt is not None
    is_whole_conversation = column_key(columns.roles.get("prompt", "")).startswith(("messages", "conversation"))
    has_one_answer = "response" in columns or (is_whole_conversation and not columns.suffixes)
    has_list = any(role in columns for role in ("ranked", "responses", "ranking", "response"))
    fitting: dict[RowLayout, set[str]] = {}  # each layout that fits, with the roles that point to it
    if "chosen" in columns and "rejected" in columns:
        fitting[chosen_and_rejected] = {"chosen", "rejected"}
    if len(columns.suffixes) > 1 and has_verdict:
        fitting[side_by_side] = {"response_a", "response_b", "winner"}
    if "response" in columns and "edited" in columns:
        fitting[edited_answer] = {"response", "edited"}
    if "response" in columns and ("score" in columns or "ranks" in columns):
        fitting[scored_answer] = {"response", "score"}
    has_ranked_list = any(role in columns for role in ("ranked", "responses", "ranking", "order", "scores", "index"))
    if has_one_answer and ("thumb" in columns or columns.winners) and not has_ranked_list:
        fitting[thumbs] = {"response", "thumb"}
    if has_prompt and has_list:
        fitting[ranked_list] = {"ranked", "responses"}
    return max(fitting, key=lambda layout: len(fitting[layout] & settings.columns.keys()), default=None)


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


def _why_no_layout_fits(row: dict[str, Any], columns: Columns, settings: PreferenceSource) -> str:
    names = tuple(row)
    listed = listed_columns(names)
    missing = _missing_mapped_columns(names, settings)
    if missing:
        hint = "; positions count from 1" if missing[0].isdecimal() else ""
        return f"it has no column '{missing[0]}' (its columns: {listed}){hint}"
    if isinstance(row, TableRow) and not columns.roles and any(" " in name and name[-1] in ".?!" for name in names):
        return (
            f"the header seems to be missing, since the first line ({listed}) names no known column. Add one, or give "
            "the columns' positions from 1: `--column prompt=1 --column response_a=2 --column response_b=3 --column "
            "winner=4`"
        )
    if "responses" in columns and "prompt" not in columns:
        return (
            f"none of its columns ({listed}) is the prompt; name it with `--column prompt=NAME` or `prompt=NAME.FIELD`"
        )
    return (
        f"its columns ({listed}) match no known layout; give their roles, such as `--column prompt=NAME --column "
        "chosen=NAME --column rejected=NAME`, or `response_a`, `response_b` and `winner`, or `response` and `thumb` "
        "(in a recipe or Python, `columns`). If the header is missing, NAME is a position from 1. If the answers are "
        "in another file, give it as `--answers FILE`"
    )

"""Reads preferences and prompts from what a notebook has at hand: a path, a DataFrame, a Dataset or a list.

pandas and datasets are slow to import, so this module loads neither until it has to make a DataFrame.
"""

import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from pydantic import ValidationError

from rlhf_core.data.export import DETAIL_COLUMNS, PAIR_COLUMNS, VoteRow, vote_rows
from rlhf_core.data.formats.tables import OTHER_COLUMNS, QUOTED_CELLS, remove_formula_quotes, require_distinct_names
from rlhf_core.data.layouts.columns import find_columns
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import Comparison, Message, PromptRow, as_json
from rlhf_core.data.rows import MAX_NESTING, BadSource, PlacedRows, Reading, TableRow, column_key, numbered, too_deep
from rlhf_core.data.settings import PreferenceSource, PromptSettings, Source
from rlhf_core.errors import InputError
from rlhf_core.settings import describe_errors

if TYPE_CHECKING:
    import pandas as pd

SourceSettings = TypeVar("SourceSettings", bound=Source)


def preferences_from(data: object, **options: Any) -> Reading[Comparison]:
    """Read comparisons from a path, a Hub name, a DataFrame, a `datasets.Dataset` or a list of dictionaries.

    `options` are the keys of a preference source in a recipe, such as `columns`. For a table in memory, `source` is
    the name that its votes and its error messages carry.
    """
    settings = _source_settings(PreferenceSource, data, options)
    return read_preferences(settings, _rows_in_memory(data, settings))


def prompts_from(data: object, **options: Any) -> Reading[PromptRow]:
    """Read prompts from anything that `preferences_from` takes, or from a list or Series of texts or conversations.

    `options` are the keys of a recipe's `prompts` section, such as `column`.
    """
    settings = _source_settings(PromptSettings, data, options)
    return read_prompts(settings, _rows_in_memory(data, settings))


def comparisons_frame(comparisons: Iterable[Comparison]) -> "pd.DataFrame":
    """Return a table with a row for each vote on a pair of answers, which `preferences_from` can read back.

    It has `prompt`, `response_a`, `response_b` and `winner`, then any details that some vote has, such as
    `annotator`, then the source's other columns. Those that only some rows have, or whose names would be taken for
    part of a vote, are gathered in a dictionary under `other_columns`.
    """
    import pandas as pd

    rows = list(vote_rows(comparisons))
    table = {name: [row.cells[name] for row in rows] for name in PAIR_COLUMNS}
    for name in DETAIL_COLUMNS:
        values = [row.cells[name] for row in rows]
        default = "unknown" if name == "voter_kind" else None
        if any(value != default for value in values):
            table[name] = values
    shown_names = _extra_columns_to_show(rows)
    for name in shown_names:
        table[name] = [row.extra[name] for row in rows]
    leftovers = [_without(row.extra, shown_names) for row in rows]
    if any(leftovers):
        table[OTHER_COLUMNS] = leftovers
    return pd.DataFrame(table)


def ratings_frame(comparisons: Iterable[Comparison]) -> "pd.DataFrame":
    """Return a table with a row for each lone verdict on one answer, which `preferences_from` can read back."""
    import pandas as pd

    rows = []
    for comparison in comparisons:
        for vote in comparison.votes:
            if vote.good is not None:
                rows.append((as_json(comparison.prompt), comparison.texts[0], vote.good, vote.voter, vote.criterion))
    return pd.DataFrame(rows, columns=["prompt", "response", "label", "annotator", "criterion"])


def _extra_columns_to_show(rows: Sequence[VoteRow]) -> list[str]:
    """Return the extra columns that every row has and that would not change how a table of votes is read."""
    if not rows:
        return []
    no_mapping = PreferenceSource(source="votes")
    vote_names = [*PAIR_COLUMNS, *DETAIL_COLUMNS, OTHER_COLUMNS, QUOTED_CELLS]
    vote_roles = find_columns(vote_names, no_mapping)
    shown_names: list[str] = []
    for name in rows[0].extra:
        names_so_far = [*vote_names, *shown_names]
        is_taken = column_key(name) in map(column_key, names_so_far)
        has_role = find_columns([*names_so_far, name], no_mapping) != vote_roles
        if not is_taken and not has_role and all(name in row.extra for row in rows):
            shown_names.append(name)
    return shown_names


def _without(columns: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in columns.items() if name not in names}


def _source_settings(section: type[SourceSettings], data: object, options: dict[str, Any]) -> SourceSettings:
    """Check the options as a recipe's would be, with the path or the table's name as their `source`."""
    if isinstance(data, str | os.PathLike):
        if "source" in options:
            raise InputError(f"`source` names a table in memory, and {data} has a name already. Leave it out.")
        source = _location(data)
    else:
        source = f"the {type(data).__name__}"
    try:
        return section.model_validate({"source": source, **options})
    except ValidationError as error:
        raise InputError(f"{source} cannot be read with these options: {describe_errors(error)}") from None


def _location(data: str | os.PathLike[str]) -> str:
    """Return a path or Hub name as a recipe would give it. A `Path` is made absolute, so it is never a Hub name."""
    if isinstance(data, str) and not data.startswith("~"):
        return data
    return str(Path(data).expanduser().absolute())


def _rows_in_memory(data: Any, settings: Source) -> PlacedRows | None:
    """Return the rows of a table or list as plain Python values, or None if `data` is a path or a Hub name."""
    if isinstance(data, str | os.PathLike):
        return None
    if _is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        if settings.split not in data:
            splits = ", ".join(map(str, data))
            raise InputError(f"{settings.source} has no split '{settings.split}'. Give `split`, one of {splits}.")
        data = data[settings.split]
    if _is_instance(data, "datasets", "Dataset", "IterableDataset"):
        data = data.with_format(None)  # it may be set to give tensors, or to hide columns
    if _is_instance(data, "pandas", "DataFrame"):
        return _frame_rows(data, settings.source)
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(
            f"{settings.source} cannot be read. Give a path, a pandas DataFrame, a datasets.Dataset or a list of rows."
        )
    return ((place, _plain_row(row, settings.source, place)) for place, row in numbered(data))


def _is_instance(value: object, module_name: str, *class_names: str) -> bool:
    """Do `isinstance` without importing the classes' module. Until that is imported, no instance can exist."""
    module = sys.modules.get(module_name)
    return any(isinstance(value, getattr(module, class_name, ())) for class_name in class_names)


def _frame_rows(frame: "pd.DataFrame", source: str) -> PlacedRows:
    """Yield a DataFrame's rows. A named index counts as a column, and an unnamed one only helps to place a row."""
    labels = frame.index
    index_names = [name for name in labels.names if name is not None and name not in frame.columns]
    if index_names:
        frame = frame.reset_index(index_names)
    names = [str(name) for name in frame.columns]
    try:
        require_distinct_names(names)
    except BadSource as problem:
        raise InputError(f"{source}: {problem}") from None
    for number, (label, *cells) in enumerate(frame.set_axis(labels).itertuples(name=None), 1):
        place = f"row {number} (index {label})"
        row = TableRow(_plain_row(dict(zip(names, cells, strict=True)), source, place))
        remove_formula_quotes(row)
        yield place, row


def _plain_row(row: object, source: str, place: str) -> Any:
    try:
        return _plain_value(row, depth=0)
    except BadSource as problem:
        raise InputError(f"{source}, {place}: {problem}") from None


def _plain_value(value: Any, depth: int) -> Any:
    """Return a value as a file would hold it: arrays and tuples as lists, and every kind of missing value as None."""
    if type(value) is str:
        return value
    if depth > MAX_NESTING:
        raise too_deep()
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")  # in nanoseconds, `tolist` would make it an integer
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars, a Series, a tensor
        value = value.tolist()
    if isinstance(value, Message):
        return asdict(value)
    if isinstance(value, Mapping):
        return {str(key): _plain_value(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain_value(item, depth + 1) for item in value]
    return None if _is_missing(value) else value


def _is_missing(value: object) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")
    return pandas is not None and (value is pandas.NA or value is pandas.NaT)

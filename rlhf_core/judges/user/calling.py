"""Calling a judge that a user wrote: naming it in any error that it raises, and checking what it returns."""

import math
import re
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rlhf_core.credentials import hide_secrets
from rlhf_core.errors import InputError, PassingFault, brief, may_pass
from rlhf_core.judges.base import Score, ScoresWithParts, sum_of_parts
from rlhf_core.plugins import Plugin, at_line

TOTAL_NAMES = ("score", "reward", "total")
LARGEST_SCORE = 1e15  # training squares scores and gradients, in fp32


@contextmanager
def naming_errors(judge: Plugin) -> Iterator[None]:
    """Raise the user's errors again with the judge's name and the line: as a PassingFault if a retry may help."""
    try:
        yield
    except (Exception, SystemExit) as error:
        error_type = PassingFault if may_pass(error) else InputError
        problem = f"The judge {judge.name} raised{at_line(error, judge.file)}: {brief(error)}"
        if "thread" in str(error) and threading.current_thread() is not threading.main_thread():
            problem += " (it ran in a background thread, as rewards do with `optimize.overlap`)"
        # Prefect logs an error's whole chain of causes.
        has_secret = any(hide_secrets(line) != line for line in traceback.format_exception(error))
        raise error_type(problem) from (None if has_secret else error)


def checked_scores(judge: Plugin, result: Any, responses: Sequence[str]) -> list[Score]:
    """The judge's result as floats. Raises InputError unless it has a finite number, or None, for each response.

    None is an abstention. Named parts may come as a dictionary of lists, or as a dictionary for each response. Those
    that apply are added up, unless one of them is called `score`, `reward` or `total`.
    """
    parts = _as_parts(result)
    if parts is None:
        return _checked_values(judge, result, responses)
    checked = {_curve_name(name): _checked_values(judge, values, responses) for name, values in parts.items()}
    total_name = next((name for name in TOTAL_NAMES if name in checked), None)
    added = [checked.pop(total_name)] if total_name else list(checked.values())
    totals = [sum_of_parts(values) for values in zip(*added, strict=True)]
    if total_name:
        return ScoresWithParts(totals, checked)
    # A part that a response's dictionary leaves out has not failed, as one that is None may have.
    terms = _as_parts(result, missing=0.0) or {}
    return ScoresWithParts(totals, checked, [_checked_values(judge, values, responses) for values in terms.values()])


def _as_parts(result: Any, missing: Score = None) -> Mapping[Any, Any] | None:
    """Each named part's values. None if the result has no parts."""
    if isinstance(result, Mapping):
        return result or None
    if not isinstance(result, list | tuple) or not all(row is None or isinstance(row, Mapping) for row in result):
        return None
    rows = [row or {} for row in result]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name, missing) for row in rows] for name in names} or None


def _curve_name(name: Any) -> str:
    """The name with only the characters that a metric's name may have."""
    return re.sub(r"[^\w-]+", "_", str(name))[:80] or "_"


def _checked_values(judge: Plugin, result: Any, responses: Sequence[str]) -> list[Score]:
    remedy = "It must return one finite number for each response, or None where it has no verdict."
    values = as_list(result)
    if values is None:
        raise InputError(f"The judge {judge.name} returned {type(result).__name__}. {remedy}")
    if len(values) != len(responses):
        raise InputError(
            f"The judge {judge.name} returned {len(values)} score(s) for {len(responses)} response(s). {remedy}"
        )
    for value, response in zip(values, responses, strict=True):
        if value is not None and not _is_finite_number(value):
            raise InputError(f"The judge {judge.name} returned {value!r:.60} for {response[:60]!r}. {remedy}")
        if value is not None and abs(value) > LARGEST_SCORE:
            raise InputError(
                f"The judge {judge.name} returned {float(value):g} for {response[:60]!r}, which is too large a score "
                f"to train on. Keep scores within ±{LARGEST_SCORE:g}, and return None for an answer that has none."
            )
    return [None if value is None else float(value) for value in values]


def as_list(result: Any) -> list[Any] | None:
    """The items of a list, array, tensor or iterator. None for anything that is not an ordered run of values."""
    if isinstance(result, str | bytes | Mapping | set):
        return None
    try:
        return list(result)
    except TypeError:
        return None


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False

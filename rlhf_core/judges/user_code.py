"""Calling a judge that a user wrote: naming it in any error that it raises, and checking what it returns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rlhf_core.errors import InputError, PassingFault, brief
from rlhf_core.plugins import Plugin, at_line

# Errors that a retry may get past. They are matched by name, so that those of Python, requests, httpx and the API
# clients all count without being imported.
_TRANSIENT = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "APIConnectionError", "RateLimitError"}


@contextmanager
def naming_errors(judge: Plugin) -> Iterator[None]:
    """Raise the user's errors again with the judge's name and the line: as a PassingFault if a retry may help."""
    try:
        yield
    except (Exception, SystemExit) as error:
        class_names = {base.__name__ for base in type(error).__mro__}
        error_type = PassingFault if class_names & _TRANSIENT else InputError
        raise error_type(f"The judge {judge.name} raised{at_line(error, judge.file)}: {brief(error)}") from error


def checked_scores(judge: Plugin, result: Any, responses: Sequence[str]) -> list[float]:
    """The judge's result as floats. Raises InputError unless it is one finite number for each response."""
    remedy = "It must return one finite number for each response."
    values = as_list(result)
    if values is None:
        raise InputError(f"The judge {judge.name} returned {type(result).__name__}. {remedy}")
    if len(values) != len(responses):
        raise InputError(
            f"The judge {judge.name} returned {len(values)} score(s) for {len(responses)} response(s). {remedy}"
        )
    for value, response in zip(values, responses, strict=True):
        if not _is_finite_number(value):
            raise InputError(f"The judge {judge.name} returned {value!r:.60} for {response[:60]!r}. {remedy}")
    return [float(value) for value in values]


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

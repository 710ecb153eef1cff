"""Turning the arguments of the Python API into the settings, prompts and judges that the stages take."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rlhf_core.data.in_memory import prompts_from
from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.judges.base import AnswerScorer, Scorer
from rlhf_core.judges.user.function import FunctionScorer, looks_for_reasoning
from rlhf_core.plugins import Plugin
from rlhf_core.runtime.console import say
from rlhf_core.settings import describe_errors

T = TypeVar("T")


def validated(section: type[T], keys: Mapping[str, Any]) -> T:
    """Keywords as a section of a recipe. Raises InputError, with the nearest key's name for a misspelt one."""
    try:
        return TypeAdapter(section).validate_python(dict(keys), context={"folder": Path.cwd(), "overrides": ()})
    except ValidationError as error:
        raise InputError(describe_errors(error)) from None


def prompt_rows(prompts: object) -> list[PromptRow]:
    """The prompts of a file, a table or a list. Rows that cannot be read are named and left out."""
    reading = prompts_from(prompts)
    for remark in reading.remarks():
        say(f"{reading.source}: {remark}")
    return reading.records


def every_prompt_row(prompts: object) -> list[PromptRow]:
    """Like `prompt_rows`, for a result that must line up with the prompts: a row that cannot be read is an error."""
    if isinstance(prompts, list | tuple) and not prompts:
        return []
    if isinstance(prompts, str) and not Path(prompts).suffix[1:].isalnum():
        raise InputError(f"The prompts are one text, {prompts[:40]!r}. Give a list of them, or the path of a file.")
    reading = prompts_from(prompts)
    if reading.skipped:
        raise InputError(f"Every prompt must be readable here. {' '.join(reading.remarks())}")
    return reading.records


def texts(responses: Any, count: int) -> list[str]:
    """A list, Series or column of exactly `count` strings, as a list."""
    values: Sequence[Any] = [responses] if isinstance(responses, str) else list(responses)
    if len(values) != count:
        raise InputError(f"There are {count} prompt(s) and {len(values)} response(s). Give one response for each.")
    for number, value in enumerate(values, 1):
        if not isinstance(value, str):
            raise InputError(f"Response {number} is {value!r:.40}. Give a string for each prompt.")
    return list(values)


def function_scorer(function: Any) -> Scorer:
    """A function of (prompts, responses) as a scorer, with the same checks as one that a recipe names."""
    name = getattr(function, "__name__", type(function).__name__)
    file = inspect.getfile(function) if inspect.isfunction(function) else ""
    plugin = Plugin(function, name, name, Path(file))
    return FunctionScorer(plugin) if looks_for_reasoning(plugin) else AnswerScorer(FunctionScorer(plugin))

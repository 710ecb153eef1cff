"""The user's Python function as a judge."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request, Score, all_responses
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import SECONDS_FOR_A_FUNCTION, FunctionFormat, FunctionJudge
from rlhf_core.judges.user.calling import checked_scores, naming_errors
from rlhf_core.judges.user.function_arguments import FunctionArguments
from rlhf_core.plugins import Plugin, at_line, load_plugin
from rlhf_core.runtime.console import say_once
from rlhf_core.runtime.time_limit import OutOfTime, call_within

if TYPE_CHECKING:
    from rlhf_core.models.storage.catalog import ModelCatalog

# What `completion[0]["content"]` and its like raise when they are given a text, and `completion.strip()` a list.
ERRORS_OF_FORMAT = (TypeError, IndexError, AttributeError)
_READS_A_MESSAGE = re.compile(r"""\[(0|-1)\](\[|\.get\()["']content["']""")


class FunctionScorer:
    """Scores a batch by one call of a function. `function_arguments.py` says what it is given."""

    def __init__(
        self, function: Plugin, timeout: float = SECONDS_FOR_A_FUNCTION, text_format: FunctionFormat | None = None
    ) -> None:
        self.name = function.name
        self.identity = function.identity
        self._function = function
        self._timeout = timeout
        self._arguments = FunctionArguments(function)
        # TRL passes texts or messages as its data set has them, so a function in its style may expect either.
        self._format = text_format or (None if self._arguments.is_trl_style else "text")

    def score(self, requests: Sequence[Request]) -> list[Score]:
        result = self._call(requests, self._format) if self._format else self._call_in_either_format(requests)
        return checked_scores(self._function, result, all_responses(requests))

    def _call_in_either_format(self, requests: Sequence[Request]) -> Any:
        """Try the likelier format, and the other if the function fails on it. The one that works is kept."""
        # A function that catches its own errors would score texts 0 for ever, so its source is looked at first.
        reads_messages = _READS_A_MESSAGE.search(_source_of(self._function.value))
        formats: list[FunctionFormat] = ["messages", "text"] if reads_messages else ["text", "messages"]
        failures: dict[str, InputError] = {}
        for text_format in formats:
            try:
                result = self._call(requests, text_format)
            except InputError as error:
                if not failures and not isinstance(error.__context__, ERRORS_OF_FORMAT):
                    raise
                failures[text_format] = error
            else:
                self._format = text_format
                return result
        raise InputError(f"Given texts: {failures['text']}\n  Given lists of messages: {failures['messages']}")

    def _call(self, requests: Sequence[Request], text_format: FunctionFormat) -> Any:
        positional, keywords = self._arguments.build(requests, as_turns=text_format == "messages")
        try:
            with naming_errors(self._function):
                return call_within(self._timeout, partial(self._function.value, *positional, **keywords))
        except OutOfTime as error:
            raise InputError(
                f"The judge {self.name} was stopped{at_line(error, self._function.file)}, after {self._timeout:g} s on "
                f"{len(all_responses(requests))} answer(s). If it needs longer, raise its `timeout`."
            ) from None


def load_function(
    target: str, timeout: float = SECONDS_FOR_A_FUNCTION, text_format: FunctionFormat | None = None
) -> FunctionScorer:
    """Import `FILE.py:NAME` as a scorer. The file is run again only after an edit, since it may load a model."""
    file = Path(target.rpartition(":")[0])
    if not file.is_file():
        raise InputError(f"The judge's file {file} does not exist. In a recipe, it is relative to the recipe.")
    return FunctionScorer(load_plugin(target, "function"), timeout, text_format)


class FunctionKind(JudgeKind[FunctionJudge]):
    """`kind: function`. Its identity is the function's name and the hash of its code."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        scorer = load_function(self.settings.function)
        options = f" ({self.settings.format})" if self.settings.format else ""
        if self._reads_reasoning_unasked():
            options += " (with reasoning)"
        return Judge(self.settings, scorer.name, scorer.identity + options)

    def load(self, context: JudgeContext) -> FunctionScorer:
        return load_function(self.settings.function, self.settings.timeout, self.settings.format)

    def check(self, rows: Sequence[PromptRow]) -> None:
        load_function(self.settings.function)

    def shows_reasoning(self) -> bool:
        return super().shows_reasoning() or self._reads_reasoning_unasked()

    def _reads_reasoning_unasked(self) -> bool:
        return not self.settings.sets("sees_reasoning") and looks_for_reasoning(load_plugin(self.settings.function))


def looks_for_reasoning(function: Plugin) -> bool:
    """Whether a function's source names the tags around reasoning, which it would never find in an answer alone."""
    text = _source_of(function.value)
    if inspect.isfunction(function.value):  # its pattern may be a constant of the file
        text += str(list(inspect.getclosurevars(function.value).globals.values()))
    if "think>" not in text:
        return False
    say_once(f"{function.name} names the `think` tags, so it gets whole replies, as with `sees_reasoning: true`.")
    return True


def _source_of(function: Any) -> str:
    with suppress(OSError, TypeError):  # not every callable has source text
        return inspect.getsource(function)
    return ""

"""The user's Python function as a judge."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_core.console import say_once
from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request, all_responses
from rlhf_core.judges.function_arguments import FunctionArguments
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import SECONDS_FOR_A_FUNCTION, FunctionFormat, FunctionJudge
from rlhf_core.judges.time_limit import OutOfTime, call_within
from rlhf_core.judges.user_code import checked_scores, naming_errors
from rlhf_core.plugins import Plugin, at_line, load_plugin

if TYPE_CHECKING:
    from rlhf_core.models.catalog import ModelCatalog

# What `completion[0]["content"]` and its like raise when they are given a text.
ERRORS_ON_TEXT = (TypeError, IndexError, AttributeError)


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

    def score(self, requests: Sequence[Request]) -> list[float]:
        result = self._call(requests, self._format) if self._format else self._call_in_either_format(requests)
        return checked_scores(self._function, result, all_responses(requests))

    def _call_in_either_format(self, requests: Sequence[Request]) -> Any:
        """Pass texts. If the function takes them for messages and fails, pass messages, now and from now on."""
        try:
            return self._call(requests, "text")
        except InputError as error:
            if not isinstance(error.__cause__, ERRORS_ON_TEXT):
                raise
            failure_on_text = error
        try:
            result = self._call(requests, "messages")
        except InputError as error:
            raise InputError(f"Given texts: {failure_on_text}\n  Given lists of messages: {error}") from error
        self._format = "messages"
        return result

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
    """`kind: function`. Its identity is the function's name and the hash of its file."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        scorer = load_function(self.settings.function)
        options = f" ({self.settings.format})" if self.settings.format else ""
        return Judge(self.settings, scorer.name, scorer.identity + options)

    def load(self, context: JudgeContext) -> FunctionScorer:
        scorer = load_function(self.settings.function, self.settings.timeout, self.settings.format)
        if not self.settings.sets("sees_reasoning"):
            _warn_if_it_looks_for_reasoning(load_plugin(self.settings.function))
        return scorer

    def check(self, rows: Sequence[PromptRow]) -> None:
        load_function(self.settings.function)


def _warn_if_it_looks_for_reasoning(function: Plugin) -> None:
    with suppress(OSError, TypeError):  # not every callable has source text
        if "think>" in inspect.getsource(function.value):
            say_once(
                f"Warning: {function.name} mentions the tags around reasoning, and gets only the answer that follows "
                "them. To give it the whole reply, set the judge's `sees_reasoning: true`."
            )

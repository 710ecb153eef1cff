"""The user's Python function as a judge."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_core.data.records import PromptRow, as_dicts, as_json, prompt_text
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request, all_responses
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import FunctionJudge
from rlhf_core.judges.user_code import checked_scores, naming_errors
from rlhf_core.plugins import Plugin, load_plugin

if TYPE_CHECKING:
    from rlhf_core.models.catalog import ModelCatalog


class FunctionScorer:
    """Scores by calling `function(prompts, responses)`, with `messages` and `rows` too if it declares them."""

    def __init__(self, function: Plugin) -> None:
        self.name = function.name
        self.identity = function.identity
        self._function = function
        signature = inspect.signature(function.value)
        self._keywords = [keyword for keyword in ("messages", "rows") if keyword in signature.parameters]
        try:
            signature.bind([], [], **dict.fromkeys(self._keywords))
        except TypeError as error:
            raise InputError(f"The judge {self.name} must take (prompts, responses): {error}.") from error

    def score(self, requests: Sequence[Request]) -> list[float]:
        """Call the function once, with lists that have one entry for each response."""
        responses = all_responses(requests)
        request_of_response = [request for request in requests for _ in request.responses]
        prompts = [prompt_text(request.prompt) for request in request_of_response]
        keywords: dict[str, list[Any]] = {}
        if "messages" in self._keywords:
            keywords["messages"] = [as_dicts(request.prompt) for request in request_of_response]
        if "rows" in self._keywords:
            keywords["rows"] = [_copy_of_row(request) for request in request_of_response]
        with naming_errors(self._function):
            result = self._function.value(prompts, list(responses), **keywords)
            if inspect.isgenerator(result):
                result = list(result)  # its code runs only now
        return checked_scores(self._function, result, responses)


def _copy_of_row(request: Request) -> dict[str, Any]:
    """The prompt with its other columns, copied so that the function cannot change the stored ones."""
    return {"prompt": as_json(request.prompt), **copy.deepcopy(dict(request.row))}


def load_function(target: str) -> FunctionScorer:
    """Import `FILE.py:NAME` as a scorer. The file is run again only after an edit, since it may load a model."""
    file = Path(target.rpartition(":")[0])
    if not file.is_file():
        raise InputError(f"The judge's file {file} does not exist. In a recipe, it is relative to the recipe.")
    return FunctionScorer(load_plugin(target, "function"))


class FunctionKind(JudgeKind[FunctionJudge]):
    """`kind: function`. Its identity is the function's name and the hash of its file."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        scorer = load_function(self.settings.function)
        return Judge(self.settings, scorer.name, scorer.identity)

    def load(self, context: JudgeContext) -> FunctionScorer:
        return load_function(self.settings.function)

    def check(self, rows: Sequence[PromptRow]) -> None:
        load_function(self.settings.function)

"""The user's Python function as a judge."""

import copy
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rlhf_core.data.records import as_dicts, as_json, prompt_text
from rlhf_core.errors import InputError, PassingFault, brief
from rlhf_core.hashing import hash_file
from rlhf_core.judges.base import Request

# By name, so that Python's own, requests', httpx's and the API clients' all count.
_PASSING = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "APIConnectionError", "RateLimitError"}


def load_function(target: str) -> "FunctionScorer":
    """Imported once for each content of the file: a judge may load a model of its own."""
    file = Path(target.rpartition(":")[0])
    if not file.is_file():
        raise InputError(f"The judge's file {file} does not exist. In a recipe, it is relative to the recipe.")
    return _imported(target, hash_file(file))


@cache
def _imported(target: str, sha256: str) -> "FunctionScorer":
    return FunctionScorer(target, sha256)


class FunctionScorer:
    """`FILE.py:NAME`, called as `NAME(prompts, responses)`, with `messages` and `rows` if it declares them."""

    def __init__(self, target: str, sha256: str) -> None:
        file, _, name = target.rpartition(":")
        self._path = Path(file)
        self.name = f"{self._path.name}:{name}"
        self.identity = f"{name}@sha256:{sha256}"
        self._function = self._import(name)
        signature = inspect.signature(self._function)
        self._wants = [option for option in ("messages", "rows") if option in signature.parameters]
        try:
            signature.bind([], [], **dict.fromkeys(self._wants))
        except TypeError as error:
            raise InputError(f"The judge {self.name} must take (prompts, responses): {error}.") from error

    def _import(self, name: str) -> Callable[..., Any]:
        module = ModuleType(f"rlhf_judge_{self.identity[-12:]}")
        module.__file__ = str(self._path)
        sys.modules[module.__name__] = module
        if (folder := str(self._path.resolve().parent)) not in sys.path:
            sys.path.append(folder)  # for the modules beside it
        try:
            # Compiled from source: cached bytecode can be stale after a quick edit, and would not match the hash.
            exec(compile(self._path.read_bytes(), str(self._path), "exec"), vars(module))
        except (Exception, SystemExit) as error:
            raise InputError(f"{self._path} failed on import{self._where(error)}: {brief(error)}") from error
        function = getattr(module, name, None)
        if not callable(function):
            raise InputError(f"{self._path} defines no function named '{name}'.")
        return function

    def score(self, requests: Sequence[Request]) -> list[float]:
        owners = [request for request in requests for _ in request.responses]
        responses = [text for request in requests for text in request.responses]
        options: dict[str, list[Any]] = {}
        if "messages" in self._wants:
            options["messages"] = [as_dicts(owner.prompt) for owner in owners]
        if "rows" in self._wants:
            options["rows"] = [{"prompt": as_json(owner.prompt), **copy.deepcopy(dict(owner.row))} for owner in owners]
        try:
            result = self._function([prompt_text(owner.prompt) for owner in owners], list(responses), **options)
            result = list(result) if inspect.isgenerator(result) else result
        except (Exception, SystemExit) as error:
            kind = PassingFault if _PASSING & {base.__name__ for base in type(error).__mro__} else InputError
            raise kind(f"The judge {self.name} raised{self._where(error)}: {brief(error)}") from error
        return self._checked(result, responses)

    def _checked(self, result: Any, responses: Sequence[str]) -> list[float]:
        remedy = "It must return one finite number for each response."
        try:
            if isinstance(result, str | bytes | Mapping | set):
                raise TypeError
            values = list(result)
        except TypeError:
            raise InputError(f"The judge {self.name} returned {type(result).__name__}. {remedy}") from None
        if len(values) != len(responses):
            raise InputError(
                f"The judge {self.name} returned {len(values)} score(s) for {len(responses)} response(s). {remedy}"
            )
        for value, response in zip(values, responses, strict=True):
            try:
                finite = math.isfinite(value)
            except (TypeError, ValueError, OverflowError):
                finite = False
            if not finite:
                raise InputError(f"The judge {self.name} returned {value!r:.60} for {response[:60]!r}. {remedy}")
        return [float(value) for value in values]

    def _where(self, error: BaseException) -> str:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(self._path)]
        return f" at line {lines[-1]}" if lines else ""

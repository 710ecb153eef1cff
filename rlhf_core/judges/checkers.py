"""Verifiable rewards: an answer scores 1 if it passes, and otherwise 0."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.data.rows import take_column
from rlhf_core.errors import InputError, brief
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import CheckerSettings, MathJudge, RegexJudge

Test = Callable[[str], bool]
SECONDS_TO_PARSE = 5
_FINAL = re.compile(r"(?<!#)#### *([^\n]+)\s*$")  # how GSM8K marks its result
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


class Checker:
    def __init__(self, settings: CheckerSettings) -> None:
        self._settings = settings
        self._test_for = lru_cache(4096)(self._make_test)

    def score(self, requests: Sequence[Request]) -> list[float]:
        tests = [self._test(PromptRow(request.prompt, request.row)) for request in requests]
        return [float(test(text)) for request, test in zip(requests, tests, strict=True) for text in request.responses]

    def require_rows(self, rows: Iterable[PromptRow]) -> None:
        """Refuse now a prompt that could not be checked later."""
        for row in rows:
            self._test(row)

    def _test(self, row: PromptRow) -> Test:
        own = self._settings
        rule = own.rule if own.column is None else take_column(dict(row.extra), own.column)
        try:
            if rule is None or rule == "":
                others = ", ".join(row.extra) or "none"
                raise ValueError(f"it has no `{own.column}` (its other columns: {others}); set the judge's `column`")
            return self._test_for(rule if isinstance(rule, str) else json.dumps(rule))
        except ValueError as error:
            prompt = prompt_text(row.prompt)[:60]
            raise InputError(f"The `{own.kind}` judge cannot check the prompt {prompt!r}: {error}.") from error

    def _make_test(self, rule: str) -> Test:
        if isinstance(own := self._settings, MathJudge):
            return _same_result(rule)
        return _matching(rule, whole=own.whole) if isinstance(own, RegexJudge) else _valid_json(rule)


def _same_result(reference: str) -> Test:
    from math_verify import verify

    if not (expected := _result(reference)):
        raise ValueError(f"its reference {reference[-60:]!r} holds no number or formula")
    return lambda text: verify(expected, _result(text), timeout_seconds=_time_limit())


def _result(text: str) -> list[Any]:
    """What follows a closing `####`; else what is boxed or called the answer; else the last number or formula."""
    from math_verify import parse

    read = partial(parse, parsing_timeout=_time_limit())
    final = match[1] if (match := _FINAL.search(text)) else text
    bare_latex = "\\" in final and "$" not in final and "\\boxed" not in final and not re.search(r"\s[a-z]{3}", final)
    return read(f"${final}$" if bare_latex else final) or read(text)


def _time_limit() -> int | None:
    """math-verify times itself by a signal, which only the main thread can have."""
    return SECONDS_TO_PARSE if threading.current_thread() is threading.main_thread() else None


def _matching(pattern: str, *, whole: bool) -> Test:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern[:60]!r} is not a regular expression ({error})") from error
    return lambda text: (compiled.fullmatch if whole else compiled.search)(text.strip()) is not None


def _valid_json(schema_text: str) -> Test:
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        kind = validators.validator_for(schema := json.loads(schema_text))
        kind.check_schema(schema)
    except (SchemaError, TypeError, ValueError) as error:
        raise ValueError(f"the schema is not valid ({brief(error)})") from error
    validator = kind(schema, registry=Registry())  # an empty one, so that a `$ref` fetches nothing

    def test(text: str) -> bool:
        body = fenced[1] if (fenced := _FENCED.fullmatch(text.strip())) else text
        try:
            return validator.is_valid(json.loads(body, parse_constant=_not_json))
        except (ValueError, OverflowError, RecursionError):
            return False
        except Unresolvable as error:
            raise InputError(
                f"The `json` judge's schema refers to {error.ref}. Put that in the schema itself."
            ) from error

    return test


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)

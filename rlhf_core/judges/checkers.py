"""Verifiable rewards: an answer scores 1 if it passes a test, and otherwise 0."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NoReturn

from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.data.rows import take_column
from rlhf_core.errors import InputError, brief
from rlhf_core.hashing import digest
from rlhf_core.judges.base import Request, Score
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.settings import CheckerSettings
from rlhf_core.models.catalog import ModelCatalog

AnswerTest = Callable[[str], bool]
SECONDS_TO_PARSE = 5
_FINAL_RESULT = re.compile(r"(?<!#)#### *([^\n]+)\s*$")  # how GSM8K marks its result
_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_WORD = re.compile(r"\s[a-z]{3}")


class Checker:
    """Scores answers by a rule: a reference result, a regular expression or a JSON Schema.

    The rule is either in the settings, or in a column that gives each prompt its own.
    """

    def __init__(self, settings: CheckerSettings) -> None:
        self._settings = settings
        self._test_for_rule = lru_cache(4096)(self._make_test)

    def score(self, requests: Sequence[Request]) -> list[Score]:
        scores: list[Score] = []
        for request in requests:
            passes = self._test_for_prompt(PromptRow(request.prompt, request.row))
            scores += [float(passes(text)) for text in request.responses]
        return scores

    def require_rows(self, rows: Iterable[PromptRow]) -> None:
        """Raise InputError now for any prompt whose rule is missing or invalid."""
        for row in rows:
            self._test_for_prompt(row)

    def _test_for_prompt(self, row: PromptRow) -> AnswerTest:
        try:
            return self._test_for_rule(self._rule_of(row))
        except ValueError as error:
            prompt = prompt_text(row.prompt)[:60]
            kind = self._settings.kind
            raise InputError(f"The `{kind}` judge cannot check the prompt {prompt!r}: {error}.") from error

    def _rule_of(self, row: PromptRow) -> str:
        """The prompt's rule as text, so that it can be a key of the cache."""
        column = self._settings.column
        rule = self._settings.rule if column is None else take_column(dict(row.extra), column)
        if rule is None or rule == "":
            others = ", ".join(row.extra) or "none"
            raise ValueError(f"it has no `{column}` (its other columns: {others}); set the judge's `column`")
        return rule if isinstance(rule, str) else json.dumps(rule)

    def _make_test(self, rule: str) -> AnswerTest:
        settings = self._settings
        if settings.kind == "math":
            return _math_test(rule)
        if settings.kind == "regex":
            return _regex_test(rule, whole=settings.whole)
        return _json_test(rule)


class CheckerKind(JudgeKind[CheckerSettings]):
    """`kind: math`, `regex` or `json`. Its identity is a hash of its settings."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        kind = self.settings.kind
        return Judge(self.settings, f"the {kind} checker", f"{kind}@{digest(self.settings.model_dump())[:16]}")

    def load(self, context: JudgeContext) -> Checker:
        return Checker(self.settings)

    def check(self, rows: Sequence[PromptRow]) -> None:
        Checker(self.settings).require_rows(rows)


def _math_test(reference: str) -> AnswerTest:
    """A test that an answer's final result equals the reference's."""
    from math_verify import verify

    expected = _parse_result(reference)
    if not expected:
        raise ValueError(f"its reference {reference[-60:]!r} holds no number or formula")
    return lambda text: verify(expected, _parse_result(text), timeout_seconds=_time_limit())


def _parse_result(text: str) -> list[Any]:
    """A text's final result as math-verify reads it, or an empty list.

    That is what follows a closing `####`; else what is boxed or called the answer; else the last number or formula.
    """
    from math_verify import parse

    read = partial(parse, parsing_timeout=_time_limit())
    marked = _FINAL_RESULT.search(text)
    result = marked[1] if marked else text
    if _is_bare_latex(result):
        result = f"${result}$"  # math-verify reads LaTeX only between delimiters
    return read(result) or read(text)


def _is_bare_latex(text: str) -> bool:
    """Whether the text is a LaTeX formula with no delimiters and no prose around it."""
    has_delimiters = "$" in text or "\\boxed" in text
    return "\\" in text and not has_delimiters and not _WORD.search(text)


def _time_limit() -> int | None:
    """The seconds that math-verify may take. It times itself by a signal, which only the main thread can have."""
    return SECONDS_TO_PARSE if threading.current_thread() is threading.main_thread() else None


def _regex_test(pattern: str, *, whole: bool) -> AnswerTest:
    """A test that an answer, without its outer spaces, matches the pattern: as a whole, or anywhere."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern[:60]!r} is not a regular expression ({error})") from error
    find_match = compiled.fullmatch if whole else compiled.search
    return lambda text: find_match(text.strip()) is not None


def _json_test(schema_text: str) -> AnswerTest:
    """A test that an answer is JSON that fits the schema, alone or in one code fence."""
    from jsonschema import SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        schema = json.loads(schema_text)
        validator_class = validators.validator_for(schema)
        validator_class.check_schema(schema)
    except (SchemaError, TypeError, ValueError) as error:
        raise ValueError(f"the schema is not valid ({brief(error)})") from error
    validator = validator_class(schema, registry=Registry())  # an empty registry, so that a `$ref` fetches nothing

    def test(text: str) -> bool:
        fenced = _CODE_FENCE.fullmatch(text.strip())
        body = fenced[1] if fenced else text
        try:
            return validator.is_valid(json.loads(body, parse_constant=_refuse_constant))
        except (ValueError, OverflowError, RecursionError):
            return False
        except Unresolvable as error:
            raise InputError(
                f"The `json` judge's schema refers to {error.ref}. Put that in the schema itself."
            ) from error

    return test


def _refuse_constant(constant: str) -> NoReturn:
    """Refuse NaN and Infinity, which Python's parser accepts and JSON does not have."""
    raise ValueError(constant)

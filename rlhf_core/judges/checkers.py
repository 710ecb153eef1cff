"""Verifiable rewards: an answer scores 1 if it passes a test, and otherwise 0."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NoReturn

from rlhf_core.data.records import PromptRow, prompt_text
from rlhf_core.data.rows import take_column
from rlhf_core.errors import InputError, brief
from rlhf_core.judges.base import Request, Score
from rlhf_core.judges.kind import Judge, JudgeContext, JudgeKind
from rlhf_core.judges.math_results import math_test
from rlhf_core.judges.settings import CheckerSettings
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.runtime.hashing import digest

AnswerTest = Callable[[str], bool]
MATH_VERSION = "math-2"  # in its identity. Raise it when its verdicts change, so that no stage reuses the old ones
_CODE_FENCE = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)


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
            return math_test(rule)
        if settings.kind == "regex":
            return _regex_test(rule, whole=settings.whole)
        return _json_test(rule)


class CheckerKind(JudgeKind[CheckerSettings]):
    """`kind: math`, `regex` or `json`. Its identity is a hash of its settings."""

    def identify(self, catalog: ModelCatalog) -> Judge:
        kind = self.settings.kind
        name = MATH_VERSION if kind == "math" else kind
        return Judge(self.settings, f"the {kind} checker", f"{name}@{digest(self.settings.model_dump())[:16]}")

    def load(self, context: JudgeContext) -> Checker:
        return Checker(self.settings)

    def check(self, rows: Sequence[PromptRow]) -> None:
        Checker(self.settings).require_rows(rows)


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

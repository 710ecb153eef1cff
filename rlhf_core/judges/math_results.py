"""Finding the final result in an answer or a reference, and whether two are equal. math-verify does the algebra."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

SECONDS_TO_PARSE = 5
_MARKED_RESULT = re.compile(r"(?<!#)####(?!#) *([^\n]+)")  # how GSM8K marks its result
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|exp|inf)[A-Za-z]{3,}"
    r"|(?<!\S)(?!pi|ln)[A-Za-z]{2}[:,]? +[-\\$]?\w"  # as in "It is 12", and not in "xy + 1"
    r"|[^\W\d_A-Za-z]{2}"  # in another script
)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b")
_AS_LATEX = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\uff0d": "-", "\u00d7": r"\times ", "\u03c0": r"\pi ", "\u221e": r"\infty "}
    | {"\u00b2": "^2", "\u00b3": "^3"}
)


def math_test(reference: str) -> Callable[[str], bool]:
    """A test that an answer's final result equals the reference's or, of a JSON list of texts, any of them."""
    expected = [_parse_result(text, is_reference=True) for text in _accepted_forms(reference)]
    if not all(expected):
        raise ValueError(f"its reference {reference[-60:]!r} holds no number or formula")

    def test(answer: str) -> bool:
        result = _parse_result(answer)
        return any(_are_equal(one, result) for one in expected)

    return test


def _accepted_forms(reference: str) -> list[str]:
    """`["42"]` and `[42]` are lists of results, and `[2, 5]` is an interval."""
    with suppress(ValueError, RecursionError):
        items = json.loads(reference)
        if isinstance(items, list) and items and (len(items) == 1 or all(isinstance(item, str) for item in items)):
            return [str(item) for item in items]
    return [reference]


def _parse_result(text: str, *, is_reference: bool = False) -> list[Any]:
    """A text's final result as math-verify reads it, or an empty list.

    That is what follows the last `####`; else what is boxed or called the answer; else the last number or formula.
    """
    from math_verify import parse

    text = _SCIENTIFIC.sub(lambda number: format(Decimal(number[0]), "f"), text.translate(_AS_LATEX))
    result = _marked_result(text) or text.strip()
    is_formula = not _WORD.search(_TEXT_COMMAND.sub("", result)) and "\n" not in result
    if is_formula or (is_reference and len(result.split()) == 1):
        # math-verify reads a formula only between delimiters, and would otherwise take one number out of it.
        is_delimited = re.search(r"(?<!\\)\$.*(?<!\\)\$|\\boxed|\\[(\[]", result)
        bare = re.sub(r"(?<![\\a-z])(pi|sqrt|sin|cos|tan|log|ln)(?![a-z])", r"\\\1", result.strip("$ ."))
        bare = re.sub(r"\\sqrt\(([^()]*)\)", r"\\sqrt{\1}", bare.strip("*").replace("**", "^"))
        result = result if is_delimited else f"${bare}$"
    return parse(result, parsing_timeout=_time_limit()) or parse(text, parsing_timeout=_time_limit())


def _marked_result(text: str) -> str | None:
    """What follows the last `####`, unless that is a Markdown heading: words, or a step with a boxed result below."""
    marks = list(_MARKED_RESULT.finditer(text))
    if not marks:
        return None
    result = marks[-1][1].strip()
    below = text[marks[-1].end() :].strip()
    is_heading = "\\boxed" in below or (below and re.match(r"[\W_]*[A-Za-z]{3}|\d+[.)] +\W*[A-Za-z]", result.lstrip()))
    return None if is_heading and not result.startswith("\\") else result


def _are_equal(expected: list[Any], result: list[Any]) -> bool:
    """math-verify's verdict. It rounds to six decimals, so numbers must also agree for their size."""
    from math_verify import verify

    if not result or not verify(expected, result, timeout_seconds=_time_limit()):
        return False
    one, other = (getattr(side[0], "rhs", side[0]) for side in (expected, result))  # `x = 3` gives 3
    if not all(getattr(side, "is_number", False) and side.is_finite for side in (one, other)):
        return True
    size = max(abs(one.evalf()), abs(other.evalf()))
    return bool(size > 1e-3 or abs((one - other).evalf()) <= 1e-3 * size)


def _time_limit() -> int | None:
    """The seconds that math-verify may take. It times itself by a signal, which only the main thread can have."""
    return SECONDS_TO_PARSE if threading.current_thread() is threading.main_thread() else None

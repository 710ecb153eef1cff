"""Finding the final result in an answer or a reference, and whether two are equal. math-verify does the algebra."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

SECONDS_TO_PARSE = 5
_MARKED_RESULT = re.compile(r"(?<!#)####(?!#) *([^\n]+)")  # how GSM8K marks its result
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?!sqrt|sin|cos|tan|log|exp|inf)[A-Za-z]{3,}(?![A-Za-z(]| ?[+^] ?\d)"
    r"|(?<!\S)(?!pi|ln)[A-Za-z]{2}[:,]? +[-\\$]?\w"  # as in "It is 12", and not in "xy + 1"
    r"|^[A-Z]: "  # a speaker, as in "A: 12"
    r"|[^\W\d_A-Za-z]{2}"  # in another script
)
_TEXT_COMMAND = re.compile(r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\s*\{[^{}]*\}")
_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}\b")
# A formula in a sentence: terms with no space in them, joined by operators. A term's letters are no word.
_TERM = r"(?:sqrt|sin|cos|tan|log|ln|\\?pi|\d+(?:\.\d+)?+|[A-Za-z](?![A-Za-z'\u2019])|\([^()\n]{1,60}\))++"
_FORMULA = re.compile(rf"(?<![\w\\'\u2019.,])-?{_TERM}(?: ?(?:[-+*/^=]|\^-) ?-?{_TERM})*+(?!\w|[.,]\d)")
_IS_ALGEBRA = re.compile(
    r"\d(?:[xyzi]|\\?pi)|sqrt|\([^()]*[\da-z], *-?[\da-z][^()]*\)|[a-z] ?[+^] ?[\w(]|[a-z] ?- ?\d|[a-z]/\d"
)
_LONE_LETTER = re.compile(r"(?<=answer is )\(?([A-Za-z])\)?(?=\.?$)", re.IGNORECASE)
_HAS_LATEX = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\boxed|\\[(\[]")
_OR = re.compile(r",? (?:or|and) ")
_SCALED = re.compile(r"(\d+(?:\.\d+)?) (thousand|million|billion|trillion)\b")
_POWER_OF_TEN = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_VULGAR_FRACTION = re.compile(r"[\u00bc-\u00be\u2150-\u215e]")
_MIXED_NUMBER = re.compile(r"(?<![\w.,/^])(\d{1,9}) (\d{1,9})/(\d{1,9})(?![\w/])")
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
        if answer.strip(" .\n") == reference.strip(" .\n"):
            return True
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

    text = _with_plain_numbers(text)
    result = _marked_result(text) or text.strip()
    parts = _OR.split(result)
    is_formula = not any(_WORD.search(_TEXT_COMMAND.sub("", part)) for part in parts) and "\n" not in result
    # math-verify reads a formula only between delimiters, and would otherwise take one number out of it.
    if not _HAS_LATEX.search(result):
        if is_formula or (is_reference and len(result.split()) == 1):
            result = _as_latex(", ".join(parts))
        else:
            result = _FORMULA.sub(_delimit_algebra, _LONE_LETTER.sub(r"$\1$", result))
    return parse(result, parsing_timeout=_time_limit()) or parse(text, parsing_timeout=_time_limit())


def _with_plain_numbers(text: str) -> str:
    """The text with numbers such as `1e-5`, `1.5 million` and `3 1/2` in forms that math-verify reads whole."""
    text = _VULGAR_FRACTION.sub(lambda one: " " + normalize("NFKC", one[0]).replace("\u2044", "/"), text)
    text = _MIXED_NUMBER.sub(lambda one: f"{int(one[1]) * int(one[3]) + int(one[2])}/{one[3]}", text)
    text = _SCALED.sub(lambda one: f"{one[1]}e{_POWER_OF_TEN[one[2]]}", text)
    text = re.sub(r"\u221a(?:\(([^()]*)\)|(\d+|[a-z]))", r"sqrt(\1\2)", text)
    return _SCIENTIFIC.sub(lambda number: format(Decimal(number[0]), "f"), text.translate(_AS_LATEX))


def _as_latex(formula: str) -> str:
    formula = re.sub(r"(?<![\\a-z])(pi|sqrt|sin|cos|tan|log|ln)(?![a-z])", r"\\\1", formula.strip("$ ."))
    formula = re.sub(r"\\sqrt\(([^()]*)\)", r"\\sqrt{\1}", formula.strip("*").replace("**", "^"))
    return f"${formula}$"


def _delimit_algebra(formula: re.Match[str]) -> str:
    """A formula from a sentence as LaTeX, unless it is plain arithmetic or has words in its brackets."""
    is_algebra = _IS_ALGEBRA.search(formula[0]) and not _WORD.search(formula[0])
    return _as_latex(formula[0]) if is_algebra else formula[0]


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

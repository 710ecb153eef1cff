"""Finding personal details in a text: email addresses, phone numbers, card numbers and keys.

Phone numbers are known by Google's libphonenumber, cards by python-stdnum's check digit, and keys by the patterns of
detect-secrets. None of them needs a model or a network, and none finds a name or a street address.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from rlhf_core.credentials import secret_spans

# Where a phone number that has no country code may be from.
REGIONS = ("US", "GB", "DE", "FR", "ES", "IT", "NL", "IN", "AU", "BR", "JP", "CN")

_LETTERS = "0-9A-Za-z\u00c0-\u052f"  # not `\w`, which would take in the sentence around an address in Chinese
_CHINESE = "\u3400-\u9fff"
_EMAIL = re.compile(
    rf"(?<!\\)[{_LETTERS}](?:[{_LETTERS}_.%+'-]|\\_){{0,63}}(?:@|%40)(?!\dx\.)"  # `logo@2x.png` is a picture
    rf"(?:[{_LETTERS}-]{{1,63}}\.){{1,8}}[A-Za-z]{{2,24}}"
    rf"|[{_CHINESE}]{{1,8}}@[{_CHINESE}]{{1,20}}\.(?:[A-Za-z]{{2,24}}|[{_CHINESE}]{{2}})"
)
_MANY_DIGITS = re.compile(r"[+(]{0,2}\d(?:[ \u00a0()./\u2010-\u2015-]{0,3}\d){6,40}")
_DATE_OR_DECIMAL = re.compile(
    r"\(?(?:\d\d[./-]\d\d[./-]\d{4}|\d{4}-\d\d-\d\d|(?:19|20)\d\d-\d{4}|\d+\.\d+(?!\.))(?!\d)"
)
_CARD = re.compile(
    r"(?<!\d)(?<!\d\.)[2-6]\d{3}(?P<gap>[ \u00a0.-]{0,3})(?:\d{4}(?P=gap)\d{4}(?P=gap)\d{4}|\d{6}(?P=gap)\d{4,5})(?!\d)"
)
_AMERICAN_PHONE = re.compile(
    r"(?<![0-9A-Za-z+-])(?:\+?1[ .-]?)?(?:\(\d{3}\) ?|[2-9]\d\d |\d{3}[.-])\d{3}[ .-]\d{4}(?![\d-])"
)
_SPEAKS_OF_A_PHONE = re.compile(
    r"(?i)(?:phone|\btel\b|\bcall|mobile|\bcell\b|\btext me|whatsapp|\bsms\b|\bfax\b|\breach\b|my number)"
)
_NAMES_ANOTHER_NUMBER = re.compile(r"(?i)\b(?:order|invoice|ticket|tracking|parcel)(?:\W+(?:number|no|id|is))*\W*$")
_STARTS_AS_A_PHONE = re.compile(r"\(?\+|\(\d{1,5}\)|0\d*\D")
_LIKE_A_TOKEN = re.compile(r"\d|(?=[A-Z]*[a-z])(?=[a-z]*[A-Z])[A-Za-z]{30}")
_LONG_WORD = re.compile(r"(?:Bearer )?[!-~]{20,2048}")
_REST_OF_A_KEY = re.compile(r"[\w+/=-]*", re.ASCII)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:[\w\s+/=:,\\]|-(?!-))*(?:-----END [A-Z ]*-----)?"
)
_UNUSED = ("IPPublicDetector", "PrivateKeyDetector", "BasicAuthDetector")  # they find other things, or less


@dataclass(frozen=True)
class Detail:
    """One personal detail, and where it is in its text."""

    kind: str  # EMAIL, PHONE, CARD or KEY
    start: int
    end: int
    value: str  # the same however the detail is spelled


def find_details(text: str) -> list[Detail]:
    """Return a text's details from left to right. None overlaps another."""
    found = list(_keys(text))
    if "@" in text or "%40" in text:
        found += [Detail("EMAIL", *match.span(), match[0].casefold()) for match in _EMAIL.finditer(text)]
    if _MANY_DIGITS.search(text):
        found += [*_cards(text), *_phones(text)]
    kept: list[Detail] = []
    for detail in sorted(found, key=lambda detail: (detail.start, -detail.end)):
        if not kept or detail.start >= kept[-1].end:
            kept.append(detail)
    return kept


def _cards(text: str) -> Iterator[Detail]:
    from stdnum import luhn

    for match in _CARD.finditer(text):
        digits = re.sub(r"\D", "", match[0])
        if luhn.is_valid(digits):
            yield Detail("CARD", *match.span(), digits)


def _phones(text: str) -> Iterator[Detail]:
    """Yield numbers with a country code, those that are written as phone numbers are, and those that are called so.

    Ten digits with nothing else to go by are as likely an order's number, which the conversation needs.
    """
    from phonenumbers import Leniency, PhoneNumberMatcher

    for match in _AMERICAN_PHONE.finditer(text):
        yield Detail("PHONE", *match.span(), re.sub(r"\D", "", match[0])[-10:])
    for run in _MANY_DIGITS.finditer(text):
        before, after = text[max(0, run.start() - 60) : run.start()], text[run.end() : run.end() + 25]
        is_called_so = _SPEAKS_OF_A_PHONE.search(f"{before} {after}") and not _NAMES_ANOTHER_NUMBER.search(before)
        if _DATE_OR_DECIMAL.match(run[0]) or not (_STARTS_AS_A_PHONE.match(run[0]) or is_called_so):
            continue
        for region in REGIONS:
            phones = list(PhoneNumberMatcher(run[0], region, Leniency.POSSIBLE))
            for phone in phones:
                national = str(phone.number.national_number).lstrip("0")
                yield Detail("PHONE", run.start() + phone.start, run.start() + phone.end, national)
            if phones:
                break


def _keys(text: str) -> Iterator[Detail]:
    for match in _PRIVATE_KEY.finditer(text):
        yield Detail("KEY", *match.span(), match[0])
    for word in _LONG_WORD.finditer(text):
        if not _LIKE_A_TOKEN.search(word[0]):
            continue
        spans = [*secret_spans(word[0])]
        for pattern in _key_patterns():
            spans += [(match.start(), _end_of_key(word[0], match.end())) for match in pattern.finditer(word[0])]
        for start, end in spans:
            yield Detail("KEY", word.start() + start, word.start() + end, word[0][start:end])


def _end_of_key(word: str, matched: int) -> int:
    """A pattern is only meant to tell that a key is there, and may stop short of its end."""
    rest = _REST_OF_A_KEY.match(word, matched)
    return rest.end() if rest else matched


@cache
def _key_patterns() -> list[re.Pattern[str]]:
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors: list[type] = list(get_mapping_from_secret_type_to_class().values())
    lists = [getattr(detector, "denylist", ()) for detector in detectors if detector.__name__ not in _UNUSED]
    return [pattern for patterns in lists if isinstance(patterns, list | tuple) for pattern in patterns]

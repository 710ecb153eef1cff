"""Recognising keys, tokens and passwords, so that none is stored or printed.

Settings are logged to MLflow, and messages to Prefect. A secret is known by the name that it is given, such as
`api_key`, or by its own shape, such as the password in an address.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "[hidden]"
SHORTEST_SECRET = 8  # local servers take placeholders such as "x", and replacing those would only damage a message

_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|pwd|passphrase|secrets?|credentials?|authorization|auth|bearer|cookie|dsn"
    r"|(api|access|secret|private|license|subscription|account|client|app|admin|openai|anthropic)_?keys?"
    r"|(api|access|auth|refresh|session|sas|hf|hub|github)_?token)(_\d+)?$"
)
# `answer_key` and `stop_token` are ordinary settings, and `judge_key` is not.
_MAYBE_SECRET_NAME = re.compile(
    r"(^|_)(keys?|token|(?<!must_)pass|pat|headers?|webhook(_url)?|connection_string)(_\d+)?$"
)
_NAMED = r"(?:key|token|secret|password|pwd|sig|signature|credential)"
_SECRET_SHAPES = re.compile(
    r"(?<=://)(?P<login>[^/\s]+)(?=@)"  # https://user:password@host
    rf"|[?&;][\w-]*{_NAMED}=(?P<query>[^&;\s\"']+)"  # ?api_key=…
    rf"|(?:--[\w-]*{_NAMED}[= ]+|\b(?-i:[A-Z_]*{_NAMED.upper()})=)[\"']?(?P<option>[^$\s\"'][^\s\"']*)"  # in a command
    r"|\bBearer (?P<bearer>[\w.~+/=-]{16,})"
    r"|(?<![\w/.-])(?P<token>(?-i:sk-|hf_|gsk_|ghp_|xai-|AIza|AKIA)(?=[\w-]*(?-i:[A-Z\d]))[\w-]{16,})",
    re.IGNORECASE,
)
_remembered: set[str] = set()


def is_secret_name(name: object) -> bool:
    """Whether a setting of this name can only be a credential, whose value changes no result."""
    return _SECRET_NAME.search(_snake_case(name)) is not None


def without_secrets(settings: Any, *, is_secret: bool = False) -> Any:
    """A copy of nested settings that is fit to store. Any text that may be a secret is hidden."""
    if isinstance(settings, Mapping):
        return {
            name: without_secrets(value, is_secret=is_secret or _may_be_secret(name, value))
            for name, value in settings.items()
        }
    if isinstance(settings, list | tuple):
        return type(settings)(without_secrets(value, is_secret=is_secret) for value in settings)
    if is_secret and settings and not isinstance(settings, bool):
        return HIDDEN
    return hide_secrets(settings) if isinstance(settings, str) else settings


def remember_secrets(settings: Any) -> None:
    """Have `hide_secrets` know the secrets in these nested settings, wherever this process later meets them."""
    _remembered.update(_secrets_in(settings))


def hide_secrets(text: str) -> str:
    """The text without the secrets that were remembered, that are in the environment, or that show by their shape."""
    for secret in sorted({*_remembered, *_secrets_in(os.environ)}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _SECRET_SHAPES.sub(_hide_group, text)


def _hide_group(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _secrets_in(settings: Any, name: object = "") -> Iterator[str]:
    """Yield the values that are safe to replace in any text: those that could not be an ordinary word or a path."""
    if isinstance(settings, Mapping):
        for inner_name, value in settings.items():
            yield from _secrets_in(value, name if is_secret_name(name) else inner_name)
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from _secrets_in(value, name)
    elif isinstance(settings, str) and len(settings) >= SHORTEST_SECRET and not settings.startswith("/"):
        is_word = re.fullmatch(r"[a-z_ ]+", settings) is not None
        if is_secret_name(name) or (_may_be_secret(name, settings) and not is_word):
            yield settings.strip()


def _may_be_secret(name: object, value: Any) -> bool:
    is_number = isinstance(value, int | float)
    return is_secret_name(name) or (not is_number and _MAYBE_SECRET_NAME.search(_snake_case(name)) is not None)


def _snake_case(name: object) -> str:
    """`apiKey` and `X-API-Key` become `api_key` and `x_api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)).lower()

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
    r"(^|_)(password|passwd|pwd?|passphrase|secrets?|credentials?|authorization|auth|bearer|cookie|dsn|jwt"
    r"|(api|access|secret|private|license|subscription|account|client|app|admin|openai|anthropic)_?keys?"
    r"|(api|access|auth|refresh|session|sas|hf|hub|github)_?token)"
    r"(?!\w*_(env|var|variable|name|file|path|dir|url|type|mode|method|enabled)$)(_|$)"  # such as `api_key_env`
)
# `answer_key` and `stop_token` are ordinary settings, and `judge_key` is not.
_MAYBE_SECRET_NAME = re.compile(
    r"(^|_)(keys?|token|(?<!must_)pass|pat|headers?|webhook(_url)?|connection_string)(_\d+)?$"
)
_NAMED = r"(?:key|token|secret|password|pwd|sig|signature|credential|auth|code|jwt)"
_SECRET_SHAPES = re.compile(
    r"(?<=://)(?P<login>[^/\s]+|[^/\s:]+:(?!\d+/)\S+)(?=@)"  # https://user:password@host
    rf"|[?&;][\w-]*{_NAMED}=(?P<query>[^&;\s\"']+)"  # ?api_key=…
    r"|\b(?:password|pwd)=(?P<connection>[^;\s\"']+)"  # host=… password=…
    r"|\"[\w-]*(?:api[_-]?key|_token|secret|password|authorization)\": *\"(?P<json>[^\"]+)"
    r"|(?:--[\w-]*(?:key|token|secret|password)[= ]+|\b(?-i:[A-Z_]*(?:KEY|TOKEN|SECRET|PASSWORD|PWD))=)"  # in a command
    r"[\"']?(?P<option>[^$\s\"'][^\s\"']*)"
    r"|\bBearer (?P<bearer>[\w.~+/=-]{16,})"
    r"|(?<![\w/.-])(?P<token>(?-i:sk-|hf_|gsk_|ghp_|xai-|AIza|AKIA)(?=[\w-]*(?-i:[A-Z\d]))[\w-]{16,})",
    re.IGNORECASE,
)
_remembered: set[str] = set()


def is_secret_name(name: object) -> bool:
    """Whether a setting of this name is taken for a credential, whatever its value."""
    return _SECRET_NAME.search(_snake_case(name)) is not None


def changes_no_result(name: object, value: Any) -> bool:
    """Whether a setting is surely a key to a service. The `secret` or `password` of a guessing game may be none."""
    is_key = re.search(r"key|token|jwt", _snake_case(name)) is not None and isinstance(value, str)
    return is_key and is_secret_name(name)


def without_secrets(settings: Any, *, is_secret: bool = False) -> Any:
    """A copy of nested settings that is fit to store. Any text that may be a secret is hidden."""
    is_secret = is_secret or _names_a_secret_beside_it(settings)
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


def secret_spans(text: str) -> list[tuple[int, int]]:
    """The start and the end of each secret that shows by its shape."""
    return [match.span(match.lastgroup or 0) for match in _SECRET_SHAPES.finditer(text)]


def _hide_group(match: re.Match[str]) -> str:
    start, end = match.span(match.lastgroup or 0)
    return match.string[match.start() : start] + HIDDEN + match.string[end : match.end()]


def _secrets_in(settings: Any, name: object = "") -> Iterator[str]:
    """Yield the values that are safe to replace in any text: those that could not be an ordinary word or a path."""
    if _names_a_secret_beside_it(settings):
        yield from _secrets_in(settings["value"] if isinstance(settings, Mapping) else settings[1], "secret")
    elif isinstance(settings, Mapping):
        for inner_name, value in settings.items():
            yield from _secrets_in(value, name if is_secret_name(name) else inner_name)
    elif isinstance(settings, list | tuple):
        for value in settings:
            yield from _secrets_in(value, name)
    elif isinstance(settings, str) and len(settings) >= SHORTEST_SECRET and not settings.startswith("/"):
        is_ordinary = re.fullmatch(r"[a-z_ ]+|[\w./-]+\.[a-z]{2,7}", settings) is not None  # words, or a file's name
        if is_secret_name(name) or (_may_be_secret(name, settings) and not is_ordinary):
            yield settings.strip()


def _names_a_secret_beside_it(settings: Any) -> bool:
    """Whether this is a header in the form `[NAME, VALUE]` or `{name: NAME, value: VALUE}`, with a secret's name."""
    if isinstance(settings, Mapping):
        return "value" in settings and is_secret_name(settings.get("name", ""))
    is_pair = isinstance(settings, list | tuple) and len(settings) == 2 and isinstance(settings[0], str)
    return is_pair and " " not in settings[0] and is_secret_name(settings[0])


def _may_be_secret(name: object, value: Any) -> bool:
    is_number = isinstance(value, int | float)
    return is_secret_name(name) or (not is_number and _MAYBE_SECRET_NAME.search(_snake_case(name)) is not None)


def _snake_case(name: object) -> str:
    """`apiKey` and `X-API-Key` become `api_key` and `x_api_key`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", str(name)).lower()

"""Reading what an OpenAI-compatible API sends back: the reply's text, or why a request failed.

Providers share no status or error code for most failures, so their wording is all that there is to go by.
"""

import re
from enum import Enum, auto
from typing import Any


class Cause(Enum):
    """Why a request failed, where trying it again cannot help."""

    CREDIT = auto()  # the account cannot pay, or has reached the limit on its spending
    QUOTA = auto()  # a day's or a month's calls are used up
    KEY = auto()
    TEXT = auto()  # this question is too long, is flagged, or needs too long a reply
    UNCLEAR = auto()  # this question, or the settings of them all


_CREDIT = re.compile(
    r"insufficient.(quota|balance|credits?|funds)|credit balance|(out of|no|all available) credits"
    r"|(usage|spend|spending|billing|hard|key).limit|budget.{0,20}exceeded|exceeded.{0,20}budget",
    re.IGNORECASE,
)
# Not "quota" alone: some providers say that of a limit for each minute, which passes.
_QUOTA = re.compile(r"per.?(day|month)|daily|monthly|\b[RT]PD\b", re.IGNORECASE)
_KEY = re.compile(
    r"(invalid|incorrect|missing|expired|bad|wrong).{0,3}api.?key|api.?key.{0,12}(not.valid|invalid|expired|not.found)"
    r"|valid api.?key",
    re.IGNORECASE,
)
_TEXT = re.compile(
    r"context.?(length|size|window)|too long|content.?(filter|policy|management)|invalid_prompt|limit was reached",
    re.IGNORECASE,
)
_OVER_A_MINUTES_TOKENS = re.compile(r"request.too.large|reduce (your|the) (message|prompt)", re.IGNORECASE)


def lasting_cause(status: int, body: str) -> Cause | None:
    """The cause of a failed request. None if it may pass, as a rate limit may, or if it is not one of these."""
    if status == 402 or (status < 500 and _CREDIT.search(body)):
        return Cause.CREDIT
    if status == 429:
        if _OVER_A_MINUTES_TOKENS.search(body):
            return Cause.UNCLEAR  # the cap on the reply counts too
        return Cause.QUOTA if _QUOTA.search(body) else None
    if status in (401, 403) or (status == 400 and _KEY.search(body)):
        return Cause.KEY
    if status == 413 or (status < 500 and _TEXT.search(body)):
        return Cause.TEXT
    return Cause.UNCLEAR if status in (400, 422) else None


def reply_text(completion: Any, *, keep_if_cut: bool = False) -> str:
    """The text of a chat completion's JSON, or "" if it was cut off or filtered. Raises ValueError for other JSON."""
    try:
        choices = completion["choices"]
        if not choices:
            return ""
        choice = choices[0]
        finish_reason = str(choice.get("finish_reason")).lower()
        if finish_reason.startswith("content_filter") or (finish_reason.startswith("length") and not keep_if_cut):
            return ""
        content = (choice.get("message") or {}).get("content") or ""
        if isinstance(content, list):  # typed parts, among which a reasoning model puts its thinking
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        return content.encode(errors="replace").decode()  # JSON can hold lone surrogates, and SQLite cannot
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("not a chat completion") from error

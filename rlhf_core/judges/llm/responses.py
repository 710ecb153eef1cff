"""Reading what an OpenAI-compatible API sends back: the reply's text, how long to wait, and why a request failed."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx

# Providers share no status or error code for these, so their wording is all that there is to go by.
_ABOUT_THE_TEXT = re.compile(
    r"context.?(length|size|window)|too long|content.?(filter|policy|management)|invalid_prompt|limit was reached",
    re.IGNORECASE,
)
# Not "quota" alone: some providers say that of a rate limit, which passes.
_OUT_OF_CREDIT = re.compile(r"insufficient_quota|credit balance", re.IGNORECASE)


def reply_text(response: httpx.Response) -> str:
    """The text of a chat completion, or "" if it was cut off or filtered. Raises ValueError for any other body."""
    try:
        choices = response.json()["choices"]
        if not choices:
            return ""
        choice = choices[0]
        finish_reason = str(choice.get("finish_reason")).lower()
        if finish_reason.startswith(("length", "content_filter")):
            return ""
        content = (choice.get("message") or {}).get("content") or ""
        if isinstance(content, list):  # typed parts, among which a reasoning model puts its thinking
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        return content.encode(errors="replace").decode()  # JSON can hold lone surrogates, and SQLite cannot
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("not a chat completion") from error


def seconds_to_wait(response: httpx.Response) -> float:
    """How long the server asks to be left alone: in `retry-after-ms`, or in `Retry-After` as seconds or a date."""
    with suppress(ValueError):
        return float(response.headers.get("retry-after-ms", "")) / 1000
    retry_after = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(retry_after)
    with suppress(ValueError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    return 0.0


def is_out_of_credit(response: httpx.Response) -> bool:
    """Whether a request failed because the account cannot pay, which no wait will mend."""
    return response.status_code == 402 or bool(_OUT_OF_CREDIT.search(response.text))


def blames_the_text(response: httpx.Response) -> bool:
    """Whether a failed request says that its own text was the cause: too long, flagged, or needing too long a reply."""
    return response.status_code == 413 or bool(_ABOUT_THE_TEXT.search(response.text))

"""Asking a language model through any OpenAI-compatible chat API, with several calls at once and retries."""

import asyncio
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NoReturn
from urllib.parse import urlsplit

import httpx

from rlhf_core.errors import InputError, RlhfError
from rlhf_core.judges.llm.asking import Call, OnReply, Refused
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.settings import LanguageModel

FIRST_WAIT_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60
LONGEST_RETRY_AFTER_SECONDS = 900
POLL_SECONDS = 0.2  # how soon a waiting worker notices a failure or an interrupt
# OpenAI's key goes to any other host only when the recipe says so.
_HOSTS_GIVEN_OPENAI_KEY = ("api.openai.com", "localhost", "127.0.0.1", "::1")
# A request refused for its own text costs one vote. Any other refusal would be the same for all of them.
# Servers share no status or error code for this, so their wording is all that there is to go by.
_ABOUT_THE_TEXT = re.compile(r"context.?(length|size|window)|too long|content.?(filter|policy|management)", re.I)


class _Retryable(Exception):
    """A fault that another try may get past."""


class Endpoint:
    """The backend for a model at `base_url`. The API key is read from the environment, and kept out of all text."""

    def __init__(self, settings: LanguageModel) -> None:
        self._settings = settings
        self._key_variable = _key_variable(settings)
        self._key = os.environ.get(self._key_variable, "").strip()
        if settings.api_key_env and not self._key:
            raise InputError(f"The judge's key is missing: set the environment variable {self._key_variable}.")
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"The key in {self._key_variable} has spaces or characters that no key has.")
        self._max_tokens_field = "max_tokens"
        self._paused_until = 0.0  # a Retry-After header holds back every worker
        self._failure: BaseException | None = None  # once it is set, no worker starts another call

    def ask(self, calls: Sequence[Call], budget: Budget, on_reply: OnReply) -> None:
        """Make the calls, `concurrency` at a time, until they are done, the budget is spent or one fails for good."""
        self._failure = None
        # In a thread, because the caller may be in an event loop already, as a notebook is.
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(asyncio.run, self._ask_all(iter(calls), budget, on_reply)).result()
            except BaseException as error:
                self._failure = error  # such as Ctrl-C: this tells the thread to stop
                raise
        if self._failure:
            raise self._failure

    async def _ask_all(self, calls: Iterator[Call], budget: Budget, on_reply: OnReply) -> None:
        """Run workers that share one iterator of calls, and wait for them unless the caller is interrupted."""
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits()) as client:
            workers = [
                asyncio.create_task(self._work(client, calls, budget, on_reply))
                for _ in range(self._settings.concurrency)
            ]
            while not all(worker.done() for worker in workers):
                await asyncio.wait(workers, timeout=POLL_SECONDS)
                interrupted = self._failure is not None and not isinstance(self._failure, RlhfError)
                if interrupted:
                    return
            await asyncio.gather(*workers)

    async def _work(self, client: httpx.AsyncClient, calls: Iterator[Call], budget: Budget, on_reply: OnReply) -> None:
        """Make calls one after another, until none is left or none may be made."""
        for call in calls:
            try:
                reply = await self._post_with_retries(client, call, budget)
                if reply is None:
                    return
                on_reply(call, reply)
            except Refused as refusal:
                on_reply(call, refusal)
            except RlhfError as error:
                # Raised only at the end, so that the other workers finish the calls that they have paid for.
                self._failure = self._failure or error

    async def _post_with_retries(self, client: httpx.AsyncClient, call: Call, budget: Budget) -> str | None:
        """The reply to one call. None if the budget is spent or another worker has failed."""
        attempts = self._settings.retries + 1
        retry_at = 0.0
        for attempt in range(attempts):
            await self._wait_until(retry_at)
            if self._failure or not budget.charge():
                return None
            try:
                return await self._post(client, call, budget)
            except _Retryable as fault:
                cause = str(fault)
                backoff = min(LONGEST_BACKOFF_SECONDS, FIRST_WAIT_SECONDS * 2**attempt)
                retry_at = time.monotonic() + backoff * random.uniform(0.5, 1)
        raise RlhfError(f"{self._subject} failed {attempts} time(s): {cause}. Its replies so far are kept for a rerun.")

    async def _wait_until(self, moment: float) -> None:
        """Sleep until that monotonic time, and through any pause that the server asked for. A failure ends the wait."""
        while not self._failure:
            remaining = max(moment, self._paused_until) - time.monotonic()
            if remaining <= 0:
                return
            await asyncio.sleep(min(remaining, POLL_SECONDS))

    async def _post(self, client: httpx.AsyncClient, call: Call, budget: Budget) -> str:
        """Send one request that has been charged already, and refund it if the server did no work."""
        settings = self._settings
        max_tokens_field = self._max_tokens_field  # as it is sent: another worker may change it meanwhile
        body = {
            "model": settings.model,
            "messages": [{"role": "user", "content": call.question}],
            "temperature": settings.sampling_temperature,
            max_tokens_field: settings.max_tokens,
        }
        try:
            async with asyncio.timeout(settings.timeout):
                response = await client.post(f"{settings.base_url}/chat/completions", json=body)
        except TimeoutError:
            raise _Retryable(f"no reply within {settings.timeout:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if isinstance(error, httpx.ConnectError):
                budget.refund()
            raise _Retryable(self._without_key(f"{type(error).__name__} {error}")) from None
        if response.is_success:
            return self._reply_text(response)
        budget.refund()
        wants_newer_field = response.status_code == 400 and "max_completion_tokens" in response.text
        if wants_newer_field and max_tokens_field == "max_tokens":
            self._max_tokens_field = "max_completion_tokens"  # OpenAI's newer models take no other
            raise _Retryable("it does not take `max_tokens`")
        self._raise_for_status(response)

    def _reply_text(self, response: httpx.Response) -> str:
        """The text of a chat completion, or "" if `max_tokens` cut it off."""
        try:
            choice = response.json()["choices"][0]
            if choice.get("finish_reason") == "length":
                return ""
            text = choice["message"].get("content") or ""
            storable = text.encode(errors="replace").decode()  # JSON can hold lone surrogates, and SQLite cannot
            return self._without_key(storable)
        except (ValueError, LookupError, TypeError, AttributeError):
            start = self._without_key(response.text)[:100]
            raise _Retryable(f"its reply is not a chat completion ({start!r})") from None

    def _raise_for_status(self, response: httpx.Response) -> NoReturn:
        """Raise the error that says what to do about a failed request: retry it, skip it, or stop."""
        status = response.status_code
        body = " ".join(self._without_key(response.text).split())[:300]
        if status in (408, 409, 429) or status >= 500:
            wait = _retry_after(response)
            if wait > LONGEST_RETRY_AFTER_SECONDS:
                raise RlhfError(f"{self._subject} asks for a wait of {wait:.0f} s. Run the command again after that.")
            self._paused_until = max(self._paused_until, time.monotonic() + wait)
            raise _Retryable(f"HTTP {status} {body}")
        if status in (401, 403):  # the body is left out: servers quote part of the key in it
            raise InputError(f"{self._subject} refused access (HTTP {status}). Check the key in {self._key_variable}.")
        if status == 413 or _ABOUT_THE_TEXT.search(body):
            raise Refused(f"HTTP {status} {body}")
        raise InputError(f"{self._subject} answered HTTP {status} {body}. Check its `base_url` and `model`.")

    @property
    def _subject(self) -> str:
        """The words with which an error about this endpoint starts."""
        return f"The judge at {self._settings.base_url}"

    def _without_key(self, text: str) -> str:
        # Local servers take placeholders such as "x", and replacing those would only damage the text.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _key_variable(settings: LanguageModel) -> str:
    """The environment variable with the API key. Where there is none, words that stand for it in messages."""
    if settings.api_key_env:
        return settings.api_key_env
    if urlsplit(settings.base_url or "").hostname in _HOSTS_GIVEN_OPENAI_KEY:
        return "OPENAI_API_KEY"
    return "the variable that `api_key_env` names"


def _retry_after(response: httpx.Response) -> float:
    """The seconds that the Retry-After header asks to wait, which it gives as a number or as a date. 0 without one."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0

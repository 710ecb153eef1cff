"""Asking a language model through any OpenAI-compatible chat API, with several calls at once and retries."""

import asyncio
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn
from urllib.parse import urlsplit

import httpx

from rlhf_core.errors import InputError, RlhfError
from rlhf_core.judges.llm import responses
from rlhf_core.judges.llm.asking import Call, OnReply, Refused
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.settings import LanguageModel

FIRST_WAIT_SECONDS = 1.0
LONGEST_BACKOFF_SECONDS = 60
LONGEST_WAIT_SECONDS = 900  # for a rate limit to pass
POLL_SECONDS = 0.2  # how soon a waiting worker notices a failure or an interrupt
# OpenAI's key goes to any other host only when the recipe says so.
_HOSTS_GIVEN_OPENAI_KEY = ("api.openai.com", "localhost", "127.0.0.1", "::1")
HARMLESS_QUESTION = "Reply with the word OK."


class _Retryable(Exception):
    """A fault that another try may get past. Each uses up one of `retries`."""


class _RateLimited(Exception):
    """The server asks for fewer requests. Waiting mends that, so it is limited by time and not by `retries`."""


class _BadRequest(Exception):
    """The server rejected a request, in words that do not show whether its text or the settings were at fault."""


class Endpoint:
    """The backend for a model at `base_url`. The API key is read from the environment, and kept out of all text."""

    def __init__(self, settings: LanguageModel) -> None:
        self._settings = settings
        # Many hosted models refuse any temperature, so one that the user did not give is left out.
        self._temperature = settings.temperature
        # So is a cap on the reply, which a reasoning model would spend on its thinking.
        self._max_tokens = settings.max_tokens if settings.sets("max_tokens") else None
        address, _, self._query = (settings.base_url or "").partition("?")
        self._url = f"{address}/chat/completions"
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
        async with httpx.AsyncClient(
            headers=self._key_header(), params=self._query, timeout=None, limits=httpx.Limits()
        ) as client:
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
                reply = await self._reply_to(client, call.question, budget)
                if reply is None:
                    return
                on_reply(call, reply)
            except Refused as refusal:
                on_reply(call, refusal)
            except RlhfError as error:
                # Raised only at the end, so that the other workers finish the calls that they have paid for.
                self._failure = self._failure or error

    async def _reply_to(self, client: httpx.AsyncClient, question: str, budget: Budget) -> str | None:
        """The reply to one question. None if the budget is spent or another worker has failed.

        If the server rejects it and does not say why, a harmless question is sent with the same settings. If that is
        answered, the fault was in the text, and costs one vote. Otherwise it would be the same for every question.
        """
        try:
            return await self._post_with_retries(client, question, budget)
        except _BadRequest as rejection:
            cause = str(rejection)
        try:
            await self._post_with_retries(client, HARMLESS_QUESTION, budget)
        except _BadRequest:
            raise InputError(
                f"{self._subject} answered {cause}. Check its `base_url` and `model`, and remove any `temperature` or "
                "`extra_body` that the model does not take."
            ) from None
        raise Refused(cause)

    async def _post_with_retries(self, client: httpx.AsyncClient, question: str, budget: Budget) -> str | None:
        """Send a question until it is answered, with growing waits. None if no more calls may be made."""
        started = time.monotonic()
        retry_at = started
        backoff = FIRST_WAIT_SECONDS
        faults = 0
        while True:
            await self._wait_until(retry_at)
            if self._failure or not budget.charge():
                return None
            try:
                return await self._post(client, question, budget)
            except _RateLimited as limit:
                waited = time.monotonic() - started
                if waited > LONGEST_WAIT_SECONDS:
                    raise self._gave_up(f"was still rate-limited after {waited:.0f} s: {limit}") from None
            except _Retryable as fault:
                faults += 1
                if faults > self._settings.retries:
                    raise self._gave_up(f"failed {faults} time(s): {fault}") from None
            retry_at = time.monotonic() + backoff * random.uniform(0.5, 1)
            backoff = min(LONGEST_BACKOFF_SECONDS, 2 * backoff)

    def _gave_up(self, reason: str) -> RlhfError:
        return RlhfError(f"{self._subject} {reason}. Its replies so far are kept for a rerun.")

    async def _wait_until(self, moment: float) -> None:
        """Sleep until that monotonic time, and through any pause that the server asked for. A failure ends the wait."""
        while not self._failure:
            remaining = max(moment, self._paused_until) - time.monotonic()
            if remaining <= 0:
                return
            await asyncio.sleep(min(remaining, POLL_SECONDS))

    async def _post(self, client: httpx.AsyncClient, question: str, budget: Budget) -> str:
        """Send one request that has been charged already, and refund it if the server did no work."""
        settings = self._settings
        body = self._body(question)
        try:
            async with asyncio.timeout(settings.timeout):
                response = await client.post(self._url, json=body)
        except TimeoutError:
            raise _Retryable(f"no reply within {settings.timeout:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if isinstance(error, httpx.ConnectError):
                budget.refund()
            raise _Retryable(self._without_key(f"{type(error).__name__} {error}")) from None
        if response.is_success:
            return self._reply_text(response)
        wants_newer_field = response.status_code == 400 and "max_completion_tokens" in response.text
        if wants_newer_field and "max_tokens" in body and "max_tokens" not in settings.extra_body:
            self._max_tokens_field = "max_completion_tokens"  # OpenAI's newer models take no other
            return await self._post(client, question, budget)
        budget.refund()
        self._raise_for_status(response)

    def _body(self, question: str) -> dict[str, object]:
        """The JSON of a request. A field of `extra_body` replaces any of the same name, or removes it if it is null."""
        settings = self._settings
        body: dict[str, object] = {"model": settings.model, "messages": [{"role": "user", "content": question}]}
        if "max_completion_tokens" not in settings.extra_body:
            body[self._max_tokens_field] = self._max_tokens
        body["temperature"] = self._temperature
        body |= settings.extra_body
        return {field: value for field, value in body.items() if value is not None}

    def _key_header(self) -> dict[str, str]:
        """The header that carries the key. Azure, whose address alone may have a query, has a header of its own."""
        if not self._key:
            return {}
        if self._query:
            return {"api-key": self._key}
        return {"Authorization": f"Bearer {self._key}"}

    def _reply_text(self, response: httpx.Response) -> str:
        """The text of a successful response, or "" if it was cut off or filtered."""
        try:
            return self._without_key(responses.reply_text(response))
        except ValueError:
            start = self._without_key(response.text)[:100]
            raise _Retryable(f"its reply is not a chat completion ({start!r})") from None

    def _raise_for_status(self, response: httpx.Response) -> NoReturn:
        """Raise the error that says what to do about a failed request: wait, retry it, skip it, or stop."""
        status = response.status_code
        body = " ".join(self._without_key(response.text).split())[:300]
        cause = f"HTTP {status} {body}"
        if responses.is_out_of_credit(response):
            raise InputError(f"{self._subject} is out of credit ({cause}). Top up the account, and run again.")
        if status in (408, 409, 429) or status >= 500:
            wait = responses.seconds_to_wait(response)
            if wait > LONGEST_WAIT_SECONDS:
                raise RlhfError(f"{self._subject} asks for a wait of {wait:.0f} s. Run the command again after that.")
            self._paused_until = max(self._paused_until, time.monotonic() + wait)
            raise _RateLimited(cause) if status == 429 else _Retryable(cause)
        if status in (401, 403):  # the body is left out: servers quote part of the key in it
            raise InputError(f"{self._subject} refused access (HTTP {status}). Check the key in {self._key_variable}.")
        if responses.blames_the_text(response):
            raise Refused(cause)
        if status in (400, 422):
            raise _BadRequest(cause)
        raise InputError(f"{self._subject} answered {cause}. Check its `base_url` and `model`.")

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

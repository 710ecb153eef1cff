"""Asking a language model through any OpenAI-compatible chat API, with several calls at once."""

import asyncio
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, stop_before_delay, wait_exponential

from rlhf_core.credentials import HIDDEN, SHORTEST_SECRET, hide_secrets, remember_secrets
from rlhf_core.data.records import Prompt
from rlhf_core.data.tools import as_request
from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_core.judges.llm.asking import Call, OnReply, Refused
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.llm.metering import MeteredConnection, OutOfBudget
from rlhf_core.judges.llm.responses import Cause, lasting_cause, reply_text
from rlhf_core.judges.llm_settings import LanguageModel

# The client's retries last some seconds. A rate limit is outwaited for longer, in growing pauses.
FIRST_WAIT_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 60
LONGEST_WAIT_SECONDS = 900
POLL_SECONDS = 0.2  # how soon a waiting worker notices a failure or an interrupt
# OpenAI's key goes to any other host only when the recipe says so.
_HOSTS_GIVEN_OPENAI_KEY = ("api.openai.com", "localhost", "127.0.0.1", "::1")
HARMLESS_QUESTION = "Reply with the word OK."


class _BadRequest(Exception):
    """The server rejected a request, in words that do not show whether its text or the settings were at fault."""


class Endpoint:
    """The backend for a model at `base_url`. The API key is read from the environment, and kept out of all text."""

    def __init__(self, settings: LanguageModel) -> None:
        self._settings = settings
        self._address, _, self._query = (settings.base_url or "").partition("?")
        self._key_variable = _key_variable(settings)
        self._key = os.environ.get(self._key_variable, "").strip()
        if settings.api_key_env and not self._key:
            raise InputError(
                f"The {settings.role}'s key is missing: set the environment variable {self._key_variable}."
            )
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"The key in {self._key_variable} has spaces or characters that no key has.")
        remember_secrets({"api_key": self._key})
        self._fields = settings.request_fields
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
        settings = self._settings
        async with openai.AsyncOpenAI(
            base_url=self._address,
            default_query=dict(parse_qsl(self._query)),
            api_key="sent by the connection",
            timeout=settings.timeout,
            max_retries=settings.retries,
            http_client=MeteredConnection(budget, self._key_header(), settings.timeout),
        ) as client:
            workers = [asyncio.create_task(self._work(client, calls, on_reply)) for _ in range(settings.concurrency)]
            while not all(worker.done() for worker in workers):
                await asyncio.wait(workers, timeout=POLL_SECONDS)
                interrupted = self._failure is not None and not isinstance(self._failure, RlhfError)
                if interrupted:
                    return
            await asyncio.gather(*workers)

    async def _work(self, client: openai.AsyncOpenAI, calls: Iterator[Call], on_reply: OnReply) -> None:
        """Make calls one after another, until none is left or none may be made."""
        for call in calls:
            try:
                reply = await self._reply_to(client, call.question)
                if reply is None:
                    return
                on_reply(call, reply)
            except Refused as refusal:
                on_reply(call, refusal)
            except RlhfError as error:
                # Raised only at the end, so that the other workers finish the calls that they have paid for.
                self._failure = self._failure or error

    async def _reply_to(self, client: openai.AsyncOpenAI, question: Prompt) -> str | None:
        """The reply to one question. None if the budget is spent or another worker has failed.

        If the server rejects it and does not say why, a harmless question is sent with the same settings. If that is
        answered, the fault was in the text, and costs one vote. Otherwise it would be the same for every question.
        """
        try:
            return await self._outwait_rate_limit(client, question)
        except _BadRequest as rejection:
            cause = str(rejection)
        try:
            await self._outwait_rate_limit(client, HARMLESS_QUESTION)
        except _BadRequest:
            raise InputError(
                f"{self._subject} answered {cause}. Check its `base_url` and `model`, and remove any `temperature`, "
                "`max_tokens` or `extra_body` that the model does not take."
            ) from None
        raise Refused(cause)

    async def _outwait_rate_limit(self, client: openai.AsyncOpenAI, question: Prompt) -> str | None:
        """Send a question until no rate limit stops it. None if no more calls may be made."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(openai.RateLimitError),
            wait=_pause_after,
            stop=stop_before_delay(LONGEST_WAIT_SECONDS),
            sleep=self._sleep,
            reraise=True,
        )
        try:
            return await retrying(self._post, client, question)
        except OutOfBudget:
            return None
        except openai.RateLimitError as limit:
            asked = _seconds_asked_for(limit.response)
            wish = f", and asks for a wait of {asked:.0f} s" if asked else ""
            raise self._gave_up(f"is still rate-limited ({_quoted(limit.response)}){wish}") from None

    async def _sleep(self, seconds: float) -> None:
        """Pause, but no longer than until another worker fails."""
        resume_at = time.monotonic() + seconds
        while time.monotonic() < resume_at and not self._failure:
            await asyncio.sleep(min(seconds, POLL_SECONDS))

    async def _post(self, client: openai.AsyncOpenAI, question: Prompt) -> str | None:
        """The reply's text, or "" if it was cut off or filtered. None once another worker has failed."""
        if self._failure:
            return None
        fields = self._fields
        body = {**as_request(question), **fields}
        try:
            response = await client.post("/chat/completions", body=body, cast_to=httpx2.Response)
        except openai.APITimeoutError:
            raise self._failed(f"no reply within {self._settings.timeout:g} s") from None
        except openai.APIConnectionError as error:
            raise self._failed(brief(error.__cause__ or error)) from None
        except openai.APIStatusError as error:
            wants_newer_field = error.status_code == 400 and "max_completion_tokens" in error.response.text
            if not (wants_newer_field and "max_tokens" in fields and "max_tokens" not in self._settings.extra_body):
                self._raise_with_advice(error)
            # OpenAI's newer models take the cap by no other name.
            self._fields = {"max_completion_tokens" if key == "max_tokens" else key: fields[key] for key in fields}
            return await self._post(client, question)
        return self._without_key(reply_text(response.json(), keep_if_cut=self._settings.keeps_cut_replies))

    def _key_header(self) -> dict[str, str]:
        """The header that carries the key. Azure, whose address alone may have a query, has a header of its own."""
        if not self._key:
            return {}
        if self._query:
            return {"api-key": self._key}
        return {"Authorization": f"Bearer {self._key}"}

    def _raise_with_advice(self, error: openai.APIStatusError) -> NoReturn:
        """Raise the error that says what to do about a failed request: wait, skip it, or stop."""
        answer = _quoted(error.response)
        match lasting_cause(error.status_code, error.response.text):
            case Cause.CREDIT:
                remedy = "Top up the account or raise its spending limit, and run again."
                raise InputError(f"{self._subject} is out of credit ({answer}). {remedy}") from None
            case Cause.QUOTA:
                raise self._gave_up(f"has used up its quota ({answer}). Raise that, or wait until it renews") from None
            case Cause.KEY:  # the body is left out: servers quote part of the key in it
                remedy = f"Check the key in {self._key_variable}."
                raise InputError(f"{self._subject} refused access (HTTP {error.status_code}). {remedy}") from None
            case Cause.TEXT:
                raise Refused(answer) from None
            case Cause.UNCLEAR:
                raise _BadRequest(answer) from None
        if isinstance(error, openai.RateLimitError):
            raise error
        if error.status_code in (408, 409) or isinstance(error, openai.InternalServerError):
            raise self._failed(answer) from None
        raise InputError(f"{self._subject} answered {answer}. Check its `base_url` and `model`.") from None

    def _without_key(self, reply: str) -> str:
        return reply.replace(self._key, HIDDEN) if len(self._key) >= SHORTEST_SECRET else reply

    def _failed(self, fault: str) -> RlhfError:
        return self._gave_up(f"failed {self._settings.retries + 1} time(s): {fault}")

    def _gave_up(self, reason: str) -> RlhfError:
        return RlhfError(f"{self._subject} {reason}. Its replies so far are kept for a rerun.")

    @property
    def _subject(self) -> str:
        """The words with which an error about this endpoint starts."""
        return f"The {self._settings.role} at {self._settings.base_url}"


def _pause_after(state: RetryCallState) -> float:
    """A pause that doubles with each rate limit, and is at least as long as the limit asks."""
    limit = state.outcome.exception() if state.outcome else None
    assert isinstance(limit, openai.RateLimitError)
    growing = wait_exponential(FIRST_WAIT_SECONDS, max=LONGEST_PAUSE_SECONDS)
    return max(growing(state), _seconds_asked_for(limit.response))


def _seconds_asked_for(response: httpx2.Response) -> float:
    """How long a rate limit says that it lasts, or 0."""
    for header, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if response.headers.get(header, "").isdecimal():
            return int(response.headers[header]) * seconds
    return 0


def _quoted(response: httpx2.Response) -> str:
    """A response's status and the start of its body, for a message."""
    return f"HTTP {response.status_code} {' '.join(hide_secrets(response.text).split())[:300]}"


def _key_variable(settings: LanguageModel) -> str:
    """The environment variable with the API key. Where there is none, words that stand for it in messages."""
    if settings.api_key_env:
        return settings.api_key_env
    if urlsplit(settings.base_url or "").hostname in _HOSTS_GIVEN_OPENAI_KEY:
        return "OPENAI_API_KEY"
    return "the variable that `api_key_env` names"

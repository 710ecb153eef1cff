"""Any OpenAI-compatible chat API."""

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
from rlhf_core.judges.llm.asking import Call, Done, Refused
from rlhf_core.judges.llm.calls import Budget
from rlhf_core.judges.settings import LanguageModel

FIRST_WAIT_SECONDS = 1.0
LONGEST_WAIT_SECONDS = 900
# A request refused for its own text costs one vote. Any other refusal would be the same for all of them.
_ABOUT_THE_TEXT = re.compile(r"context.?(length|size|window)|too long|content.?(filter|policy|management)", re.I)


class _Passing(Exception):
    """A fault that another try may get past."""


class Endpoint:
    def __init__(self, settings: LanguageModel) -> None:
        self._settings = settings
        # OpenAI's key goes to another provider only when the recipe says so.
        usual = urlsplit(settings.base_url or "").hostname in ("api.openai.com", "localhost", "127.0.0.1", "::1")
        self._variable = settings.api_key_env or (
            "OPENAI_API_KEY" if usual else "the variable that `api_key_env` names"
        )
        self._key = os.environ.get(self._variable, "").strip()
        if settings.api_key_env and not self._key:
            raise InputError(f"The judge's key is missing: set the environment variable {self._variable}.")
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"The key in {self._variable} has spaces or characters that no key has.")
        self._cap_name = "max_tokens"
        self._quiet_until = 0.0  # Retry-After holds back every worker
        self._failure: BaseException | None = None

    def ask(self, calls: Sequence[Call], budget: Budget, done: Done) -> None:
        self._failure = None
        # In a thread, because the caller may be in an event loop already, as a notebook is.
        with ThreadPoolExecutor(1) as thread:
            try:
                thread.submit(asyncio.run, self._ask_all(iter(calls), budget, done)).result()
            except BaseException as error:
                self._failure = error
                raise
        if self._failure:
            raise self._failure

    async def _ask_all(self, calls: Iterator[Call], budget: Budget, done: Done) -> None:
        async def work(client: httpx.AsyncClient) -> None:
            for call in calls:
                try:
                    if (reply := await self._persist(client, call, budget)) is None:
                        return
                    done(call, reply)
                except Refused as refusal:
                    done(call, refusal)
                except RlhfError as error:
                    self._failure = self._failure or error  # the others finish the calls that they have paid for

        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        async with httpx.AsyncClient(headers=headers, timeout=None, limits=httpx.Limits()) as client:
            workers = [asyncio.create_task(work(client)) for _ in range(self._settings.concurrency)]
            while not all(worker.done() for worker in workers):
                await asyncio.wait(workers, timeout=0.2)
                if self._failure and not isinstance(self._failure, RlhfError):
                    return  # interrupted
            await asyncio.gather(*workers)

    async def _persist(self, client: httpx.AsyncClient, call: Call, budget: Budget) -> str | None:
        """None when the budget is spent, or another worker has failed."""
        until = 0.0
        for attempt in range(self._settings.retries + 1):
            while not self._failure and (wait := max(until, self._quiet_until) - time.monotonic()) > 0:
                await asyncio.sleep(min(wait, 0.2))
            if self._failure or not budget.charge():
                return None
            try:
                return await self._post(client, call, budget)
            except _Passing as fault:
                cause = str(fault)
                until = time.monotonic() + min(60, FIRST_WAIT_SECONDS * 2**attempt) * random.uniform(0.5, 1)
        raise RlhfError(
            f"{self._where} failed {attempt + 1} time(s): {cause}. Its replies so far are kept for a rerun."
        )

    async def _post(self, client: httpx.AsyncClient, call: Call, budget: Budget) -> str:
        settings, cap_name = self._settings, self._cap_name
        body = {"model": settings.model, "messages": [{"role": "user", "content": call.question}]}
        options = {"temperature": settings.sampling_temperature, cap_name: settings.max_tokens}
        try:
            async with asyncio.timeout(settings.timeout):
                response = await client.post(f"{settings.base_url}/chat/completions", json=body | options)
        except TimeoutError:
            raise _Passing(f"no reply within {settings.timeout:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            if isinstance(error, httpx.ConnectError):
                budget.refund()
            raise _Passing(self._redacted(f"{type(error).__name__} {error}")) from None
        if response.is_success:
            return self._content(response)
        budget.refund()
        if response.status_code == 400 and cap_name == "max_tokens" and "max_completion_tokens" in response.text:
            self._cap_name = "max_completion_tokens"  # OpenAI's newer models take no other
            raise _Passing("it does not take `max_tokens`")
        self._refusal(response)

    def _content(self, response: httpx.Response) -> str:
        try:
            choice = response.json()["choices"][0]
            text = "" if choice.get("finish_reason") == "length" else choice["message"].get("content") or ""
            return self._redacted(text.encode(errors="replace").decode())
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _Passing(f"its reply is not a chat completion ({self._redacted(response.text)[:100]!r})") from None

    def _refusal(self, response: httpx.Response) -> NoReturn:
        status, said = response.status_code, " ".join(self._redacted(response.text).split())[:300]
        if status in (408, 409, 429) or status >= 500:
            if (wait := _retry_after(response)) > LONGEST_WAIT_SECONDS:
                raise RlhfError(f"{self._where} asks for a wait of {wait:.0f} s. Run the command again after that.")
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
            raise _Passing(f"HTTP {status} {said}")
        if status in (401, 403):  # the body is left out: servers quote part of the key in it
            raise InputError(f"{self._where} refused access (HTTP {status}). Check the key in {self._variable}.")
        if status == 413 or _ABOUT_THE_TEXT.search(said):
            raise Refused(f"HTTP {status} {said}")
        raise InputError(f"{self._where} answered HTTP {status} {said}. Check its `base_url` and `model`.")

    @property
    def _where(self) -> str:
        return f"The judge at {self._settings.base_url}"

    def _redacted(self, text: str) -> str:
        # Local servers take placeholders such as "x", and replacing those would only damage the text.
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text


def _retry_after(response: httpx.Response) -> float:
    """Seconds, or a date."""
    value = response.headers.get("Retry-After", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0.0

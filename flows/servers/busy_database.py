"""Repeating the requests that Prefect's server refuses because its SQLite database is busy.

A transaction that reads and then writes fails at once if another wrote in between. Prefect rolls that transaction back
and answers 503, which asks the client to send the request again. Prefect's Python client does so, but its UI does not,
so a submitted form or a new schedule would be lost.
"""

import logging
import operator
import time
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from tenacity import retry, retry_if_result, wait_fixed

from rlhf_core.errors import brief

SECONDS_TO_KEEP_TRYING = 6
SECONDS_BETWEEN_TRIES = 0.2
_log = logging.getLogger(__name__)


class RetryWhenBusy:
    """ASGI middleware that holds back a 503 and tries the request again. After `seconds`, a 503 is passed on."""

    def __init__(self, app: ASGIApp, seconds: float = SECONDS_TO_KEEP_TRYING) -> None:
        self.app = app
        self.seconds = seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return

        deadline = time.monotonic() + self.seconds
        await self._answer(scope, body, receive, send, deadline)

    @retry(retry=retry_if_result(operator.not_), wait=wait_fixed(SECONDS_BETWEEN_TRIES))
    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send, deadline: float) -> bool:
        """Try a request once. Return False, having sent nothing, if it gets a 503 before the deadline."""
        held_back = False

        async def send_unless_busy(message: Message) -> None:
            nonlocal held_back
            if message["type"] == "http.response.start":
                held_back = message["status"] == HTTPStatus.SERVICE_UNAVAILABLE and time.monotonic() < deadline
            if not held_back:
                await send(message)

        try:
            await self.app(dict(scope), _replay(body, receive), send_unless_busy)  # routing writes to the scope
        except Exception as error:
            # After sending the 503, Starlette raises the error that caused it.
            if not held_back:
                raise
            _log.warning("Trying %s again after %s", scope["path"], brief(error))
        return not held_back


def _replay(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives a body that was already read, and then whatever the client sends next."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return receive_again

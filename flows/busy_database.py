"""Repeating the requests that Prefect's server refuses because its SQLite database is busy.

A transaction that reads and then writes fails at once if another wrote in between. Prefect rolls it back and answers
503. Its Python client then tries again, but its UI does not, so a click on Submit or Cancel would be lost.
"""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)  # in seconds, between one try and the next


class RetryWhenBusy:
    """ASGI middleware that holds back a 503 and tries the request again. The last try's answer is always sent."""

    def __init__(self, app: ASGIApp, pauses: Sequence[float] = PAUSES) -> None:
        self.app = app
        self.pauses = pauses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return

        # Each try gets a copy of the scope, because routing writes to it.
        for pause in self.pauses:
            answered = await self._answer_unless_busy(dict(scope), _replay(body, receive), send)
            if answered:
                return
            await asyncio.sleep(pause)
        await self.app(dict(scope), _replay(body, receive), send)

    async def _answer_unless_busy(self, scope: Scope, receive: Receive, send: Send) -> bool:
        """Try a request once. Return False, having sent nothing, if the answer is 503."""
        busy = False

        async def send_unless_busy(message: Message) -> None:
            nonlocal busy
            if message["type"] == "http.response.start":
                busy = message["status"] == HTTPStatus.SERVICE_UNAVAILABLE
            if not busy:
                await send(message)

        try:
            await self.app(scope, receive, send_unless_busy)
        except Exception:
            # After the 503, Starlette raises the database's error again for the server to log.
            if not busy:
                raise
        return not busy


def _replay(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives a body that was already read, and then whatever the client sends next."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_again() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return receive_again

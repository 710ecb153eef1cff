"""Passing one request on to a version's server, and its reply back, whole or as a stream."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from typing import Any

import anyio
import httpx
from fastapi import HTTPException, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from rlhf_core.data.logs.turns import CANCELLED
from rlhf_core.data.records import Prompt
from rlhf_core.errors import RlhfError
from rlhf_core.runtime.console import say_once
from rlhf_pipeline.flows.front.bodies import ChatRequest
from rlhf_pipeline.flows.front.journal import Asked, Journal
from rlhf_pipeline.flows.front.lineup import Assignment, Lineup

SECONDS_FOR_A_REPLY = 900


class _ServerFailed(Exception):
    """A version's server gave no reply. The message holds none of the user's text."""


class Relay:
    """Answers chat requests with the lineup's servers, and logs each in the journal."""

    def __init__(self, lineup: Lineup, journal: Journal) -> None:
        self._lineup = lineup
        self._journal = journal
        # A server closes an idle connection when it likes, and a request that met that moment would fail.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx.AsyncClient(timeout=SECONDS_FOR_A_REPLY, limits=limits, trust_env=False)

    async def answer(self, request: ChatRequest, prompt: Prompt, session: str, user: str | None) -> Response:
        """If the candidate's server fails or refuses before it has begun to reply, the champion answers."""
        refusal = None  # it counts against the candidate only if the champion takes the request
        for champion_only in (False, True):
            asked = Asked(prompt, session, user)
            async with AsyncExitStack() as held:
                assignment = held.enter_context(self._lineup.assigned(session, champion_only=champion_only))
                try:
                    upstream = await self._send(assignment, prompt, request, held)
                    if refusal:
                        await self._log(self._journal.log_failure, *refusal, "it refused the request")
                    if request.stream:
                        return _Stream(self._events(upstream, asked, assignment), held.pop_all())
                    return await self._whole(upstream, asked, assignment)
                except HTTPException:
                    if not assignment.is_candidate:
                        raise
                    refusal = (asked, assignment)
                except (httpx.HTTPError, _ServerFailed) as error:
                    cause = await self._log_failure(asked, assignment, error)
            if not assignment.is_candidate:
                break
        raise HTTPException(502, f"The server of {assignment.backend.version} failed ({cause}).")

    async def _send(
        self, assignment: Assignment, prompt: Prompt, request: ChatRequest, held: AsyncExitStack
    ) -> httpx.Response:
        body = assignment.backend.request(prompt, request.model_dump())
        upstream = await held.enter_async_context(
            self._client.stream("POST", assignment.backend.completions, json=body)
        )
        if upstream.is_client_error:
            await upstream.aread()
            raise HTTPException(400, f"{assignment.backend.version} cannot answer this: {upstream.text[:500]}")
        if not upstream.is_success:
            raise _ServerFailed(f"status {upstream.status_code}")
        return upstream

    async def _whole(self, upstream: httpx.Response, asked: Asked, assignment: Assignment) -> Response:
        reply = _as_ours(await upstream.aread(), asked, assignment)
        choice = reply["choices"][0]
        await self._log(
            self._journal.log_reply, asked, assignment, {key: choice[key] for key in ("message", "finish_reason")}
        )
        return JSONResponse(reply)

    async def _events(self, upstream: httpx.Response, asked: Asked, assignment: Assignment) -> AsyncIterator[str]:
        """Yield the stream's events. The reply is logged before the event that ends it, and can then be rated."""
        choice: dict[str, Any] = {"message": {"role": "assistant", "content": ""}, "finish_reason": CANCELLED}
        is_logged = False
        try:
            async for line in upstream.aiter_lines():
                data = line.removeprefix("data:").strip()
                if not line.startswith("data:") or data == "[DONE]":
                    continue
                chunk = _as_ours(data, asked, assignment)
                for part in chunk["choices"]:
                    _add_delta(choice["message"], part.get("delta") or {})
                    if part.get("finish_reason"):
                        is_logged = True
                        ended = choice | {"finish_reason": part["finish_reason"]}
                        await self._log(self._journal.log_reply, asked, assignment, ended)
                yield f"data: {json.dumps(chunk)}\n\n"
            if not is_logged:
                raise _ServerFailed("its stream broke off")
            yield "data: [DONE]\n\n"
        except (httpx.HTTPError, _ServerFailed) as error:
            if not is_logged:
                is_logged = True
                cause = await self._log_failure(asked, assignment, error)
                yield f"data: {json.dumps({'error': {'message': f'The server failed ({cause}).'}})}\n\n"
        finally:
            if not is_logged:  # the client has gone, and may yet say why with a thumb
                await self._log(self._journal.log_reply, asked, assignment, choice)

    async def _log_failure(self, asked: Asked, assignment: Assignment, error: Exception) -> str:
        cause = str(error) if isinstance(error, _ServerFailed) else type(error).__name__
        await self._log(self._journal.log_failure, asked, assignment, cause)
        return cause

    async def _log(self, write: Callable[..., None], *arguments: Any) -> None:
        """A reply still goes out if it cannot be logged, as on a full disk."""
        try:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(write, *arguments)
        except RlhfError as error:
            say_once(f"Warning: replies are not being logged. {error}")


class _Stream(StreamingResponse):
    """A stream of events that lets go of its server however it ends, even if its client left before it began."""

    def __init__(self, events: Any, held: AsyncExitStack) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        held.push_async_callback(events.aclose)
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._held:
            await super().__call__(scope, receive, send)


def _as_ours(data: str | bytes, asked: Asked, assignment: Assignment) -> dict[str, Any]:
    """Return a server's reply, or a piece of it, with the trace's id and the version's name."""
    try:
        reply = json.loads(data)
    except ValueError:
        raise _ServerFailed("its reply was not JSON") from None
    if "choices" not in reply:
        raise _ServerFailed("it reported an error")
    return reply | {"id": asked.id, "model": assignment.backend.version}


def _add_delta(message: dict[str, Any], delta: dict[str, Any]) -> None:
    """Add a streamed piece to the message so far."""
    for key in ("content", "reasoning_content", "reasoning"):
        if delta.get(key):
            message[key] = message.get(key, "") + delta[key]
    for piece in delta.get("tool_calls") or ():
        calls = message.setdefault("tool_calls", [])
        if piece.get("index", 0) >= len(calls):
            calls.append({"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}})
        for key, text in (piece.get("function") or {}).items():
            calls[-1]["function"][key] = calls[-1]["function"].get(key, "") + (text or "")

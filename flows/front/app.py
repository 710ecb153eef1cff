"""The routes of `rlhf serve`, and who may use them."""

import hmac
import re
from typing import Any, TypeVar

import anyio
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from rlhf_core.data.rows import BadRow
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.settings import describe_errors
from rlhf_pipeline.flows.front.bodies import AN_ID, ChatRequest, FeedbackRequest
from rlhf_pipeline.flows.front.journal import Journal
from rlhf_pipeline.flows.front.lineup import Lineup
from rlhf_pipeline.flows.front.relay import Relay
from rlhf_pipeline.flows.servers.listening import is_from_another_site, is_loopback

B = TypeVar("B", bound=BaseModel)
MAX_BODY_BYTES = 2**21


def create_app(name: str, lineup: Lineup, journal: Journal, key: str | None) -> FastAPI:
    """Build the server. With no `key`, only requests that are addressed to loopback are served."""

    async def require_access(request: Request) -> None:
        if key and not hmac.compare_digest(request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
            raise HTTPException(401, "Give the server's key as the API key.")
        # Another site's name can be pointed at loopback, and any page can post there.
        if not key and (
            not is_loopback(request.url.hostname)
            or ("origin" in request.headers and is_from_another_site(request.headers))
        ):
            raise HTTPException(403, "Without a key, this server answers only programs that ask a loopback address.")

    app = FastAPI(openapi_url=None)
    guarded = [Depends(require_access)]
    relay = Relay(lineup, journal)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if lineup.champion.is_running else 503)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> dict[str, Any]:
        versions = {"champion": lineup.champion.version, "candidate": lineup.candidate and lineup.candidate.version}
        return {
            "object": "list",
            "data": [{"id": name, "object": "model", "created": 0, "owned_by": "rlhf", **versions}],
        }

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat(request: Request) -> Response:
        body = await _body(request, ChatRequest)
        prompt = body.prompt()
        user = body.user or body.safety_identifier
        named = request.headers.get("x-session-id") or body.session_id or (body.metadata or {}).get("session_id")
        if named and not re.fullmatch(AN_ID, named):
            raise HTTPException(400, "A session's id may have up to 200 characters, and no control character.")
        return await relay.answer(body, prompt, named or user or journal.session_of(prompt), user)

    @app.post("/v1/feedback", dependencies=guarded)
    async def feedback(request: Request) -> dict[str, Any]:
        body = await _body(request, FeedbackRequest)
        if not await anyio.to_thread.run_sync(journal.log_feedback, body):
            raise HTTPException(404, "No finished reply has this `id`. Give the one that came with the reply.")
        return {"id": body.id, "object": "feedback", "recorded": True}

    for kind in (HTTPException, BadRow, RlhfError):
        app.add_exception_handler(kind, _as_openai_error)
    return app


async def _body(request: Request, model: type[B]) -> B:
    """Read and check a request's JSON, and no more of it than the limit."""
    too_large = HTTPException(413, f"A request may have up to {MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    content = bytearray()
    async for piece in request.stream():
        content += piece
        if len(content) > MAX_BODY_BYTES:
            raise too_large
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        is_json = error.errors()[0]["type"] != "json_invalid"
        raise HTTPException(400, describe_errors(error) if is_json else error.errors()[0]["msg"]) from None


def _as_openai_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, BadRow | InputError):
        status, message = 400, f"The conversation cannot be answered: {error}"
    else:
        status, message = 503, "The store cannot be reached just now, so nothing was recorded. Try again."
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return JSONResponse({"error": {"message": message, "type": kind, "param": None, "code": None}}, status)

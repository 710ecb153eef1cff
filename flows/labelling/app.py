"""The page's API. It keeps nothing in memory: a vote is in the queue's file before it is acknowledged."""

import hmac
import ipaddress
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field, StringConstraints

from rlhf_core.errors import InputError, RlhfError
from rlhf_core.labelling.queue import Closed, Item, LabelQueue

MAX_BODY_BYTES = 2**16
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Labeller(BaseModel):
    labeller: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]


class Target(Labeller):
    item: int = Field(gt=0, lt=2**62)


class Ballot(Target):
    ranks: list[Annotated[int, Field(ge=0, le=9)]] = Field(description="Each shown answer's place; lower is better.")
    strength: int | None = Field(None, ge=1, le=3)
    reason: str = Field("", max_length=10_000)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def create_app(queue: LabelQueue, name: str | None = None, token: str | None = None) -> FastAPI:
    """`name` keeps to one recipe's items. With no `token`, only requests addressed to loopback are served."""
    app = FastAPI(openapi_url=None)

    def state(labeller: str, item: Item | None = None) -> dict[str, Any]:
        item, tallies = item or queue.next(labeller, name), queue.waiting(name).values()
        progress = {key: sum(getattr(tally, key) for tally in tallies) for key in ("items", "done", "needed")}
        history, ready = queue.history(labeller, name), bool(tallies) and all(tally.ready for tally in tallies)
        own = {"yours": len(history), "last": history[-1] if history else None}
        return {"item": item and asdict(item), **progress, "ready": ready, **own}

    @app.post("/api/next")
    def next_item(who: Labeller) -> dict[str, Any]:
        return state(who.labeller)

    @app.post("/api/vote")
    def vote(ballot: Ballot) -> dict[str, Any]:
        queue.mark(ballot.item, ballot.labeller, ballot.ranks, ballot.strength, ballot.reason)
        return state(ballot.labeller)

    @app.post("/api/skip")
    def skip(target: Target) -> dict[str, Any]:
        queue.mark(target.item, target.labeller, None)
        return state(target.labeller)

    @app.post("/api/undo")
    def undo(target: Target) -> dict[str, Any]:
        return state(target.labeller, queue.undo(target.item, target.labeller))

    @app.exception_handler(RlhfError)
    def refuse(request: Request, error: RlhfError) -> Response:
        return _error(409 if isinstance(error, Closed) else 422 if isinstance(error, InputError) else 503, str(error))

    @app.exception_handler(RequestValidationError)
    def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        return _error(422, " ".join(f"{each['loc'][-1]}: {each['msg']}." for each in error.errors()))

    @app.middleware("http")
    async def guard(request: Request, serve: Callable[[Request], Awaitable[Response]]) -> Response:
        response = _refusal(request, token) or await serve(request)
        response.headers.update(_HEADERS)
        return response

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _refusal(request: Request, token: str | None) -> Response | None:
    headers = request.headers
    # Another site's name can be pointed at loopback, and its pages would then count as ours.
    if token is None and not is_loopback(request.url.hostname):
        return _error(403, "Without a token, this server answers only to a loopback address.")
    if request.method in ("GET", "HEAD"):
        return None  # the page itself, which holds no data
    foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if foreign or headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return _error(403, "Posts from other sites are refused.")
    if token and not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {token}".encode()):
        return _error(401, "This page needs its token. Open the whole link that `rlhf label` printed.")
    if headers.get("content-type", "").partition(";")[0] != "application/json":
        return _error(415, "Send JSON.")
    if not headers.get("content-length", "").isdecimal() or int(headers["content-length"]) > MAX_BODY_BYTES:
        return _error(413, f"A request needs a length, of at most {MAX_BODY_BYTES:,} bytes.")
    return None


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)

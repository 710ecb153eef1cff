"""The web server behind `rlhf label`: the labelling page and its API.

It keeps nothing in memory: a vote is in the queue's file before it is acknowledged.
"""

import hmac
import ipaddress
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field, StringConstraints

from rlhf_core.data.reasoning import split_reply
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.labelling.overview import overviews
from rlhf_core.labelling.queue import Closed, Item, LabelQueue
from rlhf_pipeline.flows.labelling.markdown import as_html

MAX_BODY_BYTES = 2**16
LEAD_ROUTES = "/api/lead/"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Labeller(BaseModel):
    """The body of a request that says only who is labelling."""

    labeller: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]


class ItemChoice(Labeller):
    """The body of a request to skip an item, or to undo a vote on it."""

    item: int = Field(gt=0, lt=2**62)


class Ballot(ItemChoice):
    """The body of a vote."""

    ranks: list[Annotated[int, Field(ge=0, le=9)]] = Field(description="Each shown answer's place; lower is better.")
    strength: int | None = Field(None, ge=1, le=3)
    reason: str = Field("", max_length=10_000)


class Exclusion(Labeller):
    """The body of a lead's request to stop counting a person's votes on a recipe, or to count them again."""

    name: str = Field(max_length=80)
    excluded: bool


def is_loopback(host: str | None) -> bool:
    """Whether a host name or address can only mean this machine."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def create_app(
    queue: LabelQueue, name: str | None = None, token: str | None = None, lead_token: str | None = None
) -> FastAPI:
    """Build the server. Every route of its API answers with its page's next state.

    `name` keeps it to one recipe's items. With no `token`, only requests addressed to loopback are served. With
    one, the lead's routes need `lead_token`.
    """
    app = FastAPI(openapi_url=None)

    def state(labeller: str, item: Item | None = None) -> dict[str, Any]:
        return _page_state(queue, name, labeller, item or queue.next(labeller, name))

    @app.post("/api/next")
    def next_item(body: Labeller) -> dict[str, Any]:
        return state(queue.known_name(body.labeller))

    @app.post("/api/vote")
    def vote(ballot: Ballot) -> dict[str, Any]:
        labeller = queue.known_name(ballot.labeller)
        queue.mark(ballot.item, labeller, ballot.ranks, ballot.strength, ballot.reason)
        return state(labeller)

    @app.post("/api/skip")
    def skip(choice: ItemChoice) -> dict[str, Any]:
        labeller = queue.known_name(choice.labeller)
        queue.mark(choice.item, labeller, None)
        return state(labeller)

    @app.post("/api/undo")
    def undo(choice: ItemChoice) -> dict[str, Any]:
        labeller = queue.known_name(choice.labeller)
        return state(labeller, queue.undo(choice.item, labeller))

    @app.post(f"{LEAD_ROUTES}overview")
    def overview() -> dict[str, Any]:
        return {"batches": [asdict(batch) for batch in overviews(queue, name)]}

    @app.post(f"{LEAD_ROUTES}exclude")
    def exclude(change: Exclusion) -> dict[str, Any]:
        if name not in (None, change.name):
            raise InputError(f"This server is for {name} alone.")
        queue.set_excluded(change.name, change.labeller, excluded=change.excluded)
        return overview()

    @app.exception_handler(RlhfError)
    def refuse(request: Request, error: RlhfError) -> Response:
        return _error(_status_of(error), str(error))

    @app.exception_handler(RequestValidationError)
    def refuse_invalid(request: Request, error: RequestValidationError) -> Response:
        problems = [f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors()]
        return _error(422, " ".join(problems))

    @app.middleware("http")
    async def guard(request: Request, serve: Callable[[Request], Awaitable[Response]]) -> Response:
        needed = token
        if token and request.scope["path"].startswith(LEAD_ROUTES):
            needed = lead_token or secrets.token_urlsafe()  # with none given, no token opens these routes
        response = _refusal(request, needed) or await serve(request)
        response.headers.update(_SECURITY_HEADERS)
        return response

    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _page_state(queue: LabelQueue, name: str | None, labeller: str, item: Item | None) -> dict[str, Any]:
    """What the page shows: the item to label, the progress of the open batches, and this person's part in it."""
    tallies = list(queue.waiting(name).values())
    history = queue.history(labeller, name)
    return {
        "item": asdict(item) if item else None,
        "replies": [_reply_view(answer) for answer in item.answers] if item else [],
        "excluded": item is None and queue.is_excluded(labeller, name),
        "items": sum(tally.items for tally in tallies),
        "done": sum(tally.done for tally in tallies),
        "needed": sum(tally.needed for tally in tallies),
        "ready": bool(tallies) and all(tally.ready for tally in tallies),
        "yours": len(history),
        "last": history[-1] if history else None,  # the item that Undo goes back to
    }


def _reply_view(text: str) -> dict[str, str | None]:
    """An answer as the page needs it: as it was written and as HTML, with its reasoning apart."""
    reply = split_reply(text)
    return {"answer": reply.answer, "html": as_html(reply.answer), "reasoning": reply.reasoning}


def _status_of(error: RlhfError) -> int:
    """The HTTP status for one of the queue's errors."""
    if isinstance(error, Closed):
        return 409
    if isinstance(error, InputError):
        return 422
    return 503


def _refusal(request: Request, token: str | None) -> Response | None:
    """The error response for a request that must not be served, or None if it may be."""
    headers = request.headers
    # Another site's name can be pointed at loopback, and its pages would then count as ours.
    if token is None and not is_loopback(request.url.hostname):
        return _error(403, "Without a token, this server answers only to a loopback address.")
    if request.method in ("GET", "HEAD"):
        return None  # the page itself, which holds no data
    if _is_from_another_site(request):
        return _error(403, "Posts from other sites are refused.")
    authorization = headers.get("authorization", "")
    if token and not hmac.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
        return _error(401, "This page needs its token. Open the whole link that `rlhf label` printed.")
    media_type = headers.get("content-type", "").partition(";")[0]
    if media_type != "application/json":
        return _error(415, "Send JSON.")
    length = headers.get("content-length", "")
    if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
        return _error(413, f"A request needs a length, of at most {MAX_BODY_BYTES:,} bytes.")
    return None


def _is_from_another_site(request: Request) -> bool:
    """Whether the browser says, by either of two headers, that another site's page sent the request."""
    headers = request.headers
    if "origin" in headers:
        origin_host = headers["origin"].partition("://")[2]
        if origin_host != headers.get("host"):
            return True
    return headers.get("sec-fetch-site", "same-origin") != "same-origin"


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)

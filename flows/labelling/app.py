"""The web server behind `rlhf label`: the labelling page and its API.

It keeps nothing in memory: a vote is in the queue's file before it is acknowledged.
"""

import hmac
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from rlhf_core.data.reasoning import split_reply
from rlhf_core.data.records import as_dicts
from rlhf_core.data.transcripts import Answer, as_transcript, whole_text, without_any_reasoning
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.labelling import lead
from rlhf_core.labelling.overview import overviews
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import AlreadyVoted, Closed, Item
from rlhf_pipeline.flows.labelling.bodies import (
    Ballot,
    Exclusion,
    ItemChoice,
    Labeller,
    LeadRequest,
    Release,
    Rewording,
    Skip,
)
from rlhf_pipeline.flows.labelling.markdown import as_html
from rlhf_pipeline.flows.servers.listening import is_from_another_site, is_loopback

MAX_BODY_BYTES = 2**16
LEAD_ROUTES = "/api/lead/"
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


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
        seen = ballot.model_dump(include={"rubric_id", "replaces"})
        queue.mark(ballot.item, labeller, ballot.ranks, ballot.strength, ballot.reason, **seen)
        return state(labeller)

    @app.post("/api/skip")
    def skip(choice: Skip) -> dict[str, Any]:
        labeller = queue.known_name(choice.labeller)
        queue.mark(choice.item, labeller, None, rubric_id=choice.rubric_id, replaces=choice.replaces)
        return state(labeller)

    @app.post("/api/back")
    def back(choice: ItemChoice) -> dict[str, Any]:
        labeller = queue.known_name(choice.labeller)
        return state(labeller, queue.revisit(choice.item, labeller))

    app.include_router(_lead_routes(queue, name))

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


def _lead_routes(queue: LabelQueue, name: str | None) -> APIRouter:
    routes = APIRouter(prefix=LEAD_ROUTES.rstrip("/"))

    def recipe_of(decision: LeadRequest) -> str:
        if name not in (None, decision.name):
            raise InputError(f"This server is for {name} alone.")
        return decision.name

    @routes.post("/overview")
    def overview() -> dict[str, Any]:
        return {"batches": [asdict(batch) for batch in overviews(queue, name)]}

    @routes.post("/exclude")
    def exclude(change: Exclusion) -> dict[str, Any]:
        lead.set_excluded(queue, recipe_of(change), change.labeller, excluded=change.excluded)
        return overview()

    @routes.post("/keep")
    def keep(change: Rewording) -> dict[str, Any]:
        lead.set_kept(queue, recipe_of(change), change.old, change.new, kept=change.kept)
        return overview()

    @routes.post("/release")
    def release(change: Release) -> dict[str, Any]:
        lead.set_released(queue, recipe_of(change), change.round, released=change.released)
        return overview()

    return routes


def _page_state(queue: LabelQueue, name: str | None, labeller: str, item: Item | None) -> dict[str, Any]:
    """What the page shows: the item to label, the progress of the open batches, and this person's part in it."""
    tallies = list(queue.waiting(name).values())
    history = queue.history(labeller, name)
    earlier = history[: history.index(item.id)] if item and item.id in history else history
    return {
        "item": asdict(item) | {"answers": list(map(whole_text, item.answers))} if item else None,
        "replies": [_reply_view(answer) for answer in item.answers] if item else [],
        "excluded": item is None and queue.is_excluded(labeller, name),
        "items": sum(tally.items for tally in tallies),
        "done": sum(tally.done for tally in tallies),
        "needed": sum(tally.needed for tally in tallies),
        "ready": bool(tallies) and all(tally.ready for tally in tallies),
        "yours": len(history),
        "last": earlier[-1] if earlier else None,  # the item that Back goes to
    }


def _reply_view(answer: Answer) -> dict[str, Any]:
    """An answer as the page needs it: its earlier turns, and its reply as written and as HTML, less reasoning."""
    transcript = as_transcript(answer)
    reply = split_reply(transcript.text)
    return {
        "lead_up": as_dicts(without_any_reasoning(transcript).lead_up),
        "answer": reply.answer,
        "html": as_html(reply.answer),
        "reasoning": reply.reasoning,
        "ending": transcript.ending,
    }


def _status_of(error: RlhfError) -> int:
    """The HTTP status for one of the queue's errors."""
    if isinstance(error, Closed | AlreadyVoted):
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
    if is_from_another_site(headers):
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


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)

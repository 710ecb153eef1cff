"""Keeping other web pages away from the local servers.

Any page that is open in the browser can send requests to loopback, and MLflow trusts those of every localhost port.
"""

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose


class SameOriginOnly:
    """Refuses a request that a browser makes for a page of another server. Programs send no `Origin`, and pass."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and _is_foreign(Headers(scope=scope)):
            app = PlainTextResponse("Only this server's own pages may call it.", 403)
            app = WebSocketClose() if scope["type"] == "websocket" else app
        await app(scope, receive, send)


def _is_foreign(headers: Headers) -> bool:
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


def mlflow_app() -> ASGIApp:
    """MLflow's server behind that check. `mlflow server --app-name rlhf` calls this, through an entry point."""
    from mlflow.server.fastapi_app import app

    return SameOriginOnly(app)

"""Prefect's server on loopback, for as long as the process that started it lives.

Prefect's own temporary server is left behind by a kill -9. This one ends when its standard input closes,
which the operating system does however the parent dies.
"""

import asyncio
import gc
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from rlhf_pipeline.artifacts.same_origin import SameOriginOnly
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.servers.busy_database import RetryWhenBusy


async def serve(workspace: Workspace, port: int) -> None:
    """Run the server, print its API's address once it is ready, and stop when standard input closes.

    With a port, it has the UI and the scheduler too. With port 0, it is only the API, on any free port.
    """
    from prefect.server.api.server import create_app

    listener = socket.create_server(("127.0.0.1", port))
    workspace.prefect_home.mkdir(parents=True, exist_ok=True)
    prefect_app = RetryWhenBusy(create_app(ephemeral=port == 0))
    # Refusing other host names keeps a web page from reaching the server by DNS rebinding.
    app = TrustedHostMiddleware(SameOriginOnly(prefect_app), ["127.0.0.1", "localhost"])
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    server = uvicorn.Server(config)
    with workspace.lock("prefect"):  # starting migrates the database, which two servers must not do at once
        serving = asyncio.create_task(server.serve([listener]))
        while not server.started:
            if serving.done():
                return await serving
            await asyncio.sleep(0.02)
    try:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/api", flush=True)
        await asyncio.to_thread(sys.stdin.read)
    finally:
        server.should_exit = True
        await serving


if __name__ == "__main__":
    gc.set_threshold(20_000)  # looking for garbage less often shortens the start
    asyncio.run(serve(Workspace(Path(sys.argv[1])), int(sys.argv[2])))

"""Starting a flow from this process, on the user's Prefect server or on an embedded one."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from rlhf_core.console import say
from rlhf_core.errors import InputError, RlhfError
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_recipe

SECONDS_TO_STOP = 15


def launch(flow: str, recipe: str | Path, overrides: Sequence[str], folder: str | Path | None, **options: Any) -> Any:
    """Run a flow on a recipe."""
    if (more := options.get("more")) is not None and more < 1:
        raise InputError(f"--more is {more}. Give 1 or more.")
    name, workspace = (settings := find_recipe(recipe, overrides)).name, Workspace.at(folder)
    if flow in ("iterate", "optimize"):
        settings.require_a_reward()
    with workspace.naming_a_full_disk(), workspace.exclusive(name):
        say(f"Starting '{name}' in {workspace.root}")
        return run_flow(
            flow, workspace, [workspace.tag(name)], recipe=str(recipe), overrides=list(overrides), **options
        )


def run_flow(flow: str, workspace: Workspace, tags: Sequence[str] = (), **parameters: Any) -> Any:
    """Run one of `rlhf_pipeline.flows.flows`. It is named and not passed, so that it loads while the server starts."""
    import_module("rlhf_pipeline.tasks")  # turns Prefect's telemetry off, for the server too
    workspace.prepare()
    with prefect_server(workspace) as address:
        flows = import_module("rlhf_pipeline.flows.flows")
        import_module("rlhf_pipeline.flows.stages")
        with client_of(address()), import_module("prefect").tags(*tags):
            given = {name: value for name, value in parameters.items() if value is not None}
            return getattr(flows, flow)(workspace=str(workspace.root), **given)


@contextmanager
def prefect_server(workspace: Workspace) -> Iterator[Callable[[], str]]:
    """Yields a function that waits until the server is ready and gives its API's address."""
    if configured := os.environ.get("PREFECT_API_URL"):
        yield lambda: configured
        return
    workspace.prefect_home.mkdir(parents=True, exist_ok=True)
    log_path = workspace.prefect_home / "server.log"
    command = [sys.executable, "-P", "-m", "rlhf_pipeline.flows.embedded_server", str(workspace.root), "0"]
    environment = os.environ | {"PREFECT_HOME": str(workspace.prefect_home), "PREFECT_UI_ENABLED": "0"}
    environment["PREFECT_SERVER_CORS_ALLOWED_ORIGINS"] = "http://127.0.0.1"
    with log_path.open("wb") as log:
        # In a session of its own, it outlives a Ctrl-C for long enough to record the interruption.
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
        )
    assert server.stdin is not None and server.stdout is not None
    output = server.stdout

    def address() -> str:
        if not (line := output.readline().decode().strip()).startswith("http"):
            raise RlhfError(f"The embedded Prefect server did not start. Its log is {log_path}.")
        return line

    try:
        yield address
    finally:
        server.stdin.close()
        try:
            server.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
        output.close()


@contextmanager
def client_of(address: str) -> Iterator[None]:
    """Prefect's log goes to its server alone: on the console, it would bury the run's own messages."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.configuration import ensure_logging_setup
    from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler
    from prefect.settings import PREFECT_API_URL, temporary_settings

    def not_prefects(record: logging.LogRecord) -> bool:
        return not record.name.startswith("prefect")

    with temporary_settings({PREFECT_API_URL: address}):
        _require_answer(address)
        ensure_logging_setup()
        consoles = [handler for handler in logging.root.handlers if isinstance(handler, PrefectConsoleHandler)]
        for handler in consoles:
            handler.addFilter(not_prefects)
        try:
            yield
        finally:
            APILogWorker.drain_all(SECONDS_TO_STOP)
            EventsWorker.drain_all(SECONDS_TO_STOP)
            for handler in consoles:
                handler.removeFilter(not_prefects)


def _require_answer(address: str) -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise RlhfError(f"No Prefect server answers at {address} ({error}). Start it, or unset PREFECT_API_URL.")

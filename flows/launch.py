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

from rlhf_core.credentials import hide_secrets, is_secret_name
from rlhf_core.errors import InputError, RlhfError, WaitingForLabels
from rlhf_core.recipe.overrides import with_secrets_set_aside
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_recipe

SECONDS_TO_STOP = 15
DECISIONS = ("review", "promote")


class NoPrefectServer(RlhfError):
    """The Prefect server does not answer, and so no flow has started."""


def launch(flow: str, recipe: str | Path, overrides: Sequence[str], folder: str | Path | None, **options: Any) -> Any:
    """Check a recipe, lock its name in the workspace `folder`, run the named flow on it, and return the result."""
    more = options.get("more")
    if more is not None and more < 1:
        raise InputError(f"--more is {more}. Give 1 or more.")
    if any(is_secret_name(text.partition("=")[0]) or hide_secrets(text) != text for text in options.get("over", ())):
        raise InputError("A sweep stores the values that it tries, so a key or a password cannot be in `--over`.")
    settings = find_recipe(recipe, overrides)  # first, since a judge's class may declare a setting secret
    overrides = with_secrets_set_aside(overrides)  # Prefect stores a flow's parameters
    if flow in ("iterate", "optimize"):
        settings.require_a_reward()

    workspace = Workspace.at(folder)
    with workspace.naming_a_full_disk(), workspace.exclusive(settings.name):
        say(f"Starting '{settings.name}' in {workspace.root}")
        tags = [workspace.tag(settings.name)]
        return run_flow(flow, workspace, tags, recipe=str(recipe), overrides=list(overrides), **options)


def run_flow(flow: str, workspace: Workspace, tags: Sequence[str] = (), **parameters: Any) -> Any:
    """Run a flow of `rlhf_pipeline.flows.flows` and return its result. Parameters that are None keep their defaults.

    The flow is given by name so that its slow imports can happen here, while the Prefect server is starting.
    """
    import_module("rlhf_pipeline.tasks")  # turns Prefect's telemetry off, for the server too
    workspace.prepare()
    with prefect_server(workspace) as wait_for_address:
        flows = import_module("rlhf_pipeline.flows.flows")
        import_module("rlhf_pipeline.flows.decisions" if flow in DECISIONS else "rlhf_pipeline.flows.single_stages")
        prefect = import_module("prefect")
        with client_of(wait_for_address()), prefect.tags(*tags):
            given = {name: value for name, value in parameters.items() if value is not None}
            result = getattr(flows, flow)(workspace=str(workspace.root), **given)
    if isinstance(result, WaitingForLabels):
        raise result
    return result


def run_decision(flow: str, workspace: Workspace, **parameters: str) -> Any:
    """Run one of `DECISIONS`. A rollback cannot wait for Prefect, so without that server it is only not shown there."""
    from rlhf_pipeline.artifacts.store.connection import is_empty

    if not is_empty(workspace):  # otherwise the function says that there is nothing to decide on
        try:
            return run_flow(flow, workspace, (), **parameters)
        except NoPrefectServer as error:
            say(f"Warning: {error} Prefect's pages will show this decision after the recipe's next run.")
    function = getattr(import_module("rlhf_pipeline.flows.flows"), flow).fn.__wrapped__
    return function(workspace=str(workspace.root), **parameters).data


@contextmanager
def prefect_server(workspace: Workspace) -> Iterator[Callable[[], str]]:
    """Provide a Prefect server for the block: the one in PREFECT_API_URL, or else one that is started for it.

    Yields at once a function that waits until the server is ready and returns its API's address.
    """
    configured_address = os.environ.get("PREFECT_API_URL")
    if configured_address:
        yield lambda: configured_address
        return

    workspace.prefect_home.mkdir(parents=True, exist_ok=True)
    log_path = workspace.prefect_home / "server.log"
    command = [sys.executable, "-P", "-m", "rlhf_pipeline.flows.servers.prefect_server", str(workspace.root), "0"]
    environment = os.environ | {
        "PREFECT_HOME": str(workspace.prefect_home),
        "PREFECT_UI_ENABLED": "0",
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": "http://127.0.0.1",
        "PREFECT_SERVER_CSRF_PROTECTION_ENABLED": "true",
    }
    with log_path.open("wb") as log:
        # In a session of its own, it outlives a Ctrl-C for long enough to record the interruption.
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, start_new_session=True
        )
    assert server.stdin is not None and server.stdout is not None
    output = server.stdout

    def wait_for_address() -> str:
        line = output.readline().decode().strip()
        if not line.startswith("http"):
            raise NoPrefectServer(f"The embedded Prefect server did not start. Its log is {log_path}.")
        return line

    try:
        yield wait_for_address
    finally:
        server.stdin.close()  # this tells the server to stop
        try:
            server.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()
        output.close()


@contextmanager
def client_of(address: str) -> Iterator[None]:
    """Point Prefect at the server with this address for the block, and send it all pending logs and events after.

    Prefect's log goes to that server alone: on the console, it would bury the run's own messages.
    """
    from prefect.events.worker import EventsWorker
    from prefect.logging.configuration import ensure_logging_setup
    from prefect.logging.handlers import APILogWorker, PrefectConsoleHandler
    from prefect.settings import PREFECT_API_URL, temporary_settings

    def is_not_from_prefect(record: logging.LogRecord) -> bool:
        return not record.name.startswith("prefect")

    with temporary_settings({PREFECT_API_URL: address}):
        _require_answer(address)
        ensure_logging_setup()
        consoles = [handler for handler in logging.root.handlers if isinstance(handler, PrefectConsoleHandler)]
        for handler in consoles:
            handler.addFilter(is_not_from_prefect)
        try:
            yield
        finally:
            APILogWorker.drain_all(SECONDS_TO_STOP)
            EventsWorker.drain_all(SECONDS_TO_STOP)
            for handler in consoles:
                handler.removeFilter(is_not_from_prefect)


def _require_answer(address: str) -> None:
    """Raise unless the Prefect server passes its health check."""
    from prefect import get_client

    with get_client(sync_client=True) as client:
        error = client.api_healthcheck()
        if error:
            raise NoPrefectServer(
                f"No Prefect server answers at {address} ({error}). Start it, or unset PREFECT_API_URL."
            )

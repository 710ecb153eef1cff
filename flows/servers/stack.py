"""`rlhf up`: the Prefect server, the MLflow server and the deployments, on one workspace."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from filelock import Timeout

from rlhf_core.errors import Busy, InputError, RlhfError, brief
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.links import mlflow_link, prefect_link, remember_ports
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.launch import client_of
from rlhf_pipeline.flows.servers.deployments import Served, deploy, recipes_to_serve

SECONDS_TO_START = 240
SECONDS_BETWEEN_POLLS = 2
RUNS_AT_ONCE = 4
# If one of these is set, the user has such a server already.
_ADDRESS_VARIABLES = {"prefect": "PREFECT_API_URL", "mlflow": "MLFLOW_TRACKING_URI"}


@dataclass(frozen=True)
class LocalServer:
    """A server that this process started."""

    name: str
    process: "subprocess.Popen[bytes]"
    health_url: str
    log: Path

    def require_alive(self) -> None:
        if self.process.poll() is not None:
            raise RlhfError(f"The {self.name} server has stopped. Its log is {self.log}.")

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_START
        while not _is_healthy(self.health_url):
            self.require_alive()
            if time.monotonic() > deadline:
                raise RlhfError(f"The {self.name} server did not answer in time. Its log is {self.log}.")
            time.sleep(0.25)


def up(workspace: Workspace, recipes: Sequence[str], ports: dict[str, int], overrides: Sequence[str] = ()) -> None:
    """Start the servers on their `ports`, deploy the recipes' flows, and run what is asked of them until Ctrl-C.

    A server that the environment names is used as it is, and not started.
    """
    to_start = [name for name in ports if not os.environ.get(_ADDRESS_VARIABLES[name])]
    workspace.prepare()
    with ExitStack() as stack:
        try:
            stack.enter_context(workspace.lock("up").acquire(blocking=False))
        except Timeout:
            raise Busy(f"`rlhf up` already serves {workspace.root}: {prefect_link(workspace, 'deployments')}") from None
        served = recipes_to_serve(workspace, recipes, overrides)
        ports = ports | _check_ports({name: ports[name] for name in to_start})
        remember_ports(workspace, ports)
        say(f"Starting the servers in {workspace.root}, for {', '.join(served.recipes)}")
        starters = {"prefect": _prefect_server, "mlflow": _mlflow_server}
        servers = [stack.enter_context(starters[name](workspace, ports[name])) for name in to_start]
        for server in servers:
            server.wait_until_healthy()
        address = os.environ.get("PREFECT_API_URL") or f"http://127.0.0.1:{ports['prefect']}/api"

        # Flow runs are child processes, which inherit these.
        os.environ["RLHF_WORKSPACE"] = str(workspace.root)
        os.environ["PREFECT_API_URL"] = address
        os.environ["PREFECT_RESULTS_LOCAL_STORAGE_PATH"] = str(workspace.prefect_home / "storage")
        # Their messages are in the UI, and would otherwise be on this terminal twice.
        os.environ["PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL"] = "CRITICAL"
        with client_of(address):
            asyncio.run(_serve(workspace, served, servers))


async def _serve(workspace: Workspace, served: Served, servers: Sequence[LocalServer]) -> None:
    """Deploy the flows, print the links, and start flow runs until a signal arrives or a server stops."""
    from prefect.runner import Runner

    runner = Runner("rlhf-up", SECONDS_BETWEEN_POLLS, prefetch_seconds=0, limit=RUNS_AT_ONCE, pause_on_shutdown=False)
    loop_deployments = await deploy(runner, served)
    if reviewed := [recipe.name for recipe in served.recipes.values() if recipe.approval]:
        fill_forms = [sys.executable, "-P", "-m", "rlhf_pipeline.flows.review_form", str(workspace.root), *reviewed]
        await asyncio.to_thread(subprocess.run, fill_forms, check=False)
    stop = asyncio.Event()
    serving = asyncio.create_task(runner.start())
    while not (runner.started or serving.done()):
        await asyncio.sleep(0.05)
    for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    for name, deployment in loop_deployments.items():
        form_link = prefect_link(workspace, f"deployments/deployment/{deployment}/run")
        say(f"Run '{name}': {form_link}")
    say(f"Prefect: {prefect_link(workspace, 'deployments')}\nMLflow: {mlflow_link(workspace, 'experiments')}")
    say("Ready. Ctrl-C stops everything; a round that is running continues when it is next started.")
    try:
        while not (stop.is_set() or serving.done()):
            for server in servers:
                server.require_alive()
            await asyncio.sleep(0.25)
    finally:
        if not serving.done():
            say("Stopping.")
            await runner.astop()
        await serving


def _check_ports(ports: dict[str, int]) -> dict[str, int]:
    """Return each server's port, with 0 replaced by a free one. Raise `InputError` if a port cannot be used."""
    usable = {}
    # Every socket stays open until the end, so that two servers cannot be given the same port.
    with ExitStack() as stack:
        for name, port in ports.items():
            try:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", port)))
            except (OSError, OverflowError) as error:
                raise InputError(
                    f"Port {port} cannot be used ({brief(error)}). Stop what is using it, or give `--{name}-port`."
                ) from None
            usable[name] = listener.getsockname()[1]
    return usable


@contextmanager
def _prefect_server(workspace: Workspace, port: int) -> Iterator[LocalServer]:
    """Run Prefect's server, with its UI and scheduler, for the length of the block."""
    site = f"http://127.0.0.1:{port}"
    settings = {
        "PREFECT_HOME": str(workspace.prefect_home),
        "PREFECT_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "2",
        # A flow run can run any code, so no other site that is open in the browser may start one.
        "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"{site},http://localhost:{port}",
        "PREFECT_SERVER_CSRF_PROTECTION_ENABLED": "true",
    }
    command = ["-m", "rlhf_pipeline.flows.servers.prefect_server", str(workspace.root), str(port)]
    with _running("Prefect", command, settings, f"{site}/api/health", workspace) as server:
        yield server


@contextmanager
def _mlflow_server(workspace: Workspace, port: int) -> Iterator[LocalServer]:
    """Run MLflow's server on the workspace's database for the length of the block."""
    # Another process prepares the database, so that this one stays small by never importing MLflow.
    preparation = subprocess.run(
        [sys.executable, "-P", "-m", "rlhf_pipeline.artifacts.store.database", str(workspace.root)]
    )
    if preparation.returncode:
        raise RlhfError("The MLflow server was not started.")
    command = ["-m", "rlhf_core.runtime.tether", sys.executable, "-P", "-m", "mlflow", "server", "--workers", "1"]
    command += ["--backend-store-uri", workspace.database_uri, "--default-artifact-root", workspace.artifacts.as_uri()]
    command += ["--no-serve-artifacts", "--host", "127.0.0.1", "--port", str(port), "--app-name", "rlhf"]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_ENABLE_AI_GATEWAY": "false"}
    with _running("MLflow", command, settings, f"http://127.0.0.1:{port}/health", workspace) as server:
        yield server


@contextmanager
def _running(
    name: str, arguments: list[str], settings: dict[str, str], health_url: str, workspace: Workspace
) -> Iterator[LocalServer]:
    """Run Python with these arguments and extra environment variables as a server, writing to a log in the workspace.

    The server must end when its standard input closes. That happens as the block ends, or if this process dies.
    """
    log = workspace.root / "logs" / f"{name.lower()}.log"
    log.parent.mkdir(exist_ok=True)
    command = [sys.executable, "-P", *arguments]
    environment = os.environ | settings
    with (
        log.open("ab") as output,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment, start_new_session=True
        ) as process,
    ):
        yield LocalServer(name, process, health_url, log)


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False

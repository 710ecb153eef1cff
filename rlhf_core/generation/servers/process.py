"""Starting a recipe's own inference server, restarting it if it has died or hangs, and stopping it."""

import atexit
import os
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from rlhf_core.distributed.settings import HardwareSettings, ServerSettings
from rlhf_core.errors import InputError, PassingFault, RlhfError
from rlhf_core.generation.servers.connection import Connection
from rlhf_core.generation.servers.transfers import Transfers
from rlhf_core.runtime.atomic import remove
from rlhf_core.runtime.console import say
from rlhf_core.runtime.tether import last_words, start_tethered

SECONDS_FOR_A_HEALTH_CHECK = 30
# A shell otherwise ends at once on SIGTERM, and the tether then kills a server that is still shutting down.
WAIT_FOR_THE_SERVER = "trap 'exit 143' TERM"
VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",  # opens the routes for whole weights
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_MAX_STOP_TOKEN_IDS": "100000",  # `policy.stop_after` can match more than the default of 128
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass(frozen=True)
class Started:
    command: str
    process: "subprocess.Popen[bytes]"
    lock: BaseFileLock  # keeps another run from starting a server while this one is still loading


_started: dict[str, Started] = {}  # by the server's address
_to_clear: set[ServerSettings] = set()


def ensure_running(hardware: HardwareSettings) -> None:
    """If the recipe gives a server's command, see to it that the server is up. It stays so until `release_servers`."""
    settings = hardware.server
    if settings is None or settings.command is None or not hardware.uses_a_server:
        return
    started = _started.get(settings.url)
    if started is not None:
        is_stuck = Transfers(settings).hang_marker.exists()
        if started.command == settings.command and not is_stuck and _is_healthy(settings):
            return
        _stop(settings.url)
    elif _is_healthy(settings):
        # It may be an interrupted run's, which is about to end. If it is someone else's, its weights must stay.
        raise PassingFault(
            f"A server is running at {settings.url} already. Choose another port, or remove `hardware.server.command` "
            "to use that one, whose weights are then replaced"
        )
    _start(settings, settings.command)


def clear_on_release(settings: ServerSettings) -> None:
    """Have `release_servers` delete the weights that have been sent to this server."""
    _to_clear.add(settings)


@atexit.register
def release_servers() -> None:
    """Stop the servers that this process has started, and delete the weights that it has sent to any."""
    for url in list(_started):
        _stop(url)
    while _to_clear:
        Transfers(_to_clear.pop()).clear()


def _start(settings: ServerSettings, command: str) -> None:
    transfers = Transfers(settings)
    lock = FileLock(transfers.folder / "lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise PassingFault(f"Another run has started a server for {settings.url}. Choose another port") from error
    transfers.clear()
    clear_on_release(settings)
    log = transfers.folder / "server.log"
    say(f"  Starting the inference server. Its log is {log}.")
    process = start_tethered(["sh", "-c", f"{WAIT_FOR_THE_SERVER}; {command}"], VARIABLES | os.environ, log)
    _started[settings.url] = Started(command, process, lock)
    try:
        _wait_until_healthy(settings, process, log)
    except BaseException:
        _stop(settings.url)
        raise
    remove(transfers.hang_marker)


def _wait_until_healthy(settings: ServerSettings, process: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + settings.start_timeout
    while not _is_healthy(settings):
        if process.poll() is not None:
            raise InputError(
                f"`hardware.server.command` ended before it served ({last_words(log)}), with exit code "
                f"{process.returncode}. See {log}."
            )
        if time.monotonic() > deadline:
            raise RlhfError(
                f"Nothing answers at {settings.url} after {settings.start_timeout:g} s. See {log}, check that the "
                "command gives that port, or raise `hardware.server.start_timeout`."
            )
        time.sleep(0.5)


def _is_healthy(settings: ServerSettings) -> bool:
    impatient = settings.model_copy(update={"timeout": min(settings.timeout, SECONDS_FOR_A_HEALTH_CHECK)})
    with suppress(PassingFault):
        return Connection(impatient).get("/health").is_success
    return False


def _stop(url: str) -> None:
    started = _started.pop(url, None)
    if started is not None:
        started.process.communicate()  # this closes its input, at which the tether ends the server
        started.lock.release()

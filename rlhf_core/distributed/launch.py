"""Starting a stage's worker processes, answering their calls, and ending them all when one fails.

The launching process trains nothing. It stays the only one that reports, asks judges and talks to the servers. What
the workers need, it leaves in a folder that every host sees at the same path.
"""

import json
import os
import pickle
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from rlhf_core.atomic import remove
from rlhf_core.distributed.devices import uses_cuda
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.host import HostOrder
from rlhf_core.distributed.relay import RelayServer
from rlhf_core.distributed.remote_code import REMOTE_CODE
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.worker import FAILURE_PREFIX, RESULT_FILE, TASK_FILE, Task
from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_core.reporter import Reporter

T = TypeVar("T")
REMOTE_SHELL = "ssh -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15"
SECONDS_TO_STOP = 10


def require_devices(settings: HardwareSettings) -> None:
    """Raise InputError if the settings ask for more processes than this host has GPUs."""
    if not uses_cuda(settings):
        return
    count = torch.cuda.device_count()
    if settings.processes > count:
        raise InputError(f"`hardware.processes` is {settings.processes}, and there are {count} GPUs. Lower it.")


def run_across(
    settings: HardwareSettings, folder: Path, work: Callable[..., T], reporter: Reporter, **served: Any
) -> T:
    """Run `work(hardware, reporter, **served)` in every process that the settings ask for; return the first's result.

    With one process, it runs right here. Otherwise `work` is pickled into `folder`, which is emptied first. The
    reporter and the `served` objects stay here, and the workers get proxies whose calls come back to them.
    """
    if settings.world_size == 1:
        return work(Hardware(settings), reporter, **served)
    require_devices(settings)
    torch.cuda.empty_cache()
    where = f" on {1 + len(settings.hosts)} hosts" if settings.hosts else ""
    reporter.say(f"  In {settings.world_size} processes{where}.")
    remove(folder)
    folder.mkdir(parents=True)
    with TemporaryDirectory() as private, RelayServer(Path(private), served | {"reporter": reporter}) as server:
        task = Task(work, settings, server.address, server.methods, REMOTE_CODE.get())
        (folder / TASK_FILE).write_bytes(pickle.dumps(task))
        failed_host = _run_hosts(settings, folder, server)
    if failed_host is not None:
        raise _failure(settings, folder, failed_host)
    result = pickle.loads((folder / RESULT_FILE).read_bytes())
    remove(folder)
    return result


def _run_hosts(settings: HardwareSettings, folder: Path, server: RelayServer) -> int | None:
    """Start every host, and answer calls until all have ended or one fails. Returns that one's number, if any."""
    with ExitStack() as stack:
        host_count = 1 + len(settings.hosts)
        hosts = [stack.enter_context(_started_host(settings, folder, index)) for index in range(host_count)]
        while True:
            exit_codes = [host.poll() for host in hosts]  # None while a host runs
            for index, exit_code in enumerate(exit_codes):
                if exit_code:
                    return index
            if None not in exit_codes:
                return None
            server.answer(seconds=0.05)


@contextmanager
def _started_host(settings: HardwareSettings, folder: Path, index: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Run `host.py` on host number `index` for the length of the block. Host 0 is this machine.

    A host's workers end when its standard input closes, which it does even if this process is killed.
    """
    command = [sys.executable, "-P", "-m", "rlhf_core.distributed.host"]
    if index > 0:
        shell = shlex.split(os.environ.get("RLHF_SSH") or REMOTE_SHELL)
        command = [*shell, settings.hosts[index - 1], *map(shlex.quote, command)]
    order = HostOrder(str(folder), index, settings.processes, hosts=1 + len(settings.hosts))
    with _log_path(folder, index).open("wb") as log:
        try:
            process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            raise InputError(
                f"`{command[0]}` could not be started ({brief(error)}). Install it, or set RLHF_SSH."
            ) from error
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):  # it has ended already, and its log says why
            process.stdin.write(json.dumps(asdict(order)).encode() + b"\n")
        yield process
    finally:
        process.stdin.close()
        try:
            process.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _log_path(folder: Path, index: int) -> Path:
    return folder / f"host-{index}.log"


def _failure(settings: HardwareSettings, folder: Path, index: int) -> BaseException:
    """The error to raise now that host number `index` has failed.

    An error that a worker saved is the cause, since the other workers fail only for having lost it. Without one, the
    message quotes the host's log.
    """
    saved_errors = sorted(folder.glob(f"{FAILURE_PREFIX}*"))
    if saved_errors:
        return pickle.loads(saved_errors[0].read_bytes())
    log = _log_path(folder, index)
    lines = log.read_text(errors="replace").strip().splitlines()
    last_line = lines[-1] if lines else "nothing"
    host_name = settings.hosts[index - 1] if index > 0 else "this host"
    return RlhfError(
        f"A process on {host_name} died, so all were stopped. Its log, "
        f"{log}, ends: {last_line[:300].rstrip('.')}. The same command continues from the last checkpoint."
    )

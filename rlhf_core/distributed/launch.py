"""Starting a stage's processes, serving them, and ending them all when one fails.

The launching process trains nothing. It stays the only one that reports, asks judges and talks to the servers. What
the others need, it leaves in a folder that every host sees at the same path.
"""

import json
import os
import pickle
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch

from rlhf_core.atomic import remove
from rlhf_core.distributed.hardware import Hardware, uses_cuda
from rlhf_core.distributed.relay import Server
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.worker import FAILURE, RESULT, TASK, Task
from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_core.models.source import REMOTE_CODE
from rlhf_core.reporter import Reporter

T = TypeVar("T")
REMOTE_SHELL = "ssh -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=15"
SECONDS_TO_STOP = 10


def require_devices(settings: HardwareSettings) -> None:
    if uses_cuda(settings) and settings.processes > (count := torch.cuda.device_count()):
        raise InputError(f"`hardware.processes` is {settings.processes}, and there are {count} GPUs. Lower it.")


def run_across(
    settings: HardwareSettings, folder: Path, work: Callable[..., T], reporter: Reporter, **served: Any
) -> T:
    """`work(hardware, reporter, **served)`, in every process. Returns the first's result.

    `work` is pickled. What is `served` stays here, and the processes get stand-ins whose calls come back to it.
    """
    if settings.world_size == 1:
        return work(Hardware(settings), reporter, **served)
    require_devices(settings)
    torch.cuda.empty_cache()
    where = f" on {1 + len(settings.hosts)} hosts" if settings.hosts else ""
    reporter.say(f"  In {settings.world_size} processes{where}.")
    remove(folder)
    folder.mkdir(parents=True)
    with TemporaryDirectory() as private, Server(Path(private), served | {"reporter": reporter}) as server:
        task = Task(work, settings, server.address, server.methods, REMOTE_CODE.get())
        (folder / TASK).write_bytes(pickle.dumps(task))
        with ExitStack() as stack:
            hosts = [stack.enter_context(_host(settings, folder, index)) for index in range(1 + len(settings.hosts))]
            while None in (codes := [host.poll() for host in hosts]) and not any(codes):
                server.answer(seconds=0.05)
    if any(codes):
        raise _failure(settings, folder, next(index for index, code in enumerate(codes) if code))
    result = pickle.loads((folder / RESULT).read_bytes())
    remove(folder)
    return result


@contextmanager
def _host(settings: HardwareSettings, folder: Path, index: int) -> Iterator["subprocess.Popen[bytes]"]:
    """A host's processes end when its standard input closes, which it does even if this process is killed."""
    command = [sys.executable, "-P", "-m", "rlhf_core.distributed.host"]
    if index:
        shell = shlex.split(os.environ.get("RLHF_SSH") or REMOTE_SHELL)
        command = [*shell, settings.hosts[index - 1], *map(shlex.quote, command)]
    order = {"folder": str(folder), "host": index, "processes": settings.processes, "hosts": 1 + len(settings.hosts)}
    with (folder / f"host-{index}.log").open("wb") as log:
        try:
            process = subprocess.Popen(
                command, 0, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        except OSError as error:
            raise InputError(
                f"`{command[0]}` could not be started ({brief(error)}). Install it, or set RLHF_SSH."
            ) from error
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):  # it has ended already, and its log says why
            process.stdin.write(json.dumps(order).encode() + b"\n")
        yield process
    finally:
        process.stdin.close()
        try:
            process.wait(SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _failure(settings: HardwareSettings, folder: Path, index: int) -> BaseException:
    """A process's own account if there is one. The others fail too, but only for having lost it."""
    for path in sorted(folder.glob(f"{FAILURE}-*")):
        return pickle.loads(path.read_bytes())
    log = folder / f"host-{index}.log"
    last = (log.read_text(errors="replace").strip().splitlines() or ["nothing"])[-1]
    return RlhfError(
        f"A process on {settings.hosts[index - 1] if index else 'this host'} died, so all were stopped. Its log, "
        f"{log}, ends: {last[:300].rstrip('.')}. The same command continues from the last checkpoint."
    )

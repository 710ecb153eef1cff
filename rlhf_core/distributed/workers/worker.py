"""What each of a stage's worker processes does: join the group, run the task, save the outcome."""

import atexit
import ctypes
import os
import pickle
import platform
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import distributed

from rlhf_core.distributed.devices import uses_cuda
from rlhf_core.distributed.group import Group
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings, remote_code
from rlhf_core.distributed.workers.relay import Channel, ServedMethods, make_proxies
from rlhf_core.errors import RlhfError
from rlhf_core.runtime.atomic import atomic_path

# In the folder that the launching process and the workers share.
TASK_FILE = "task.pickle"
RESULT_FILE = "result.pickle"
FAILURE_PREFIX = "failure-"  # and the rank

M_MMAP_THRESHOLD = -3  # glibc's number for that setting
COLLECTIVE_TIMEOUT = timedelta(days=1)  # a judge may be slow, and it is the launcher that notices a dead process


@dataclass(frozen=True)
class Task:
    """What the launching process leaves for the workers."""

    work: Callable[..., Any]
    settings: HardwareSettings
    served_methods: ServedMethods
    trust_remote_code: bool


def log_path(folder: Path, rank: int) -> Path:
    return folder / f"process-{rank}.log"


def run_task(folder: Path, rank: int, device_index: int, channel: Channel | None) -> None:
    """Run the task in `folder` as the worker of this rank. `device_index` numbers its GPU on its host."""
    task: Task = pickle.loads((folder / TASK_FILE).read_bytes())
    group = _join_group(task.settings, folder, rank, device_index)
    if task.settings.shards and not uses_cuda(task.settings):
        return_freed_memory()
    try:
        with remote_code(trusted=task.trust_remote_code):
            hardware = Hardware(task.settings, group)
            proxies = make_proxies(channel, task.served_methods, group)
            result = task.work(hardware, **proxies)
    except (RlhfError, torch.OutOfMemoryError) as error:
        _write_pickle(folder / f"{FAILURE_PREFIX}{group.rank}", error)
        raise
    if group.is_main:
        _write_pickle(folder / RESULT_FILE, result)
    group.barrier()  # no worker leaves while another still needs it
    distributed.destroy_process_group()


def _join_group(settings: HardwareSettings, folder: Path, rank: int, device_index: int) -> Group:
    """Meet the other workers through a file in `folder`, so that nothing listens for them, and start torch's group."""
    group = Group(rank, settings.world_size)
    # accelerate reads its place from these. It takes over the group, so it never uses the address.
    place = {"RANK": rank, "WORLD_SIZE": group.size, "LOCAL_RANK": device_index, "LOCAL_WORLD_SIZE": settings.processes}
    os.environ.update({name: str(value) for name, value in place.items()}, MASTER_ADDR="127.0.0.1")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if settings.node_count == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    backend = "gloo"
    if uses_cuda(settings):
        backend = "nccl"
        torch.cuda.set_device(device_index)
    store = distributed.FileStore(str(folder / "meeting"), group.size)
    store.set_timeout(COLLECTIVE_TIMEOUT)  # NCCL meets through it at its first collective, however late that is
    distributed.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.size, timeout=COLLECTIVE_TIMEOUT
    )
    return group


def return_freed_memory() -> None:
    """Have the C library give each freed block of a megabyte or more back to the system.

    glibc otherwise keeps blocks of up to 32 MB, and so every sharded process would go on holding the weights that it
    has gathered and released.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def _write_pickle(path: Path, value: object) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(pickle.dumps(value))


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _exit_without_teardown(code: int) -> NoReturn:
    """Run the exit handlers, and end the process without shutting the interpreter down.

    After sharding, gloo's threads outlive `destroy_process_group`. Now and then one of them aborts the process during
    that shutdown, which would fail a stage that has finished.
    """
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def main(folder: str, rank: str, device_index: str, channel_descriptor: str = "") -> None:
    """The worker as a program. It ends with the process that started it, which holds its standard input open."""
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    channel = Connection(int(channel_descriptor)) if channel_descriptor else None
    try:
        run_task(Path(folder), int(rank), int(device_index), channel)
    except Exception:
        traceback.print_exc()
        _exit_without_teardown(1)
    _exit_without_teardown(0)


if __name__ == "__main__":
    main(*sys.argv[1:])

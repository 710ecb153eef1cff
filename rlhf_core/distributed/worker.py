"""The program that torchrun starts for each of a stage's processes: join the group, run the task, save the outcome."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from rlhf_core.atomic import atomic_path
from rlhf_core.distributed.devices import uses_cuda
from rlhf_core.distributed.group import Group
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.relay import ServedMethods, connect_proxies
from rlhf_core.distributed.remote_code import remote_code
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import RlhfError

# In the folder that the launching process and the workers share.
TASK_FILE = "task.pickle"
RESULT_FILE = "result.pickle"
FAILURE_PREFIX = "failure-"  # and the rank

COLLECTIVE_TIMEOUT = timedelta(days=1)  # a judge may be slow, and it is the launcher that notices a dead process


@dataclass(frozen=True)
class Task:
    """What the launching process leaves for the workers."""

    work: Callable[..., Any]
    settings: HardwareSettings
    relay_address: str
    served_methods: ServedMethods
    trust_remote_code: bool


def main(folder: Path, host: int) -> None:
    """Run the task in `folder` as one of the workers of host number `host`."""
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()
    task: Task = pickle.loads((folder / TASK_FILE).read_bytes())
    group = _join_group(task.settings, folder, host)
    try:
        with remote_code(trusted=task.trust_remote_code):
            hardware = Hardware(task.settings, group)
            proxies = connect_proxies(task.relay_address, task.served_methods, group)
            result = task.work(hardware, **proxies)
    except (RlhfError, torch.OutOfMemoryError) as error:
        _write_pickle(folder / f"{FAILURE_PREFIX}{group.rank}", error)
        raise
    if group.is_main:
        _write_pickle(folder / RESULT_FILE, result)
    group.broadcast(None)  # a barrier: no worker leaves while another still needs it
    distributed.destroy_process_group()


def _join_group(settings: HardwareSettings, folder: Path, host: int) -> Group:
    """Meet the other workers through a file in `folder`, and start torch's process group."""
    local_rank = int(os.environ["LOCAL_RANK"])
    group = Group(rank=host * settings.processes + local_rank, size=settings.world_size)
    os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), TOKENIZERS_PARALLELISM="false")
    backend = "gloo"
    if uses_cuda(settings):
        backend = "nccl"
        torch.cuda.set_device(local_rank)
    store = distributed.FileStore(str(folder / "meeting"), group.size)
    distributed.init_process_group(
        backend, store=store, rank=group.rank, world_size=group.size, timeout=COLLECTIVE_TIMEOUT
    )
    return group


def _exit_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _write_pickle(path: Path, value: object) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

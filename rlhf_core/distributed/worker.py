"""One of a stage's processes, as torchrun starts it."""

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
from rlhf_core.distributed.group import Group
from rlhf_core.distributed.hardware import Hardware, uses_cuda
from rlhf_core.distributed.relay import stand_ins
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import RlhfError
from rlhf_core.models.source import remote_code

TASK, RESULT, FAILURE = "task.pickle", "result.pickle", "failure"
PATIENCE = timedelta(days=1)  # a judge may be slow, and it is the launcher that notices a dead process


@dataclass(frozen=True)
class Task:
    work: Callable[..., Any]
    settings: HardwareSettings
    address: str
    methods: dict[str, list[str] | None]
    trust_remote_code: bool


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _leave(path: Path, value: object) -> None:
    with atomic_path(path) as draft:
        draft.write_bytes(pickle.dumps(value))


def main(folder: Path, host: int) -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    task: Task = pickle.loads((folder / TASK).read_bytes())
    local = int(os.environ["LOCAL_RANK"])
    group = Group(host * task.settings.processes + local, task.settings.world_size)
    os.environ.update(RANK=str(group.rank), WORLD_SIZE=str(group.size), TOKENIZERS_PARALLELISM="false")
    if gpu := uses_cuda(task.settings):
        torch.cuda.set_device(local)
    store = distributed.FileStore(str(folder / "meeting"), group.size)
    distributed.init_process_group(
        "nccl" if gpu else "gloo", store=store, rank=group.rank, world_size=group.size, timeout=PATIENCE
    )
    try:
        with remote_code(trusted=task.trust_remote_code):
            result = task.work(Hardware(task.settings, group), **stand_ins(task.address, task.methods, group))
    except (RlhfError, torch.OutOfMemoryError) as error:
        _leave(folder / f"{FAILURE}-{group.rank}", error)
        raise
    if group.leads:
        _leave(folder / RESULT, result)
    group.agree(None)  # none leaves while another still needs it
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

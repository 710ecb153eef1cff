"""Starting a stage's worker processes, answering their calls, and ending them all when one fails.

The launching process trains nothing. It stays the only one that reports, asks judges and talks to the servers. What
the workers need, it leaves in a folder that every host sees at the same path.
"""

import os
import pickle
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import torch

from rlhf_core.distributed.devices import free_unused_memory, uses_cuda
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import REMOTE_CODE, HardwareSettings
from rlhf_core.distributed.workers.job import Job
from rlhf_core.distributed.workers.local_workers import Workers, local_workers
from rlhf_core.distributed.workers.relay import serving
from rlhf_core.distributed.workers.worker import FAILURE_PREFIX, RESULT_FILE, TASK_FILE, Task, log_path
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.runtime.atomic import remove
from rlhf_core.runtime.reporter import Reporter

T = TypeVar("T")


def require_devices(settings: HardwareSettings) -> None:
    """Raise InputError if the processes that the settings ask for cannot be started from here."""
    uses_ray = settings.ray or settings.hosts
    if Job.current:
        Job.current.require_match(settings)
    elif uses_ray and not find_spec("ray"):
        raise InputError(
            "`hardware.ray` and `hardware.hosts` need Ray on every host: `pip install rlhf-pipeline[ray]`."
        )
    elif settings.nodes > 1 and not uses_ray:
        raise InputError(
            f"`hardware.nodes` is {settings.nodes}. Give a cluster as `hardware.ray`, or start `rlhf` with torchrun."
        )
    count = torch.cuda.device_count()
    if uses_cuda(settings) and settings.processes > count and not settings.joins_a_cluster:
        raise InputError(f"`hardware.processes` is {settings.processes}, and there are {count} GPUs. Lower it.")


def run_across(
    settings: HardwareSettings, folder: Path, work: Callable[..., T], reporter: Reporter, **served: Any
) -> T:
    """Run `work(hardware, reporter, **served)` in every process that the settings ask for; return the first's result.

    With one process, it runs right here. Otherwise `work` is pickled into `folder`, which is emptied first. The
    reporter and the `served` objects stay here, and the workers get proxies whose calls come back to them.
    """
    require_devices(settings)
    if settings.world_size == 1:
        return work(Hardware(settings), reporter, **served)
    free_unused_memory()
    where = f" on {settings.node_count} hosts" if settings.node_count > 1 else ""
    reporter.say(f"  In {settings.world_size} processes{where}.")
    remove(folder)
    folder.mkdir(parents=True)
    with serving(served | {"reporter": reporter}) as methods:
        (folder / TASK_FILE).write_bytes(pickle.dumps(Task(work, settings, methods, REMOTE_CODE.get())))
        with _started_workers(settings, folder) as workers:
            while None in (exit_codes := workers.exit_codes()) and not any(exit_codes):
                workers.answer_a_call()
    if any(exit_codes):
        raise _failure(folder, exit_codes)
    result = pickle.loads((folder / RESULT_FILE).read_bytes())
    remove(folder)
    return result


def _started_workers(settings: HardwareSettings, folder: Path) -> AbstractContextManager[Workers]:
    if Job.current:
        return Job.current.workers(folder)
    if not (settings.ray or settings.hosts):
        return local_workers(folder, settings.processes, sharing_cores=settings.processes)
    if settings.ray == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback, if set before import
    from rlhf_core.distributed.workers.ray_workers import ray_workers

    return ray_workers(settings, folder)


def _failure(folder: Path, exit_codes: list[int | None]) -> BaseException:
    """The error to raise now that a worker has failed.

    The others fail only for having lost it, with the code 1. So the cause is an error that a worker saved, or else the
    first worker with another code.
    """
    saved_errors = sorted(folder.glob(f"{FAILURE_PREFIX}*"))
    if saved_errors:
        return pickle.loads(saved_errors[0].read_bytes())
    failed = {rank: code for rank, code in enumerate(exit_codes) if code}
    rank = min(failed, key=lambda rank: failed[rank] == 1)
    log = log_path(folder, rank)
    if failed[rank] < 0:
        how = f"was ended by {signal.Signals(-failed[rank]).name}"
    else:
        lines = log.read_text(errors="replace").strip().splitlines() or ["its log is empty"]
        how = f"failed ({lines[-1][:300].rstrip('.')})"
    memory = " It may have run out of memory." if failed[rank] == -signal.SIGKILL else ""
    return RlhfError(
        f"Process {rank} {how}, so all were stopped.{memory} Its log is {log}. The same command continues from the "
        "last checkpoint."
    )

"""Workers that are child processes of this one."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from time import sleep

from rlhf_core.distributed.workers import relay
from rlhf_core.distributed.workers.worker import log_path

SECONDS_BETWEEN_CHECKS = 0.05


@dataclass(frozen=True)
class Workers:
    """A stage's running workers, however they were started."""

    exit_codes: Callable[[], list[int | None]]  # by rank: None while it runs, and negative if a signal ended it
    answer_a_call: Callable[[], None]  # waits a moment for a call from the first worker, and answers it


@contextmanager
def local_workers(folder: Path, count: int, sharing_cores: int) -> Iterator[Workers]:
    """Run the first `count` workers for the length of the block. `sharing_cores` is the number on this host."""
    with ExitStack() as stack:
        our_end, their_end = Pipe()
        stack.enter_context(our_end)
        with their_end:
            processes = [
                stack.enter_context(worker_process(folder, rank, rank, sharing_cores, None if rank else their_end))
                for rank in range(count)
            ]

        def answer_a_call() -> None:
            if not our_end.poll(SECONDS_BETWEEN_CHECKS):
                return
            try:
                call = our_end.recv_bytes()
            except (EOFError, OSError):  # the worker has ended, and its exit code will say how
                sleep(SECONDS_BETWEEN_CHECKS)
                return
            result = relay.answer(call)
            with suppress(OSError):
                our_end.send_bytes(result)

        yield Workers(lambda: [process.poll() for process in processes], answer_a_call)


@contextmanager
def worker_process(
    folder: Path, rank: int, device_index: int, sharing_cores: int, channel: Connection | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run one worker for the length of the block. It also ends if this process is killed."""
    descriptors = [channel.fileno()] if channel else []
    arguments = map(str, [folder, rank, device_index, *descriptors])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with log_path(folder, rank).open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rlhf_core.distributed.workers.worker", *arguments],
            env={"OMP_NUM_THREADS": str(max(1, cores // sharing_cores))} | os.environ,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C is for this process, which then ends the worker
        )
    with process:
        try:
            yield process
        finally:
            process.kill()

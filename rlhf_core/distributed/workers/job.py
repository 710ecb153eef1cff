"""Running under a launcher, such as torchrun or `accelerate launch`, which starts `rlhf` once for each device.

The first of those processes runs the command. Each of the others waits, and starts its device's worker for each stage.
They talk through the key-value store that the launcher has set up.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import ClassVar, Self

from torch import distributed

from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.workers.local_workers import SECONDS_BETWEEN_CHECKS, Workers, local_workers, worker_process
from rlhf_core.errors import InputError

# Left in the environment, these would make accelerate take this process for one of a group that is training.
LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_", "ACCELERATE_", "PMI_")
NO_MORE_STAGES = ""
LONGEST_WAIT = timedelta(days=20)
TIME_TO_STOP = timedelta(seconds=20)


@dataclass
class Job:
    """This process's place among those that a launcher has started."""

    store: distributed.Store
    rank: int
    size: int
    device_index: int
    on_this_host: int
    stages: int = 0  # how many the first process has started

    current: ClassVar["Job | None"] = None

    @classmethod
    def join(cls) -> Self:
        """Take this process's place from the environment, as torchrun and `accelerate launch` give it."""
        store, rank, size = next(distributed.rendezvous("env://"))
        attempt = distributed.PrefixStore(f"rlhf-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        job = cls(attempt, rank, size, int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", size)))
        for name in list(os.environ):
            if name.startswith(LAUNCHER_VARIABLES):
                del os.environ[name]
        return job

    def require_match(self, settings: HardwareSettings) -> None:
        """Raise InputError unless the recipe asks for the processes that the launcher has started."""
        nodes = self.size // self.on_this_host
        if (settings.processes, settings.nodes) != (self.on_this_host, nodes) or settings.ray or settings.hosts:
            raise InputError(
                f"The launcher has started {self.on_this_host} process(es) on each of {nodes} machine(s). Add `--set "
                f"hardware.processes={self.on_this_host} --set hardware.nodes={nodes}`, and give neither "
                "`hardware.ray` nor `hardware.hosts`."
            )

    @contextmanager
    def leading(self) -> Iterator[None]:
        """For the first process: stages in the block use the job, and the others are dismissed after it."""
        Job.current = self
        try:
            yield
        finally:
            Job.current = None
            self.store.set(f"{self.stages}/folder", NO_MORE_STAGES)

    @contextmanager
    def workers(self, folder: Path) -> Iterator[Workers]:
        """For the first process: have every process run its worker for the length of the block."""
        stage = self.stages
        self.stages += 1
        self.store.set(f"{stage}/folder", str(folder))
        keys = [f"{stage}/exit/{rank}" for rank in range(1, self.size)]

        def others_codes() -> list[int | None]:
            return [int(self.store.get(key)) if self.store.check([key]) else None for key in keys]

        try:
            with local_workers(folder, 1, self.on_this_host) as first:
                yield Workers(lambda: first.exit_codes() + others_codes(), first.answer_a_call)
        finally:
            self.store.set(f"{stage}/stop", "")
            with suppress(distributed.DistError):  # a retry must not start beside them
                self.store.wait(keys, TIME_TO_STOP)

    def follow(self) -> None:
        """For the other processes: run a worker for each stage, until there are no more."""
        with suppress(distributed.DistError):  # the store has gone with the first process
            for stage in count():
                self.store.wait([f"{stage}/folder"], LONGEST_WAIT)
                folder = self.store.get(f"{stage}/folder").decode()
                if folder == NO_MORE_STAGES:
                    return
                with worker_process(Path(folder), self.rank, self.device_index, self.on_this_host) as worker:
                    while worker.poll() is None and not self.store.check([f"{stage}/stop"]):
                        time.sleep(SECONDS_BETWEEN_CHECKS)
                self.store.set(f"{stage}/exit/{self.rank}", str(worker.returncode))

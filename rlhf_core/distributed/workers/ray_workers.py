"""Workers that are Ray actors, in a placement group with one bundle for each machine."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlhf_core.distributed.devices import uses_cuda
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.workers import relay
from rlhf_core.distributed.workers.local_workers import Workers
from rlhf_core.distributed.workers.ray_cluster import cluster_token, ray_cluster
from rlhf_core.distributed.workers.worker import log_path, run_task
from rlhf_core.errors import PassingFault

SECONDS_TO_PLACE = 300
SECONDS_TO_WAIT_FOR_A_CALL = 0.2
LOST = 2  # stands for the exit code of an actor that died, of which Ray gives none


class RayWorker:
    """One worker. While `run` takes one of its threads, the launching process fetches its calls through another."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[bytes] = SimpleQueue()
        self._results: SimpleQueue[bytes] = SimpleQueue()

    def run(self, folder: Path, rank: int) -> int:
        """Run the task, and return an exit code."""
        if not folder.is_dir():
            raise FileNotFoundError(f"this host does not see {folder}. Every host needs the workspace at the same path")
        with log_path(folder, rank).open("wb") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        gpus = ray.get_gpu_ids()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        device_index = rank
        if gpus:
            device_index = visible.split(",").index(str(gpus[0])) if visible else int(gpus[0])
        try:
            run_task(folder, rank, device_index, self if rank == 0 else None)
        except Exception:
            os.write(2, traceback.format_exc().encode())
            return 1
        return 0

    def send_bytes(self, call: bytes) -> None:
        self._calls.put(call)

    def recv_bytes(self) -> bytes:
        return self._results.get()

    def next_call(self) -> bytes | None:
        with suppress(Empty):
            return self._calls.get(timeout=SECONDS_TO_WAIT_FOR_A_CALL)
        return None

    def reply(self, result: bytes) -> None:
        self._results.put(result)


@contextmanager
def ray_workers(settings: HardwareSettings, folder: Path) -> Iterator[Workers]:
    """Run the workers for the length of the block. Ray ends them when this process leaves the cluster, or dies."""
    with ray_cluster(settings, folder):
        actors = _start_actors(settings)
        runs = [actor.run.remote(folder, rank) for rank, actor in enumerate(actors)]

        def exit_codes() -> list[int | None]:
            ended, _ = ray.wait(runs, num_returns=len(runs), timeout=0)
            return [_exit_code(run, log_path(folder, rank)) if run in ended else None for rank, run in enumerate(runs)]

        def answer_a_call() -> None:
            call = None
            with suppress(RayError):  # the worker has died, and its exit code will say so
                call = ray.get(actors[0].next_call.remote())
            if call is not None:
                actors[0].reply.remote(relay.answer(call))

        yield Workers(exit_codes, answer_a_call)


def _start_actors(settings: HardwareSettings) -> list[Any]:
    """Reserve the devices, and start an actor on each, in the order of their ranks."""
    gpus = int(uses_cuda(settings))
    core_counts = sorted((node["Resources"].get("CPU", 1) for node in ray.nodes() if node["Alive"]), reverse=True)
    cores = core_counts[: settings.node_count][-1]  # of the smallest machine that is needed
    cpus = 1 if gpus else cores / settings.processes
    cpus = int(cpus) if cpus >= 1 else int(100 * cpus) / 100  # Ray takes a fraction only below 1
    bundle = {"CPU": cpus * settings.processes, "GPU": gpus * settings.processes}
    group = placement_group([bundle] * settings.node_count, "STRICT_SPREAD")
    try:
        ray.get(group.ready(), timeout=SECONDS_TO_PLACE)
    except GetTimeoutError:
        raise PassingFault(
            f"The Ray cluster has not had {settings.node_count} machine(s) with {bundle} free in {SECONDS_TO_PLACE} s. "
            "See `ray status`, and `hardware.processes` and `hardware.nodes`"
        ) from None

    # NCCL is fastest when each worker sees all of its machine's GPUs.
    variables = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
    if not settings.joins_a_cluster:
        variables["HOME"] = str(Path.home())  # Ray's own processes have been given another
        variables["RAY_AUTH_TOKEN"] = cluster_token()
    key_variable = settings.server.api_key_env if settings.server else None
    if key_variable and key_variable in os.environ:  # it is the first worker that talks to an inference server
        variables[key_variable] = os.environ[key_variable]
    actor_class: Any = ray.remote(RayWorker)
    options = {"num_cpus": cpus, "num_gpus": gpus, "max_concurrency": 2, "runtime_env": {"env_vars": variables}}
    return [
        actor_class.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, node), **options).remote()
        for node in range(settings.node_count)
        for _ in range(settings.processes)
    ]


def _exit_code(run: Any, log: Path) -> int:
    try:
        return int(ray.get(run))
    except RayError as error:
        with log.open("a") as file:
            print(f"Ray lost it: {' '.join(str(error).split())[-250:]}", file=file)
        return LOST

"""The program that runs on each host of a stage: it starts that host's workers through torchrun.

The launching process sends a `HostOrder` as one line of standard input, and then holds the pipe open. When it closes,
the workers are stopped. They meet the other hosts' workers through a file, so that nothing listens for a rendezvous.
"""

import json
import os
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory


@dataclass(frozen=True)
class HostOrder:
    """What the launching process tells one host."""

    folder: str  # holds the task, and is seen by every host
    host: int  # this host's number, from 0
    processes: int  # on each host
    hosts: int


def main() -> None:
    order = HostOrder(**json.loads(sys.stdin.readline()))
    if not Path(order.folder).is_dir():
        sys.exit(f"This host does not see {order.folder}. Every host needs the workspace at the same path.")
    threading.Thread(target=_stop_when_stdin_closes, daemon=True).start()
    _set_environment(order)
    _run_workers(order)


def _stop_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)  # torchrun passes it on to the workers


def _set_environment(order: HostOrder) -> None:
    """Divide the cores among the workers, and keep their sockets on loopback if there is only one host."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // order.processes)))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # that store would listen on every interface
    os.environ["PYTHONSAFEPATH"] = "1"
    if order.hosts == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)


def _run_workers(order: HostOrder) -> None:
    """Run torchrun until the workers end. If one fails, exit with a line that says how."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with TemporaryDirectory() as private_folder:
        options = [
            f"--nproc-per-node={order.processes}",
            "--local-addr=127.0.0.1",
            f"--log-dir={private_folder}",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={private_folder}/meeting",
            "--rdzv-conf=store_type=file",
        ]
        worker = ["-m", "rlhf_core.distributed.worker", order.folder, str(order.host)]
        try:
            torchrun.run(torchrun.parse_args([*options, *worker]))
        except ChildFailedError as error:
            _, failure = error.get_first_failure()
            how = f"was ended by {failure.signal_name()}" if failure.exitcode < 0 else "failed, as shown above"
            message = f"Process {failure.local_rank} {how}."
            if failure.exitcode == -signal.SIGKILL:
                message += " It may have run out of memory."
            sys.exit(message)


if __name__ == "__main__":
    main()

"""One host's share of a stage: torchrun, tied to the launching process by standard input.

Its processes meet the other hosts' through a file, so that nothing listens for a rendezvous.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path
from tempfile import TemporaryDirectory


def _end_with_the_launcher() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)  # torchrun passes it on


def main() -> None:
    order = json.loads(sys.stdin.readline())
    if not Path(order["folder"]).is_dir():
        sys.exit(f"This host does not see {order['folder']}. Every host needs the workspace at the same path.")
    threading.Thread(target=_end_with_the_launcher, daemon=True).start()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // order["processes"])))
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # it would listen on every interface
    os.environ["PYTHONSAFEPATH"] = "1"
    if order["hosts"] == 1:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")

    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    with TemporaryDirectory() as own:
        options = [f"--nproc-per-node={order['processes']}", "--local-addr=127.0.0.1", f"--log-dir={own}"]
        options += ["--rdzv-backend=c10d", f"--rdzv-endpoint={own}/meeting", "--rdzv-conf=store_type=file"]
        try:
            run.run(
                run.parse_args([*options, "-m", "rlhf_core.distributed.worker", order["folder"], str(order["host"])])
            )
        except ChildFailedError as error:
            _, first = error.get_first_failure()
            how = f"was ended by {first.signal_name()}" if first.exitcode < 0 else "failed, as shown above"
            sys.exit(f"Process {first.local_rank} {how}." + " It may have run out of memory." * (first.exitcode == -9))


if __name__ == "__main__":
    main()

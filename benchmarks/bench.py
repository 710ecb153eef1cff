"""Time the same work here and in a peer, and print the table of docs/measurements.md.

    make bench                  # everything, in about 35 minutes on two cores
    make bench WORK="ppo-A rloo"

Both sides get the same weights, prompts, token counts, precision, torch, transformers and allocator settings. Each is a
process of its own. They take turns, a step at a time, so that drift in the machine's speed hits all alike. Where the
peer is tried with several settings, its best is the one compared. TRL is put under build/, where only its side sees it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from works import commands, ppo, reward, rloo, sampling, tracking
from works.turns import MARK, OURS, Clock, Work

from rlhf_core.distributed.hardware import Hardware

WORKS = {"ppo-A": ppo.A, "ppo-B": ppo.B, "reward": reward.WORK, "sampling": sampling.WORK, "rloo": rloo.WORK}
ALONE = {"commands": commands.main, "tracking": tracking.main}
# glibc otherwise returns each large tensor to the system and faults it in again, which costs TRL the most.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33)}
BUILD = Path(__file__).resolve().parent.parent / "build"


def peer_path(version: str | None) -> dict[str, str]:
    if version is None:
        return {}
    if not (folder := BUILD / f"trl-{version}").exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", folder, f"trl=={version}"], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def product_rate(hardware: Hardware) -> float:
    """The best of a few large matrix products, in operations a second."""
    size, times = 8192 if hardware.gpu else 1536, []
    square = torch.randn(size, size, dtype=hardware.dtype, device=hardware.device)
    for _ in range(5):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def turn(worker: "subprocess.Popen[str]") -> dict[str, float] | None:
    """Let a side run one step. None once it has no more."""
    assert worker.stdin and worker.stdout
    print(file=worker.stdin, flush=True)
    return wait_for(worker)


def wait_for(worker: "subprocess.Popen[str]") -> dict[str, float] | None:
    assert worker.stdout
    found = next((json.loads(line.removeprefix(MARK)) for line in worker.stdout if line.startswith(MARK)), None)
    if found is None and worker.wait():
        sys.exit("A side failed.")
    return found


def compare(name: str, work: Work, iterations: int, model: str | None, allocator: dict[str, str]) -> str:
    hardware, rows, rates = Hardware(), [], []
    precision = {"ACCELERATE_MIXED_PRECISION": "bf16" if hardware.dtype == torch.bfloat16 else "no"}
    environment = os.environ | allocator | precision
    print(f"{name} on {hardware.device}, {torch.get_num_threads()} threads, {hardware.dtype}", flush=True)
    with ExitStack() as stack:
        workers = {}
        for label in work.sides:
            command = [sys.executable, __file__, name, "--model", model or work.model, "--side", label]
            own = environment | ({} if label == OURS else peer_path(work.trl))
            worker = subprocess.Popen(command, env=own, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            workers[label] = stack.enter_context(worker)
            stack.callback(worker.kill)
            wait_for(worker)  # it has loaded, and but for an epoch has made one step to warm up
        while len(rows) < (work.epoch or iterations):
            rows.append({label: turn(worker) for label, worker in workers.items()})
            rates.append(product_rate(hardware))
    summary = sum if work.epoch else statistics.median
    seconds = {label: summary(row[label]["seconds"] for row in rows) for label in workers}
    for label, own in seconds.items():
        each = ", ".join(f"{row[label]['seconds']:.3g}" for row in rows)
        print(f"  {label:<36}{own:.3g} s ({each}); peak {rows[-1][label]['peak']:.1f} GB")
    ours, best = seconds.pop(OURS), min(seconds, key=seconds.__getitem__)
    rate, peaks = (
        summary(row[OURS]["operations"] for row in rows) / ours,
        [rows[-1][own]["peak"] for own in (OURS, best)],
    )
    print(
        f"  Ours runs at {rate / 1e9:.0f} GFLOP/s; a large product at {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f}."
    )
    cells = [name, best, f"{ours:.3g} s", f"{seconds[best]:.3g} s", f"{seconds[best] / ours:.2f}x"]
    cells += [
        "{:.1f} and {:.1f} GB".format(*peaks),
        f"{peaks[0] / peaks[1]:.2f}x",
        f"{rate / statistics.median(rates):.0%}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"Of {', '.join([*WORKS, *ALONE])}. Default: all.")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--model", help="A folder to take the model from, where there is no network.")
    parser.add_argument("--stock-malloc", action="store_true", help="Leave glibc's allocator as it is, on both sides.")
    parser.add_argument("--profile", action="store_true", help="Instead, show where one step of ours spends its time.")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.works) - {*WORKS, *ALONE}:
        parser.error(f"there is no work called {min(unknown)}")
    names = options.works or [*WORKS, *ALONE]
    if options.side or options.profile:
        work = WORKS[names[0]]
        work.sides[options.side or OURS](options.model or work.model, Clock(profile=options.profile))
        return
    settings = options.iterations, options.model, {} if options.stock_malloc else ALLOCATOR
    table = [compare(name, WORKS[name], *settings) for name in names if name in WORKS]
    if table:
        print("\n| Work | Peer | Ours | Peer's | Speed | Peak memory | Ours over the peer's | Of the machine's peak |")
        print("|---" * 8 + "|", *table, sep="\n", flush=True)
    for name in filter(ALONE.__contains__, names):
        ALONE[name]()


if __name__ == "__main__":
    main()

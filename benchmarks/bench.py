"""Time the same work here and in a peer, and print the table of docs/measurements.md.

    make bench                  # everything, which takes about two hours on two cores
    make bench WORK="ppo-A rloo"

Both sides get the same weights, prompts, token counts, precision, torch, transformers and allocator settings. Each is a
process of its own. They take turns, a step at a time, so that drift in the machine's speed hits all alike. Where the
peer is tried with several settings, its best is the one compared. TRL is put under build/, where only its side sees it.
The floor is the time that our matrix products alone would take, at the rate of one large product.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from works import commands, decoding, dpo, episodes, overlap, ppo, reward, rloo, sampling, stages, tracking
from works.stand_ins import model_or_stand_in
from works.turns import BUILD, CURRENT_TRL, OURS, REPORT_PREFIX, SMOL, Clock, StepReport, Work

from rlhf_core.distributed.hardware import Hardware

WORKS = {
    "ppo-A": ppo.A,
    "ppo-B": ppo.B,
    "reward": reward.WORK,
    "sampling": sampling.SHORT,
    "sampling-long": sampling.LONG,
    "sampling-system": sampling.SYSTEM,
    "decoding": decoding.WORK,
    "rloo": rloo.work("rloo"),
    "grpo": rloo.work("grpo"),
    "episodes": episodes.WORK,
    "dpo": dpo.WORK,
}
WORKS_WITHOUT_A_PEER = {"commands": commands.main, "tracking": tracking.main, "round": stages.main}
# glibc otherwise returns each large tensor to the system and faults it in again, which costs TRL the most.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


@dataclass(frozen=True)
class Measurements:
    """What was measured of one work."""

    steps: dict[str, list[StepReport]]  # by side
    product_rates: list[float]  # the machine's, after each round of turns


def trl_environment(version: str | None) -> dict[str, str]:
    """The environment variables that let a process import this version of TRL, which is installed if need be."""
    if version is None:
        return {}
    folder = BUILD / f"trl-{version}"
    if not folder.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, "--target", folder, f"trl=={version}"], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def peer_precision(hardware: Hardware) -> dict[str, str]:
    """The environment variable that has TRL compute in the precision that we do."""
    return {"ACCELERATE_MIXED_PRECISION": "bf16" if hardware.dtype == torch.bfloat16 else "no"}


def race_to_a_win_rate(allocator: dict[str, str]) -> None:
    """Run `works/win_rate.py`, in a process that can import TRL."""
    environment = os.environ | allocator | peer_precision(Hardware()) | trl_environment(CURRENT_TRL)
    subprocess.run([sys.executable, "-m", "works.win_rate"], cwd=Path(__file__).parent, env=environment, check=True)


def product_rate(hardware: Hardware) -> float:
    """The machine's present speed: the best of a few large matrix products, in operations a second."""
    size = 8192 if hardware.gpu else 1536
    square = torch.randn(size, size, dtype=hardware.dtype, device=hardware.device)
    times = []
    for _ in range(5):
        start = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def take_turn(side: "subprocess.Popen[str]") -> StepReport:
    """Let a side run one step."""
    assert side.stdin
    print(file=side.stdin, flush=True)
    return wait_for_report(side)


def wait_for_report(side: "subprocess.Popen[str]") -> StepReport:
    """Read a side's output up to the report of its next step."""
    assert side.stdout
    for line in side.stdout:
        if line.startswith(REPORT_PREFIX):
            return StepReport(**json.loads(line.removeprefix(REPORT_PREFIX)))
    sys.exit("A side failed.")


def measure(name: str, work: Work, iterations: int, model: str | None, allocator: dict[str, str]) -> Measurements:
    """Start each side of the work in a process of its own, and let them take turns."""
    hardware = Hardware()
    print(f"{name} on {hardware.device}, {torch.get_num_threads()} threads, {hardware.dtype}", flush=True)
    measurements = Measurements(steps={label: [] for label in work.sides}, product_rates=[])
    with ExitStack() as stack:
        sides = {}
        for label in work.sides:
            command = [sys.executable, __file__, name, "--model", model or work.model, "--side", label]
            environment = os.environ | allocator | peer_precision(hardware)
            if not label.startswith(OURS):
                environment |= trl_environment(work.trl)
            side = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            sides[label] = stack.enter_context(side)
            stack.callback(side.kill)
            wait_for_report(side)  # it has loaded and, unless the work is an epoch, made one step to warm up
        for _ in range(work.epoch or iterations):
            for label, side in sides.items():
                measurements.steps[label].append(take_turn(side))
            measurements.product_rates.append(product_rate(hardware))
    return measurements


def summarise(name: str, work: Work, measurements: Measurements) -> list[str]:
    """Print each side's times. Returns a row of the table for each side of ours, beside the fastest peer."""
    combine = sum if work.epoch else statistics.median
    seconds = {}
    peaks = {}
    for label, steps in measurements.steps.items():
        seconds[label] = combine(step.seconds for step in steps)
        peaks[label] = steps[-1].peak_gigabytes
        listed = ", ".join(f"{step.seconds:.3g}" for step in steps)
        print(f"  {label:<36}{seconds[label]:.3g} s ({listed}); peak {peaks[label]:.1f} GB")
    rates = measurements.product_rates
    print(f"  A large product ran at {min(rates) / 1e9:.0f} to {max(rates) / 1e9:.0f} GFLOP/s.", flush=True)

    ours = [label for label in seconds if label.startswith(OURS)]
    peer = min((label for label in seconds if label not in ours), key=lambda label: seconds[label])
    rows = []
    for label in ours:
        floor = combine(step.operations for step in measurements.steps[label]) / statistics.median(rates)
        cells = [
            name + label.removeprefix(OURS),
            peer,
            f"{seconds[label]:.3g} s",
            f"{seconds[peer]:.3g} s",
            f"{seconds[peer] / seconds[label]:.2f}x",
            f"{peaks[label]:.2f} and {peaks[peer]:.2f} GB",
            f"{floor:.3g} s",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def parse_arguments() -> argparse.Namespace:
    known = [*WORKS, "win-rate", "overlap", *WORKS_WITHOUT_A_PEER]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"Of {', '.join(known)}. Default: all.")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--model", help="Another model: a folder, a Hub id, or `random:SmolLM2-135M` for its shape.")
    parser.add_argument("--stock-malloc", action="store_true", help="Leave glibc's allocator as it is, on both sides.")
    parser.add_argument("--profile", action="store_true", help="Instead, show where one step of ours spends its time.")
    parser.add_argument("--side", help=argparse.SUPPRESS)  # set by `measure`, for the processes that it starts
    options = parser.parse_args()
    unknown = set(options.works) - set(known)
    if unknown:
        parser.error(f"there is no work called {min(unknown)}")
    options.works = options.works or known
    options.model = options.model and model_or_stand_in(options.model)
    return options


def main() -> None:
    options = parse_arguments()
    if options.side or options.profile:
        work = WORKS[options.works[0]]
        run_side = work.sides[options.side or OURS]
        run_side(options.model or work.model, Clock(profile=options.profile))
        return

    allocator = {} if options.stock_malloc else ALLOCATOR
    table = []
    for name in options.works:
        if name in WORKS:
            measurements = measure(name, WORKS[name], options.iterations, options.model, allocator)
            table += summarise(name, WORKS[name], measurements)
    if table:
        print("\n| Work | Peer | Ours | Peer's | Speed | Memory, ours and the peer's | Floor |")
        print("|---" * 7 + "|", *table, sep="\n", flush=True)
    if "win-rate" in options.works:
        race_to_a_win_rate(allocator)
    if "overlap" in options.works:
        overlap.main(options.model or SMOL)
    for name in options.works:
        if name in WORKS_WITHOUT_A_PEER:
            WORKS_WITHOUT_A_PEER[name]()


if __name__ == "__main__":
    main()

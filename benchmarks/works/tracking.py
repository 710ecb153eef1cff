"""What tracking adds to a training step, and what tracking and orchestration add to a round of the demo.

The call stacks of one run are sampled fifty times a second. Two whole runs, with and without tracking, would differ by
more through drift alone.
"""

import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

CORE = "the core"
# Time in these modules of the core counts for whoever called them.
SHARED_MODULES = ("rlhf_core.runtime.hashing", "rlhf_core.runtime.atomic", "rlhf_core.runtime.console")

STEPS = "the steps"
GOLD = "gold's evaluations"
SAVING = "saving checkpoints to resume from"
WAITING = "waiting for MLflow or Prefect"
WRITING = "writing to MLflow, in the background"


def call_stack(frame: FrameType | None) -> list[str]:
    """The calls under way, as `module:function`, innermost first."""
    calls = []
    while frame:
        calls.append(f"{frame.f_globals.get('__name__') or ''}:{frame.f_code.co_name}")
        frame = frame.f_back
    return calls


def owner(calls: list[str]) -> str:
    """The part of the program that a call stack is working for, going by its innermost call in this project."""
    libraries = set()
    for call in calls:
        module = call.partition(":")[0]
        if module.startswith("rlhf_core") and module not in SHARED_MODULES:
            return CORE
        if module.startswith("rlhf_pipeline"):
            if "torch" in libraries:
                return CORE  # which would import it too
            if "importlib" in libraries:
                return "importing Prefect and MLflow"
            if module.startswith("rlhf_pipeline.artifacts"):
                return "MLflow, copying and hashing"
            return "Prefect and the tasks"
        libraries.add(module.partition(".")[0])
    return "Prefect and the tasks"


def part_of_training(calls: list[str]) -> str | None:
    """What a call stack is doing for the training loop. None if it is doing nothing for it."""
    if "rlhf_core.policy.tracking:_write_all" in calls[1:]:  # as the innermost call, it is idle
        return WRITING
    if "rlhf_core.policy.loop:train" not in calls:
        return None
    if any(call.startswith("rlhf_core.policy.tracking:") for call in calls):
        return WAITING
    if "rlhf_core.policy.checkpoints:save" in calls:
        return SAVING
    if "rlhf_core.policy.loop:_take_step" in calls:
        return STEPS
    return GOLD


def sampled_run(arguments: list[str]) -> None:
    """Run `rlhf run` in this thread, while another samples the call stacks, and print where the time went."""
    from rlhf_pipeline.flows.cli.main import main as rlhf

    whole_run = Counter[str]()
    training = Counter[str | None]()
    done = threading.Event()
    main_thread = threading.get_ident()

    def sample() -> None:
        last = time.perf_counter()
        while not done.wait(0.02):
            now = time.perf_counter()
            stacks = {thread: call_stack(frame) for thread, frame in sys._current_frames().items()}
            whole_run[owner(stacks[main_thread])] += now - last
            for calls in stacks.values():
                training[part_of_training(calls)] += now - last
            last = now

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        code = rlhf(["run", *arguments])
    finally:
        done.set()
        sampler.join()
    print_whole_run(whole_run)
    print(f"In training, {STEPS} took {training[STEPS]:.0f} s. As a share of that:")
    for part in (WAITING, WRITING, SAVING, GOLD):
        print(f"  {training[part] / training[STEPS]:6.1%} {part} ({training[part]:.1f} s)")
    sys.exit(code)


def print_whole_run(seconds: Counter[str]) -> None:
    total = seconds.total()
    server = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{total:.0f} s in all, with a peak of {peak:.1f} GB.")
    for name, spent in seconds.most_common():
        print(f"  {spent / total:6.1%} {name} ({spent:.0f} s)")
    print(f"  Beside that, the Prefect server used {server.ru_utime + server.ru_stime:.0f} s of processor time.")


def main() -> None:
    """Run and sample a round in a process of its own, so that it pays for its imports."""
    with TemporaryDirectory() as folder:
        arguments = ["demo", "--set", "rounds=1", "--workspace", folder]
        subprocess.run([sys.executable, "-P", Path(__file__), *arguments], check=True)


if __name__ == "__main__":
    sampled_run(sys.argv[1:])

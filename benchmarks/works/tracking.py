"""What tracking and orchestration add to the demo.

One run is sampled fifty times a second. A moment belongs to the core if the core called it for its own ends, and
otherwise to the pipeline. Two whole runs, with and without the pipeline, would differ by more through drift alone.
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
SHARED_MODULES = ("rlhf_core.hashing", "rlhf_core.atomic", "rlhf_core.console")


def owner(frame: FrameType | None) -> str:
    """The part of the program that a call stack is working for, going by its innermost frame in this project."""
    libraries = set()
    while frame:
        name = frame.f_globals.get("__name__") or ""
        if name.startswith("rlhf_core") and name not in SHARED_MODULES:
            return CORE
        if name.startswith("rlhf_pipeline"):
            if "torch" in libraries:
                return CORE  # which would import it too
            if "importlib" in libraries:
                return "importing Prefect and MLflow"
            if name.startswith("rlhf_pipeline.artifacts"):
                return "MLflow, copying and hashing"
            return "Prefect and the tasks"
        libraries.add(name.partition(".")[0])
        frame = frame.f_back
    return "Prefect and the tasks"


def sampled_run(arguments: list[str]) -> None:
    """Run `rlhf run` in this thread, while another samples its call stack, and print where the time went."""
    from rlhf_pipeline.flows.cli.main import main as rlhf

    seconds = Counter[str]()
    done = threading.Event()
    main_thread = threading.get_ident()

    def sample() -> None:
        last = time.perf_counter()
        while not done.wait(0.02):
            now = time.perf_counter()
            seconds[owner(sys._current_frames()[main_thread])] += now - last
            last = now

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        code = rlhf(["run", *arguments])
    finally:
        done.set()
        sampler.join()
    total = seconds.total()
    server = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{total:.0f} s in all, with a peak of {peak:.1f} GB.")
    for name, spent in seconds.most_common():
        print(f"  {spent / total:6.1%} {name} ({spent:.0f} s)")
    print(f"  Beside that, the Prefect server used {server.ru_utime + server.ru_stime:.0f} s of processor time.")
    sys.exit(code)


def main() -> None:
    """Run and sample the demo in a process of its own, so that it pays for its imports."""
    with TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-P", Path(__file__), "demo", "--workspace", folder], check=True)


if __name__ == "__main__":
    sampled_run(sys.argv[1:])

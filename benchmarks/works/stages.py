"""A whole round of the `chat` recipe, by stage."""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from rlhf_core.runtime.atomic import remove

from .turns import BUILD


class Taken(NamedTuple):
    seconds: float
    peak: float  # bytes of the GPU's tensors in this stage or, on a CPU, of the process so far


@contextmanager
def measuring_stages() -> Iterator[dict[str, Taken]]:
    """Gives what each stage that runs in the block takes, by its title."""
    from rlhf_pipeline.tasks.wiring.stage import Stage

    measured = {}
    open_stage = Stage._open
    gpu = torch.cuda.is_available()

    @contextmanager
    def measure(stage: Stage) -> Iterator[object]:
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.monotonic()
        with open_stage(stage) as opened:
            yield opened
        peak = torch.cuda.max_memory_allocated() if gpu else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        measured[stage.title] = Taken(time.monotonic() - start, peak)

    with patch.object(Stage, "_open", measure):
        yield measured


def main(workspace: Path = BUILD / "round") -> None:
    """Play the round in a new workspace, which is kept, so that its model can be exported and read."""
    from rlhf_pipeline import flows

    remove(workspace)
    start = time.monotonic()
    with measuring_stages() as stages:
        (result,) = flows.run("chat", workspace=workspace)["rounds"]
    print("| Stage | Seconds | Peak so far |\n|---|---|---|")
    for title, taken in stages.items():
        print(f"| {title} | {taken.seconds:.0f} | {taken.peak / 1e9:.2f} GB |")
    print(f"| The round | {time.monotonic() - start:.0f} | |")
    print(f"{result['outcome']}: it wins {result['win_rate']:.1%} at KL {result['kl']:.1f}. It is in {workspace}.")

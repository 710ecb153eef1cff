"""What `optimize.overlap` gains with a hosted judge that takes as long as the rest of a step. The work is `rloo`'s."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.judges.base import Request
from rlhf_core.policy.algorithms import make_objective

from .ppo import rollouts
from .rloo import SIZE, SpaceCounter, settings_for

STEPS = 5  # that are timed, after one that warms up


@dataclass(frozen=True)
class Hosted(SpaceCounter):
    seconds: float

    def score(self, requests: Sequence[Request]) -> list[float]:
        time.sleep(self.seconds)
        return super().score(requests)


def seconds_for_a_step(model: str, judge_seconds: float, *, overlap: bool) -> float:
    source = rollouts(model, SIZE, Hosted(judge_seconds), settings_for("rloo", overlap=overlap), Hardware())
    rloo = make_objective(replace(source, judges_in_background=True))
    rloo.step(1)
    seconds = []
    for number in range(2, 2 + STEPS):
        start = time.perf_counter()
        rloo.step(number)
        seconds.append(time.perf_counter() - start)
    return statistics.fmean(seconds)


def main(model: str) -> None:
    alone = seconds_for_a_step(model, 0, overlap=False)
    in_turn = seconds_for_a_step(model, alone, overlap=False)
    overlapped = seconds_for_a_step(model, alone, overlap=True)
    print(f"A step takes {alone:.2f} s. With a judge as slow: {in_turn:.2f} s, and with overlap {overlapped:.2f} s.")
    print(f"Overlap gives {in_turn / overlapped:.2f} times the steps a minute.")

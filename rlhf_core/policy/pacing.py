"""Steering the learning rate by how far each step moves the policy.

A usable learning rate differs tenfold between models, adapters and batch sizes. A usable KL between successive
policies hardly does, so that is what is held steady.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rlhf_core.policy.rollout import Rollout

MEASURED_ANSWERS = 8
LOWEST, HIGHEST = 0.03, 30.0  # bounds on the rate, as multiples of the first one
LARGEST_RISE, LARGEST_FALL = 1.6, 0.4


@dataclass(frozen=True)
class Movement:
    """How far one step moved the policy, in nats an answer."""

    kl: float
    noise: float  # what rounding alone shows as KL. It is large in bf16, and grows with the answers' length


def measured_rows(rollout: Rollout) -> list[int]:
    """A few answers spread over the rollout. Measuring all would cost a whole forward pass."""
    count = len(rollout.answers)
    return list(range(0, count, max(1, count // MEASURED_ANSWERS)))


def kl_between(before: Tensor, after: Tensor, answers: int) -> float:
    """KL in nats an answer, from the log-probabilities [R] of sampled tokens: half the squared log-ratio.

    Unlike the plain log-ratio it is never negative, and unlike the ratio itself it has no heavy tail (Schulman 2020).
    """
    return float((after - before).square().sum()) / 2 / answers


class Pacer:
    """Holds `factor`, by which the first learning rate is multiplied."""

    def __init__(self, target: float) -> None:
        self.target = target
        self.factor = 1.0

    def adapt(self, movement: Movement, schedule: float, *, has_signal: bool) -> None:
        """KL grows with the square of the rate. One noisy measurement corrects only half of the error, in logs.

        `schedule` is the share of the rate that the step used. Without a signal a step is small whatever the rate,
        and raising it then would make the first informative step a huge one.
        """
        target = max(self.target, movement.noise) * schedule**2
        moved = max(movement.kl - movement.noise, 1e-12)
        change = min(max(math.pow(target / moved, 0.25), LARGEST_FALL), LARGEST_RISE if has_signal else 1.0)
        self.factor = min(max(self.factor * change, LOWEST), HIGHEST)

    def state(self) -> dict[str, Tensor]:
        return {"pacing/0/factor": torch.tensor(self.factor, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self.factor = float(state["pacing/0/factor"])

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
# Bounds on the learning rate, as multiples of the first one.
LOWEST_FACTOR = 0.03
HIGHEST_FACTOR = 30.0
# Bounds on what one step may multiply it by.
LARGEST_RISE = 1.6
LARGEST_FALL = 0.4


@dataclass(frozen=True)
class Movement:
    """How far one step moved the policy, in nats an answer."""

    kl: float
    noise: float  # what rounding alone shows as KL. It is large in bf16, and grows with the answers' length


def measured_rows(rollout: Rollout) -> list[int]:
    """The rows of the few answers on which a step's KL is measured. Measuring all would cost a whole forward pass."""
    count = len(rollout.answers)
    stride = max(1, count // MEASURED_ANSWERS)
    return list(range(0, count, stride))


def kl_between(before: Tensor, after: Tensor, answers: int) -> float:
    """Estimate KL in nats an answer, from sampled tokens' log-probabilities under two policies.

    The estimate is half the squared log-ratio. Unlike the plain log-ratio it is never negative, and unlike the ratio
    itself it has no heavy tail (Schulman 2020).
    """
    return float((after - before).square().sum()) / 2 / answers


class Pacer:
    """Adapts `factor`, by which the first learning rate is multiplied, so that each step's KL is near `target`."""

    def __init__(self, target: float) -> None:
        self.target = target
        self.factor = 1.0

    def adapt(self, movement: Movement, schedule: float, *, has_signal: bool) -> None:
        """Change the factor after a step that moved the policy by `movement`.

        `schedule` is the share of the rate that the step used. `has_signal` is False if the step had nothing to learn.
        """
        # KL grows with the square of the rate, so a decaying schedule lowers the target with its square.
        target = max(self.target, movement.noise) * schedule**2
        moved = max(movement.kl - movement.noise, 1e-12)
        # A square root would correct the whole error. One measurement is noisy, so correct half of it, in logs.
        change = math.pow(target / moved, 0.25)
        # Without a signal a step is small whatever the rate. Raising it then would make the next real step a huge one.
        largest_rise = LARGEST_RISE if has_signal else 1.0
        change = min(max(change, LARGEST_FALL), largest_rise)
        self.factor = min(max(self.factor * change, LOWEST_FACTOR), HIGHEST_FACTOR)

    def state(self) -> dict[str, Tensor]:
        """The factor, for a checkpoint."""
        return {"pacing/0/factor": torch.tensor(self.factor, dtype=torch.float64)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Take the factor back from a checkpoint."""
        self.factor = float(state["pacing/0/factor"])

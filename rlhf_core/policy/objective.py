"""The seam between the training loop and a method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from rlhf_core.errors import InputError
from rlhf_core.models.blocks import blocks_of
from rlhf_core.models.policy import Policy


@dataclass(frozen=True)
class Step:
    metrics: dict[str, float]
    audit: list[dict[str, object]]


class Objective(Protocol):
    """A source of batches and a loss."""

    policy: Policy

    def step(self, number: int) -> Step:
        """Draw batch `number`, counted from 1, and learn from it."""

    def state(self) -> dict[str, Tensor]:
        """All that a resumed run needs besides the policy's weights."""

    def restore(self, state: Mapping[str, Tensor]) -> None: ...


def freeze_first_layers(model: nn.Module, count: int) -> None:
    """Freeze the embeddings (and an output layer tied to them) and the first `count` blocks."""
    blocks = blocks_of(model)
    if count >= len(blocks):
        raise InputError(f"`optimize.frozen_layers` is {count}, and the model has {len(blocks)} layers. Lower it.")
    for module in [*(module for module in model.modules() if isinstance(module, nn.Embedding)), *blocks[:count]]:
        module.requires_grad_(False)

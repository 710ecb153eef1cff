"""Memory for a CPU's largest tensors, kept from one use to the next.

The C library gives a block over 32 MB back to the system when it is freed, and faulting it in again takes about as long
as the product that fills it. Those blocks are the logits and the gradients of the vocabulary's weights.
"""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

LARGE = 2**23  # elements

_gradients = WeakIdKeyDictionary()  # for each weight that has asked for room, its last gradient or None


def is_large(weight: Tensor) -> bool:
    return weight.is_cpu and weight.numel() >= LARGE


def make_lookups_sparse(model: nn.Module) -> None:
    """An embedding's gradient is then only the rows that were looked up, until the optimiser needs it whole."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and is_large(module.weight):
            module.sparse = True


def room_for_gradient(weight: Tensor) -> Tensor:
    """What it holds means nothing."""
    spare = _gradients.get(weight)
    if is_large(weight):
        _gradients[weight] = None
    return torch.empty_like(weight) if spare is None else spare


def dense_gradient(weight: Tensor, gradient: Tensor) -> Tensor:
    return room_for_gradient(weight).zero_().add_(gradient) if gradient.is_sparse else gradient


def give_back(weight: Tensor, gradient: Tensor | None) -> None:
    """Once the optimiser has applied it."""
    if gradient is not None and weight in _gradients:
        _gradients[weight] = gradient


class Scratch:
    """One matrix at a time: each overwrites the last."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)

    def matrix(self, rows: int, columns: int) -> Tensor:
        if len(self._memory) < rows * columns:
            self._memory = torch.empty(rows * columns)
        return self._memory[: rows * columns].view(rows, columns)

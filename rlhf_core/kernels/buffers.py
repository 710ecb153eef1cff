"""Reusing the memory of a CPU's largest tensors: the logits, and the gradients of the vocabulary's weights.

The C library gives a block over 32 MB back to the system when it is freed, and faulting it in again takes about as long
as the product that fills it. So these blocks are kept from one use to the next.
"""

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

LARGE = 2**23  # elements

# For each large weight that has asked for a gradient buffer: its free buffer, or None while that is in use.
_gradient_buffers = WeakIdKeyDictionary()


def is_large(weight: Tensor) -> bool:
    """Whether the weight is on a CPU, and large enough for its gradient's memory to be worth keeping."""
    return weight.is_cpu and weight.numel() >= LARGE


def make_lookups_sparse(model: nn.Module) -> None:
    """Give large embeddings sparse gradients: only the rows that were looked up, until the optimiser needs them all."""
    for module in model.modules():
        if isinstance(module, nn.Embedding) and is_large(module.weight):
            module.sparse = True


def take_gradient_buffer(weight: Tensor) -> Tensor:
    """An uninitialised tensor of the weight's shape. For a large weight it is the one last released, if any."""
    buffer = _gradient_buffers.get(weight)
    if is_large(weight):
        _gradient_buffers[weight] = None
    return torch.empty_like(weight) if buffer is None else buffer


def release_gradient_buffer(weight: Tensor, gradient: Tensor | None) -> None:
    """Keep a gradient that the optimiser has applied, for the weight's next `take_gradient_buffer`."""
    if gradient is not None and weight in _gradient_buffers:
        _gradient_buffers[weight] = gradient


def dense_gradient(weight: Tensor, gradient: Tensor) -> Tensor:
    """The weight's gradient as a dense tensor. A sparse one is written into a reused buffer."""
    if not gradient.is_sparse:
        return gradient
    return take_gradient_buffer(weight).zero_().add_(gradient)


class MatrixBuffer:
    """Memory for one fp32 matrix at a time, which grows to the largest that has been asked for."""

    def __init__(self) -> None:
        self._memory = torch.empty(0)

    def matrix(self, rows: int, columns: int) -> Tensor:
        """An uninitialised matrix, on the same memory as the one returned before."""
        size = rows * columns
        if len(self._memory) < size:
            self._memory = torch.empty(size)
        return self._memory[:size].view(rows, columns)

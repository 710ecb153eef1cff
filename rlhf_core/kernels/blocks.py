"""A transformer's stack of blocks, whatever its architecture calls it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def blocks_of(model: nn.Module) -> nn.ModuleList:
    return max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=count_parameters)


def count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


@contextmanager
def recomputing(model: nn.Module, again: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Blocks that run here keep only their input, and run a second time, inside `again`, in the backward pass.

    transformers' own checkpointing needs training mode, which would turn dropout on. The last block is left out: its
    activations are needed at once.
    """
    blocks = list(blocks_of(model))[:-1]
    try:
        for block in blocks:
            block.forward = partial(
                checkpoint, block.forward, use_reentrant=False, context_fn=lambda: (nullcontext(), again())
            )
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)

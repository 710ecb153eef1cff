"""The only place that replaces a module's `forward`.

A replacement is an attribute of the instance, which hides its class's method. The module keeps its class, its
parameters' names and its hooks, so it saves, shards and takes adapters as before.

| Replaced by | In | For how long |
|---|---|---|
| `norms.fuse_norms` | RMSNorm layers | the model's life |
| `gated_mlp.fuse_mlps` | gated MLPs | the model's life |
| `experts.autocast_experts` | a mixture's experts | the model's life |
| `blocks.recomputing` | transformer blocks | one forward pass |
| `products.converted_weights` | linear layers | one call of the sampler |
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]


def replace_forward(module: nn.Module, forward: Forward) -> None:
    """Make calls of `module` run `forward` from now on.

    Bind the module with `functools.partial` and not with a closure: `copy.deepcopy` then binds the copy to itself.
    """
    module.forward = forward


@contextmanager
def forward_replaced(module: nn.Module, forward: Forward) -> Iterator[None]:
    """Make calls of `module` run `forward` inside the block, and put back what they ran before."""
    previous = vars(module).get("forward")
    replace_forward(module, forward)
    try:
        yield
    finally:
        if previous is None:
            del module.forward
        else:
            replace_forward(module, previous)


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether calls of `module` run something other than its class's `forward`."""
    return "forward" in vars(module)

"""Running a mixture's experts in the compute type.

transformers stacks a layer's experts in one tensor, and multiplies them in that tensor's own type: autocast does not
reach them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_core.kernels.forwards import replace_forward


def expert_layers(model: nn.Module) -> list[nn.Module]:
    """The modules that each hold the stacked weights of one layer's experts."""
    return [module for module in model.modules() if hasattr(module, "is_transposed") and stacked_weights(module)]


def stacked_weights(experts: nn.Module) -> list[str]:
    """The names of the module's weights of the shape [experts, ·, ·]."""
    return [name for name, weight in experts.named_parameters(recurse=False) if weight.dim() == 3]


def autocast_experts(model: nn.Module, dtype: torch.dtype) -> None:
    """From now on, have the model's experts compute in `dtype`, whatever type their weights are kept in."""
    for experts in expert_layers(model):
        replace_forward(experts, partial(_forward_in, experts, dtype))


def _forward_in(experts: Any, dtype: torch.dtype, *arguments: Any, **keywords: Any) -> Tensor:
    with converted_experts(experts, dtype):
        return type(experts).forward(experts, *arguments, **keywords)


@contextmanager
def converted_experts(experts: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Inside the block, the module's own code finds differentiable copies of its weights in `dtype`.

    The copies are plain attributes, which Python finds before it asks the module for a parameter.
    """
    attributes = vars(experts)
    weights = dict(experts.named_parameters(recurse=False))
    to_convert = [name for name, weight in weights.items() if weight.dtype != dtype and name not in attributes]
    for name in to_convert:
        attributes[name] = weights[name].to(dtype)
    try:
        yield
    finally:
        for name in to_convert:
            del attributes[name]

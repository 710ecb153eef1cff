"""Putting a model's weights on the device, in the type that suits its role, and fetching them when they are away."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from rlhf_core.distributed.sharding import gathered
from rlhf_core.kernels.blocks import text_layers
from rlhf_core.kernels.buffers import make_lookups_sparse
from rlhf_core.kernels.experts import autocast_experts, expert_layers
from rlhf_core.kernels.precision import Precision
from rlhf_core.kernels.products import linear_layers

# A layer with no more inputs or outputs than this, such as a score head, stays fp32: casting it would save little.
NARROW_LAYER = 64


def place(model: nn.Module, precision: Precision, *, trainable: bool) -> None:
    """Move a model to the device with dropout off, and either freeze it or make its text model trainable."""
    model.eval().requires_grad_(trainable)
    if not trainable:
        _cast_linear_layers(model, precision.dtype)
        for experts in expert_layers(model):
            experts.to(precision.dtype)
    else:
        _freeze_other_modalities(model)
        autocast_experts(model, precision.dtype)
        if precision.device.type == "cpu":
            make_lookups_sparse(model)
    model.to(precision.device)


def _freeze_other_modalities(model: Any) -> None:
    """Freeze a multimodal model's vision tower and the like, which text never reaches."""
    for parameter in set(model.base_model.parameters()) - set(text_layers(model).parameters()):
        parameter.requires_grad_(False)


def _cast_linear_layers(model: nn.Module, dtype: torch.dtype) -> None:
    """Store a frozen model's linear layers in the compute type.

    That is the rounding that autocast applies, so a frozen copy gives the same numbers as the trainable one, in about
    half the memory. Autocast does not round embeddings, so an output layer that is tied to them is left alone.
    """
    embedding_weights = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for layer in linear_layers(model):
        if id(layer.weight) not in embedding_weights and min(layer.weight.shape) > NARROW_LAYER:
            layer.to(dtype)


@contextmanager
def whole_on_device(model: nn.Module, device: torch.device, *, offload: bool, sharded: bool) -> Iterator[None]:
    """Have all of the model's weights on the device inside the block, to run it without gradient.

    With `offload`, a frozen model is fetched from the host's memory and then sent back. With `sharded`, the slices are
    gathered, so all processes must enter the block together.
    """
    offloaded = offload and not any(parameter.requires_grad for parameter in model.parameters())
    try:
        if offloaded:
            model.to(device)
        with gathered(model) if sharded else nullcontext():
            yield
    finally:
        if offloaded:
            model.to("cpu")

"""Putting a model's weights on the device, each in the type that suits its role.

A loaded model's weights are views of its files, and take no memory until they are read. `place` reads them one tensor
at a time. The large ones can be deferred, for sharding or quantising to read only what it keeps.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rlhf_core.kernels.blocks import blocks_of, text_layers
from rlhf_core.kernels.buffers import make_lookups_sparse
from rlhf_core.kernels.experts import autocast_experts, expert_layers, stacked_weights
from rlhf_core.kernels.precision import Precision
from rlhf_core.kernels.products import linear_layers

# A layer with no more inputs or outputs than this, such as a score head, stays fp32: casting it would save little.
NARROW_LAYER = 64

_deferred_types = WeakIdKeyDictionary()  # for each deferred weight, the type that it is to get


def place(model: nn.Module, precision: Precision, *, trainable: bool, defer: bool = False) -> None:
    """Move a model to the device with dropout off, and either freeze it or make its text model trainable.

    With `defer`, the blocks' matrices stay where they are, and the model cannot run until they have been dealt with.
    """
    model.eval().requires_grad_(trainable)
    if trainable:
        _freeze_other_modalities(model)
        autocast_experts(model, precision.dtype)
        if precision.device.type == "cpu":
            make_lookups_sparse(model)

    in_compute_type = set() if trainable else _frozen_in_compute_type(model, precision.dtype)
    deferred = block_matrices(model) if defer else set()
    for parameter in model.parameters():
        dtype = precision.dtype if parameter in in_compute_type else torch.float32
        if parameter in deferred:
            _deferred_types[parameter] = dtype
        else:
            # One view would keep the whole file mapped, so where other weights are converted, this one is copied.
            leave_file = defer or dtype != precision.dtype
            parameter.data = parameter.data.to(precision.device, dtype, copy=leave_file)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            setattr(module, name, buffer.to(precision.device, dtype))


def place_deferred(model: nn.Module, device: torch.device) -> None:
    """Read whole whatever `place` has deferred."""
    for parameter in model.parameters():
        if parameter in _deferred_types:
            parameter.data = parameter.data.to(device, placed_type(parameter))
            del _deferred_types[parameter]


def placed_type(parameter: nn.Parameter) -> torch.dtype:
    """The type that a weight has on the device or, if it is deferred, is to have."""
    return torch.float32 if parameter.requires_grad else _deferred_types.get(parameter, parameter.dtype)


def copy_of(model: nn.Module) -> Any:
    """A deep copy of a model, for which deferred weights are not read."""
    views = {id(weight): nn.Parameter(weight.data) for weight in model.parameters() if weight in _deferred_types}
    return copy.deepcopy(model, views)


def block_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The weights by which the model's blocks multiply. They are nearly all of a large model."""
    blocks = blocks_of(model)
    matrices = {layer.weight for layer in linear_layers(blocks)}
    for experts in expert_layers(blocks):
        matrices.update(map(experts.get_parameter, stacked_weights(experts)))
    return matrices


def _freeze_other_modalities(model: Any) -> None:
    """Freeze a multimodal model's vision tower and the like, which text never reaches."""
    for parameter in set(model.base_model.parameters()) - set(text_layers(model).parameters()):
        parameter.requires_grad_(False)


def _frozen_in_compute_type(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """The weights that a frozen model can keep in the compute type, and give the same numbers as a trainable one.

    Autocast rounds linear layers to that type anyway. It does not round embeddings, so those qualify only if they are
    stored in it, and are then made to give fp32 all the same.
    """
    weights: set[nn.Parameter] = set()
    for layer in linear_layers(model):
        if min(layer.weight.shape) > NARROW_LAYER:
            weights.update(layer.parameters())
    for experts in expert_layers(model):
        weights.update(experts.parameters())

    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    for embedding in embeddings:
        # A subclass may compute in its weight's type, as Gemma's does when it scales.
        if type(embedding) is nn.Embedding and embedding.weight.dtype == dtype == torch.bfloat16:
            embedding.register_forward_hook(_output_in_fp32)
            weights.update(embedding.parameters())
        else:
            weights.difference_update(embedding.parameters())  # an output layer may share it
    return weights


def _output_in_fp32(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


@contextmanager
def fetched(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Have a frozen model on the device inside the block, and in the host's memory afterwards."""
    if any(parameter.requires_grad for parameter in model.parameters()):
        yield
        return
    try:
        model.to(device)
        yield
    finally:
        send_to_host(model)


def send_to_host(model: nn.Module) -> None:
    """Move a model to the host's memory, and release its GPU memory, which another process may be waiting for."""
    model.to("cpu")
    torch.cuda.empty_cache()

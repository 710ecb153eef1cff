"""Matrix products without gradient, for two cases that a plain linear layer is slow at.

The output layer is as wide as the vocabulary, so allocating its result and converting its weight are dear. Decoding
multiplies a few rows at a time, so converting a weight at each call costs as much as the product.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf_core.kernels.buffers import MatrixBuffer
from rlhf_core.kernels.experts import converted_experts, expert_layers
from rlhf_core.kernels.forwards import Forward, forward_replaced, has_replaced_forward
from rlhf_core.kernels.precision import Precision, has_fast_bf16

STRIP_ROWS = 2048  # this many rows of an output layer's weight fit a CPU's cache


def linear_layers(model: nn.Module) -> list[Any]:
    """All of the model's linear layers. GPT-2's are of the class `Conv1D`."""
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def strips(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    """Divide an output layer's rows into the strips in which to convert it to `dtype`.

    A CPU converts one strip at a time, in its cache, and so never holds a copy of the whole. On a GPU, or with nothing
    to convert, the whole weight is one strip.
    """
    size = STRIP_ROWS if weight.is_cpu and weight.dtype != dtype else len(weight)
    return [slice(start, start + size) for start in range(0, len(weight), size)]


class OutputProjector:
    """Applies output layers to hidden states. The models on one device share one, and so share its buffer."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self._buffer = MatrixBuffer()

    def project(self, linear: nn.Linear, inputs: Tensor, *, reuse_buffer: bool = False) -> Tensor:
        """`linear(inputs)`. With `reuse_buffer`, the next such call may overwrite the result."""
        is_plain_layer = type(linear) is nn.Linear and not has_replaced_forward(linear)
        if not is_plain_layer or torch.is_grad_enabled() or not self.precision.has_onednn:
            with self.precision.autocast():
                return linear(inputs)
        shape = (len(inputs), linear.out_features)
        out = self._buffer.matrix(*shape) if reuse_buffer else torch.empty(shape)
        _project_into(out, linear, inputs, self.precision.dtype)
        return out


def _project_into(out: Tensor, linear: nn.Linear, inputs: Tensor, dtype: torch.dtype) -> None:
    """Write `linear(inputs)`, computed in `dtype`, into `out`."""
    if dtype == out.dtype:
        torch.mm(inputs, linear.weight.T, out=out)
        if linear.bias is not None:
            out.add_(linear.bias)
        return
    inputs = inputs.to(dtype)
    for rows in strips(out.T, dtype):
        bias = None if linear.bias is None else linear.bias[rows].to(dtype)
        out[:, rows] = nn.functional.linear(inputs, linear.weight[rows].to(dtype), bias)


def is_worth_converting(weight: Tensor, precision: Precision, rows: int) -> bool:
    """Whether products of this weight with about that many `rows` are faster on a copy from `converted_product`."""
    if precision.gpu:
        return rows > 0 and weight.dtype != precision.dtype
    dtype_is_fast = precision.dtype == torch.float32 or has_fast_bf16(precision.device)
    return precision.has_onednn and rows > 1 and dtype_is_fast


def converted_product(weight: Tensor, bias: Tensor | None, precision: Precision, rows: int) -> Forward:
    """A linear layer's function, on a copy of its weight in the compute type and, on a CPU, in oneDNN's layout."""
    weight = weight.detach().to(precision.dtype)
    bias = None if bias is None else bias.detach().to(precision.dtype)
    if precision.gpu:
        return partial(nn.functional.linear, weight=weight, bias=bias)
    # This layout still serves when rows leave the batch as they finish.
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    return partial(onednn_linear, packed_weight, bias)


@contextmanager
def converted_weights(model: nn.Module, precision: Precision, rows: int) -> Iterator[None]:
    """Run the model's linear layers, without gradient, on copies of their weights wherever that is faster."""
    with ExitStack() as stack:
        for layer in linear_layers(model):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores [inputs, outputs]
            if is_worth_converting(weight, precision, rows):
                stack.enter_context(forward_replaced(layer, converted_product(weight, layer.bias, precision, rows)))
        for experts in expert_layers(model):
            stack.enter_context(converted_experts(experts, precision.dtype))
        yield


def onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    """A linear layer by oneDNN, which torch does not choose in fp32, though it is twice as fast on some CPUs."""
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")

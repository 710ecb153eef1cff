"""A model's matrix products, by whichever of torch's routines is fastest for their shape on a CPU.

In fp32 they are four fifths of a training step. On AMD processors oneDNN's 1-by-1 convolution, which is the same
product, runs about a tenth faster than MKL's for tall inputs.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

FEWEST_ROWS = 64
STRIP = 1024  # of an output layer's rows, whose logits stay in the cache
NARROWEST, WIDEST = 256, 16384  # of a weight. Beyond these, rearranging it at each call costs more than is gained


@cache
def convolves_faster() -> bool:
    known = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return torch.backends.mkldnn.is_available() and "AMD" in str(known.get("cpu_name"))


def projections(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def use_convolutions(model: nn.Module) -> None:
    for module in projections(model):
        if min(module.weight.shape) >= NARROWEST and max(module.weight.shape) <= WIDEST:
            module.forward = partial(_forward, module)


def _forward(module: Any, inputs: Tensor) -> Tensor:
    if inputs.numel() < FEWEST_ROWS * inputs.shape[-1]:
        return type(module).forward(module, inputs)
    outputs = _Product.apply(inputs.flatten(0, -2), _weight_of(module), module.bias)
    return outputs.unflatten(0, inputs.shape[:-1])


def _weight_of(module: Any) -> Tensor:
    """[outputs, inputs]. GPT-2 stores it the other way round."""
    return module.weight.T if isinstance(module, Conv1D) else module.weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return _convolve(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (inputs, weight), needed = upstream, ctx.saved_tensors, ctx.needs_input_grad
        d_inputs = _convolve(gradient, weight.T, None) if needed[0] else None
        d_weight = None
        if needed[1]:  # laid out as the weight is, or autograd would copy it
            d_weight = _over_rows(gradient, inputs) if weight.is_contiguous() else _over_rows(inputs, gradient).T
        return d_inputs, d_weight, gradient.sum(0) if needed[2] else None


def _over_rows(left: Tensor, right: Tensor) -> Tensor:
    """left.T @ right. A convolution must first transpose `left`, which pays only if that is much the narrower."""
    return _convolve(left.T, right.T, None) if 2 * left.shape[1] <= right.shape[1] else left.T @ right


def _convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """inputs @ weight.T + bias, with the rows as the pixels of one image."""
    if weight.is_contiguous():
        return _rows(torch.conv2d(_image(inputs), _kernel(weight), bias))
    return _rows(torch.conv_transpose2d(_image(inputs), _kernel(weight.T), bias))


def _image(rows: Tensor) -> Tensor:
    return rows.contiguous().view(1, -1, 1, rows.shape[-1]).permute(0, 3, 1, 2)


def _kernel(weight: Tensor) -> Tensor:
    return weight.contiguous().view(len(weight), 1, 1, -1).permute(0, 3, 1, 2)


def _rows(image: Tensor) -> Tensor:
    return image[0, :, :, 0].T


def strips(weight: Tensor, dtype: torch.dtype) -> list[slice]:
    """Of an output layer's rows. A CPU converts one at a time, in its cache, and so never holds a copy of the whole."""
    size = 2 * STRIP if weight.is_cpu and weight.dtype != dtype else len(weight)
    return [slice(start, start + size) for start in range(0, len(weight), size)]


def wide_product(linear: nn.Linear, inputs: Tensor, out: Tensor, dtype: torch.dtype) -> Tensor:
    """Without gradient. For an output layer in fp32, oneDNN is the faster on AMD processors and MKL on Intel's."""
    if dtype != out.dtype:
        inputs = inputs.to(dtype)
        for rows in strips(out.T, dtype):
            bias = None if linear.bias is None else linear.bias[rows].to(dtype)
            out[:, rows] = nn.functional.linear(inputs, linear.weight[rows].to(dtype), bias)
        return out
    if convolves_faster():
        tall = len(inputs) >= FEWEST_ROWS  # the weight is then the image, and is not rearranged
        for weight, part in zip(linear.weight.split(STRIP), out.split(STRIP, 1), strict=True):
            part.copy_(_convolve(weight, inputs, None).T if tall else _linear(weight, None, inputs))
    else:
        torch.mm(inputs, linear.weight.T, out=out)
    return out if linear.bias is None else out.add_(linear.bias)


def rearranged(module: Any, dtype: torch.dtype, rows: int | None) -> Callable[[Tensor], Tensor]:
    """The layer without gradient, on a copy of its weight in `dtype` and in oneDNN's layout for this many `rows`."""
    weight = _weight_of(module).detach().to(dtype)
    bias = None if module.bias is None else module.bias.detach().to(dtype)
    if rows is None:
        return partial(nn.functional.linear, weight=weight, bias=bias)
    # Not a convolution: its layout holds for one number of rows, and rows leave the batch as they finish.
    return partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight, rows), bias)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")

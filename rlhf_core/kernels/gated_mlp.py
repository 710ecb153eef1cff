"""A gated MLP for a CPU that keeps half as much for its backward pass.

Of the four wide tensors that autograd would keep, two follow from the others in one cheap operation each. On a CPU,
working them out again is faster than fresh memory for them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.kernels.forwards import has_replaced_forward, replace_forward
from rlhf_core.kernels.norms import FUSABLE_MODEL_TYPES


def fuse_mlps(model: Any) -> None:
    """Replace the MLPs of the model's blocks by the fused one, if its type is known."""
    if model.config.model_type in FUSABLE_MODEL_TYPES and model.config.hidden_act == "silu":
        for block in blocks_of(model):
            mlp = block.get_submodule("mlp")
            replace_forward(mlp, partial(_fused_forward, mlp))


def _fused_forward(mlp: Any, inputs: Tensor) -> Tensor:
    down = mlp.down_proj
    if type(down) is not nn.Linear or down.bias is not None or has_replaced_forward(down):  # as with LoRA
        return type(mlp).forward(mlp, inputs)
    gate = mlp.gate_proj(inputs)
    return _GatedProduct.apply(gate, mlp.up_proj(inputs), down.weight.to(gate.dtype))


class _GatedProduct(torch.autograd.Function):
    """y = (silu(gate) · up) Wᵀ"""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return functional.linear(functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        activated = functional.silu(gate)
        d_weight = None
        if ctx.needs_input_grad[2]:
            d_weight = upstream[0].flatten(0, -2).T @ (activated * up).flatten(0, -2)
        d_product = upstream[0] @ weight
        d_up = activated.mul_(d_product)
        d_gate = torch.ops.aten.silu_backward(d_product.mul_(up), gate, grad_input=d_product)
        return d_gate, d_up, d_weight

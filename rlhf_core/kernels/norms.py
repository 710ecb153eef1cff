"""RMSNorm for a CPU, where torch has no kernel for it.

transformers writes it as six operations, and the backward pass keeps two fp32 tensors of them and, under autocast, a
rounded copy for each projection that follows. This keeps the input, and rounds once.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_core.kernels.blocks import blocks_of

FAMILIES = frozenset({"llama", "qwen2", "qwen3"})


def fuse_norms(model: Any, dtype: torch.dtype) -> None:
    """Only those that nothing but projections reads, since these would round to `dtype` anyway."""
    if model.config.model_type in FAMILIES:
        for block in blocks_of(model):
            for norm in map(block.get_submodule, ("input_layernorm", "post_attention_layernorm")):
                norm.forward = partial(_forward, norm, dtype)


def _forward(norm: nn.Module, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    return _Norm.apply(inputs, norm.weight, norm.variance_epsilon, dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        scale = (torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight) + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """LayerNorm's kernel at a mean of zero, with the term that it takes off for the mean put back."""
        gradient, (inputs, weight, scale) = upstream[0].float(), ctx.saved_tensors
        needed = [True, ctx.needs_input_grad[1], False]
        d_inputs, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, torch.zeros_like(scale), scale, weight, None, needed
        )
        return d_inputs.add_((gradient @ weight)[..., None] * scale / len(weight)), d_weight, None, None

"""A fused RMSNorm for a CPU, where torch has no kernel for it.

transformers writes RMSNorm as six operations. Their backward pass keeps two fp32 tensors and, under autocast, a rounded
copy for each projection that follows. This version keeps only the input, and rounds once.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.kernels.forwards import replace_forward

FUSABLE_MODEL_TYPES = frozenset({"llama", "qwen2", "qwen3"})
# Only projections read these norms' output, and they would round it to the compute type anyway.
FUSABLE_NORMS = ("input_layernorm", "post_attention_layernorm")


def fuse_norms(model: Any, dtype: torch.dtype) -> None:
    """Replace the norms inside the model's blocks by fused ones that return `dtype`, if its type is known."""
    if model.config.model_type not in FUSABLE_MODEL_TYPES:
        return
    for block in blocks_of(model):
        for name in FUSABLE_NORMS:
            norm = block.get_submodule(name)
            replace_forward(norm, partial(_fused_forward, norm, dtype))


def _fused_forward(norm: nn.Module, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    return _FusedRMSNorm.apply(inputs, norm.weight, norm.variance_epsilon, dtype)


class _FusedRMSNorm(torch.autograd.Function):
    """y = weight · x / sqrt(mean(x²) + epsilon)"""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        mean_square = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square() / len(weight)
        scale = (mean_square + epsilon).rsqrt()
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Use LayerNorm's backward kernel at a mean of zero, and put back the term that it takes off for the mean."""
        gradient = upstream[0].float()
        inputs, weight, scale = ctx.saved_tensors
        zero_mean = torch.zeros_like(scale)
        wanted = [True, ctx.needs_input_grad[1], False]  # the gradients of inputs, weight and bias
        d_inputs, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, weight.shape, zero_mean, scale, weight, None, wanted
        )
        mean_term = (gradient @ weight)[..., None] * scale / len(weight)
        return d_inputs.add_(mean_term), d_weight, None, None

"""QLoRA (Dettmers et al. 2023): the frozen matrices under LoRA adapters, kept in four bits by bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf_core.distributed.placement import place_deferred
from rlhf_core.errors import InputError
from rlhf_core.kernels.blocks import blocks_of
from rlhf_core.kernels.precision import Precision

BLOCK_SIZE = 64  # this many weights share one fp32 scale
BYTES_FOR_A_WEIGHT = 4 / 8 + 4 / BLOCK_SIZE


def require_bitsandbytes() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError("`lora.quantize` needs bitsandbytes: `pip install rlhf-pipeline[qlora]`.")


def quantise_blocks(model: nn.Module, precision: Precision) -> None:
    """Replace the frozen linear layers of the blocks, one at a time, and place whatever else has been deferred."""
    require_bitsandbytes()
    for parent in list(blocks_of(model).modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) in (nn.Linear, Conv1D) and not any(weight.requires_grad for weight in layer.parameters()):
                setattr(parent, name, QuantisedLinear(layer, precision))
    place_deferred(model, precision.device)
    model.to(precision.device)  # the adapters were made beside the deferred weights


class QuantisedLinear(nn.Module):
    """A frozen linear layer in NF4. Its matrix is expanded for each product, and never kept.

    bitsandbytes' own layer takes other kernels outside training mode, which on a CPU have no backward pass. With this
    one, sampling and training compute the same.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, layer: Any, precision: Precision) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight  # GPT-2 stores [inputs, outputs]
        weight = weight.detach().to(precision.device, precision.dtype).contiguous()
        codes, state = quantize_4bit(weight, blocksize=BLOCK_SIZE, quant_type="nf4")
        self.register_buffer("codes", codes)
        self.register_buffer("scales", state.absmax)
        self.bias = layer.bias
        self.shape = weight.shape
        self.out_features, self.in_features = weight.shape
        self.compute_type = precision.dtype

    def matrix(self) -> Tensor:
        """The weight [outputs, inputs], in the compute type."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState(self.scales, self.shape, blocksize=BLOCK_SIZE, quant_type="nf4", dtype=self.compute_type)
        return dequantize_4bit(self.codes, state).view(self.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _QuantisedProduct.apply(inputs.to(self.compute_type), self)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)


class _QuantisedProduct(torch.autograd.Function):
    """inputs · Wᵀ. The backward pass expands W again, where autograd would have kept it."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: QuantisedLinear) -> Tensor:
        ctx.layer = layer
        return nn.functional.linear(inputs, layer.matrix())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        return upstream[0] @ ctx.layer.matrix(), None

"""The trunk of a Llama-like model, without gradient and in as few kernels as torch allows.

A decoding step does little arithmetic, so its time goes on the number of operations. Here the projections that read
one input are one product, LoRA adds two to each, and none of transformers' modules is called inside a block.

Shapes: B rows, T tokens in each, d hidden size, H query heads, G key/value heads, D head size.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rlhf_core.kernels.attention import Attention, Layout
from rlhf_core.kernels.forwards import Forward
from rlhf_core.kernels.precision import Precision
from rlhf_core.kernels.products import converted_product, is_worth_converting

LLAMA_LIKE = frozenset({"llama", "mistral", "qwen2", "qwen3"})


class FusedTrunk:
    """Runs the layers on their present weights, which it may copy. Make a new one when they have changed."""

    def __init__(self, layers: Any, precision: Precision, rows: int, *, may_copy: bool) -> None:
        """`rows` is about how many tokens a call will have. Without `may_copy`, no matrix is copied."""
        self._layers = layers
        self._blocks = [_Block(block, precision, rows if may_copy else 0) for block in layers.layers]

    def __call__(self, tokens: Tensor, positions: Tensor, layout: Layout, wanted: Tensor | None = None) -> Tensor:
        """The last hidden states [B, T, d] of the tokens [B, T]. With `wanted`, T has only those indices."""
        hidden = self._layers.embed_tokens(tokens).float()
        cos, sin = (factor[:, :, None] for factor in self._layers.rotary_emb(hidden, positions))
        first_half, second_half = sin.chunk(2, -1)
        signed_sin = torch.cat([-first_half, second_half], -1)
        for block in self._blocks:
            attended = block.attend(hidden, cos, signed_sin, layout)
            if wanted is not None and block is self._blocks[-1]:  # nothing attends to its output at other tokens
                hidden = hidden[:, wanted]
                attended = attended[:, wanted]
            block.add_outputs(hidden, attended)
        return self._layers.norm(hidden)


class _Block:
    """One block: attention, and then a gated MLP."""

    def __init__(self, block: Any, precision: Precision, rows: int) -> None:
        attention = block.self_attn
        mlp = block.mlp
        self._index = attention.layer_idx
        self._dtype = precision.dtype
        self._head_size = attention.head_dim
        self._heads = [attention.config.num_attention_heads, attention.config.num_key_value_heads]
        # Qwen sets a window for each layer, and Mistral one for all. Llama ignores any.
        has_one_window = attention.config.model_type == "mistral"
        window = getattr(attention.config if has_one_window else attention, "sliding_window", None)
        self._attention = Attention(attention.scaling, window or None, softcap=None)
        self._epsilon = block.input_layernorm.variance_epsilon
        self._attention_norm = block.input_layernorm.weight.float()
        self._mlp_norm = block.post_attention_layernorm.weight.float()
        self._head_norms = None  # [H + G, D]
        if hasattr(attention, "q_norm"):
            weights = zip((attention.q_norm.weight, attention.k_norm.weight), self._heads, strict=True)
            self._head_norms = torch.cat([weight.expand(count, -1) for weight, count in weights])
        self._activation = mlp.act_fn.forward
        self._query_key_value = _Projections([attention.q_proj, attention.k_proj, attention.v_proj], precision, rows)
        self._output = _Projections([attention.o_proj], precision, rows)
        self._gate_and_up = _Projections([mlp.gate_proj, mlp.up_proj], precision, rows)
        self._down = _Projections([mlp.down_proj], precision, rows)

    def attend(self, hidden: Tensor, cos: Tensor, signed_sin: Tensor, layout: Layout) -> Tensor:
        """The attention's output [B, T, H * D]."""
        heads = self._query_key_value(self._normed(hidden, self._attention_norm)).unflatten(2, (-1, self._head_size))
        to_rotate, value = heads.split([sum(self._heads), self._heads[1]], 2)
        if self._head_norms is not None:
            to_rotate = torch.rms_norm(to_rotate, [self._head_size], None, self._epsilon) * self._head_norms
        rotated = (to_rotate * cos).addcmul_(to_rotate.roll(self._head_size // 2, -1), signed_sin)
        query, key = rotated.to(self._dtype).transpose(1, 2).split(self._heads, 1)
        return layout.attend(self._index, query, key, value.transpose(1, 2), self._attention).flatten(2)

    def add_outputs(self, hidden: Tensor, attended: Tensor) -> None:
        """Add to `hidden` what the attention gives, and then what the MLP does."""
        hidden += self._output(attended)
        gate, up = self._gate_and_up(self._normed(hidden, self._mlp_norm)).chunk(2, -1)
        hidden += self._down(self._activation(gate).mul_(up))

    def _normed(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(hidden, weight.shape, weight, self._epsilon).to(self._dtype)


class _Projections:
    """Linear layers that read one input, with their outputs side by side. With `rows` of 0, they are not copied."""

    def __init__(self, layers: Sequence[Any], precision: Precision, rows: int) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]  # without LoRA
        self._products: list[Forward] = [base.forward for base in bases]
        if all(type(base) is nn.Linear and is_worth_converting(base.weight, precision, rows) for base in bases):
            weight = torch.cat([base.weight.to(precision.dtype) for base in bases])
            bias = None if bases[0].bias is None else torch.cat([base.bias for base in bases])
            self._products = [converted_product(weight, bias, precision, rows)]

        # Adapters stay apart: merged into bf16 weights, most of what they have learned would be rounded away.
        self._adapters = None
        if any(hasattr(layer, "lora_A") for layer in layers):
            downs, ups = zip(*map(_adapter_of, layers), strict=True)
            self._adapters = (torch.cat(downs).to(precision.dtype), torch.block_diag(*ups).to(precision.dtype))

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = [product(inputs) for product in self._products]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        if self._adapters:
            down, up = self._adapters
            output.view(-1, len(up)).addmm_(functional.linear(inputs, down).flatten(0, -2), up.T)
        return output


def _adapter_of(layer: Any) -> tuple[Tensor, Tensor]:
    """LoRA's A [rank, inputs] and its scaled B [outputs, rank]. A layer without an adapter has a rank of 0."""
    if not hasattr(layer, "lora_A"):
        like = torch.empty(0, device=next(iter(layer.state_dict().values())).device)
        return like.view(0, layer.in_features), like.view(layer.out_features, 0)
    (name,) = layer.lora_A
    return layer.lora_A[name].weight.float(), layer.lora_B[name].weight.float() * layer.scaling[name]

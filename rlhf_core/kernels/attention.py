"""Attention without padding, plugged into any transformers decoder.

A model whose attention implementation is `IMPLEMENTATION` is called with an extra keyword, `layout`. Its layers run
unchanged, and hand their queries, keys and values to that layout, which knows where each sequence starts. The layouts
are `PackedLayout` for whole sequences, and `BatchCache` for decoding.

Shapes: N rows, H query heads, G key/value heads, T tokens, D head size.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface

IMPLEMENTATION = "rlhf_layout"


class KeysAndValues(NamedTuple):
    """One layer's, each [N, G, T, D]."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Attention:
    """The attention that one layer computes: softmax(cap(scale · q·k)) · v, over the keys that a query may see."""

    scale: float
    window: int | None  # a query sees only this many of the latest tokens, itself included
    softcap: float | None  # cap(x) = softcap · tanh(x / softcap)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """The output [N, H, T, D]. `bias` is -inf where a query may not see a key; None means causal.

        It is the caller that applies `window`, through `bias`.
        """
        if self.softcap is None:
            grouped = query.shape[1] != key.shape[1]
            return functional.scaled_dot_product_attention(
                query, key, value, bias, is_causal=bias is None, scale=self.scale, enable_gqa=grouped
            )
        scores = torch.tanh(query @ key.mT * (self.scale / self.softcap)) * self.softcap
        if bias is None:
            bias = causal_bias(query.shape[2], key.shape[2], window=None, like=scores)
        return (scores + bias.to(scores.dtype)).softmax(-1, dtype=torch.float32).to(value.dtype) @ value

    def attend_with_log_sum(
        self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The output [N, H, T, D] with `bias` added to the scores, and the log [N, H, T] of the softmax's denominator.

        It takes the kernels behind `scaled_dot_product_attention`, which does not pass the denominator on.
        """
        aten = torch.ops.aten
        is_usual = self.softcap is None and key.shape[3] == value.shape[3]
        if is_usual and query.is_cpu:
            return aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=bias, scale=self.scale)
        if is_usual and query.is_cuda and query.shape[3] % 8 == 0 and _is_ampere_or_newer(query.device):
            bias = None if bias is None else bias.expand(*query.shape[:3], -1)
            efficient = aten._scaled_dot_product_efficient_attention
            output, log_sum, *_ = efficient(query, key, value, bias, compute_log_sumexp=True, scale=self.scale)
            return output, log_sum[:, :, : query.shape[2]]  # it comes padded
        scores = (query @ key.mT).float() * self.scale
        if self.softcap is not None:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if bias is not None:
            scores += bias
        return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)

    def can_use_flash(self, query: Tensor, value: Tensor) -> bool:
        """Whether a GPU's flash-attention kernel can compute this attention for these tensors."""
        if not value.is_cuda or value.dtype != torch.bfloat16 or self.softcap is not None:
            return False
        head_size = query.shape[3]
        size_is_supported = head_size == value.shape[3] and head_size % 8 == 0 and head_size <= 128
        return (
            size_is_supported
            and torch.backends.cuda.is_flash_attention_available()
            and _is_ampere_or_newer(query.device)
        )


def causal_bias(query_count: int, key_count: int, window: int | None, like: Tensor) -> Tensor:
    """[queries, keys] for a sequence's last `query_count` tokens: 0 where a query may see a key, and -inf elsewhere."""
    prefix_length = key_count - query_count
    bias = like.new_full((query_count, key_count), -torch.inf).triu_(prefix_length + 1)
    if window is not None:
        is_too_old = torch.ones_like(bias, dtype=torch.bool).tril_(prefix_length - window)
        bias.masked_fill_(is_too_old, -torch.inf)
    return bias


@cache
def _is_ampere_or_newer(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= 8


class Layout(Protocol):
    """How the tokens of one call of a model are arranged, and so which may attend to which."""

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """The output [N, T, H, D] of layer number `layer`, from queries [N, H, T, D], keys and values [N, G, T, D]."""


def _attend_by_layout(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each attention layer. It expects the output, and the attention weights or None."""
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("only causal attention with no mask of the model's own can be packed")
    if options.get("s_aux") is not None:
        raise NotImplementedError("attention sinks cannot be packed")
    attention = Attention(
        scale=options.get("scaling") or query.shape[3] ** -0.5,
        window=options.get("sliding_window") or None,
        softcap=options.get("softcap"),
    )
    layout: Layout = options["layout"]
    return layout.attend(module.layer_idx, query, key, value, attention), None


AttentionInterface.register(IMPLEMENTATION, _attend_by_layout)

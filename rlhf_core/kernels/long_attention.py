"""Attention over a long sequence, on a CPU that computes in bf16.

torch's own kernel is no faster there in bf16 than in fp32. This one goes a strip of queries at a time, leaves out the
keys that a strip cannot see, and multiplies with oneDNN. Scores are in fp32, since some families have such large ones
that bf16 would lose their differences. The other products are in bf16, as on a GPU.

Shapes: H query heads, G key/value heads, T queries, K keys, S queries in a strip, D head size.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention, causal_bias
from rlhf_core.kernels.products import onednn_linear

# With fewer, or with a key head for each query head, torch's own kernel is about as fast.
FEWEST_QUERIES = 48
FEWEST_KEYS = 384
STRIP = 192


def is_long(query: Tensor, key: Tensor, attention: Attention) -> bool:
    """Whether `attend_long` can take these queries [1, H, T, D] and keys [1, G, K, D], and is worth it."""
    is_worth_it = query.shape[1] > key.shape[1] and query.shape[2] >= FEWEST_QUERIES and key.shape[2] >= FEWEST_KEYS
    return is_worth_it and attention.softcap is None and torch.backends.mkldnn.is_available()


def attend_long(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
    """The output [1, H, T, D] for the last T tokens of one sequence. Queries and keys are in fp32."""
    return _LongAttention.apply(query[0] * attention.scale, key[0].contiguous(), value[0], attention.window)[None]


class _Strip(NamedTuple):
    queries: slice
    keys: slice  # that any of them sees
    weights: Tensor  # [G, H / G * S, keys], after the softmax


def _strips(query: Tensor, key: Tensor, window: int | None) -> Iterator[_Strip]:
    """Yield the attention weights of scaled queries [H, T, D] on keys [G, K, D]."""
    prefix_length = key.shape[1] - query.shape[1]
    size = math.ceil(query.shape[1] / math.ceil(query.shape[1] / STRIP))  # as even as can be
    for start in range(0, query.shape[1], size):
        count = min(size, query.shape[1] - start)
        end = prefix_length + start + count
        first = 0 if window is None else max(0, end - count + 1 - window)
        masked = count if window is None else end - first  # with no window, all see what comes before the strip
        bias = causal_bias(count, masked, window, like=query)
        queries = _by_key_head(query[:, start : start + count], key)
        weights = torch.empty(*queries.shape[:2], end - first, dtype=torch.bfloat16)
        for head in range(len(key)):
            scores = onednn_linear(key[head, first:end], None, queries[head])
            scores.view(-1, count, end - first)[:, :, -masked:].add_(bias)
            weights[head] = scores.softmax(-1)
        yield _Strip(slice(start, start + count), slice(first, end), weights)


def _by_key_head(heads: Tensor, key: Tensor) -> Tensor:
    """From [H, S, D] to [G, H / G * S, D]: the heads that share a key are its queries."""
    return heads.reshape(len(key), -1, heads.shape[2])


class _LongAttention(torch.autograd.Function):
    """It keeps no weights for the backward pass, which works them out again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        value = value.to(torch.bfloat16, memory_format=torch.contiguous_format)
        ctx.save_for_backward(query, key, value)
        ctx.window = window
        outputs = [strip.weights @ value[:, strip.keys] for strip in _strips(query, key, window)]
        return torch.cat([output.view(len(query), -1, value.shape[2]) for output in outputs], 1)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        rounded_query = query.bfloat16()
        # What all keys share changes no weight, and so no query's gradient. In bf16 it would not cancel out.
        rounded_key = (key - key.mean(1, keepdim=True)).bfloat16()
        d_query, d_key, d_value = (torch.zeros(part.shape) for part in (query, key, value))
        for queries, keys, weights in _strips(query, key, ctx.window):
            d_output = _by_key_head(upstream[0][:, queries], key)
            d_weights = d_output @ value[:, keys].mT
            d_scores = torch.ops.aten._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            d_query[:, queries] = (d_scores @ rounded_key[:, keys]).view(len(query), -1, query.shape[2])
            d_key[:, keys].add_(d_scores.mT @ _by_key_head(rounded_query[:, queries], key))
            d_value[:, keys].add_(weights.mT @ d_output)
        return d_query, d_key, d_value, None

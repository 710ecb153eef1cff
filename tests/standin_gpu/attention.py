"""Slow, plain versions of a GPU's attention kernels, which assert what the real ones require."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tests.standin_gpu.memory import events, on_gpu, unobserved


class _Sequence(NamedTuple):
    queries_at: slice
    keys_at: slice
    query: Tensor  # [heads, tokens, head size], as the next two
    key: Tensor
    value: Tensor
    weights: Tensor


def _sequences(query, key, value, query_bounds, key_bounds, scale, tokens_back):
    """Causal attention in each sequence, whose queries are those of its last tokens."""
    group = query.shape[1] // key.shape[1]
    for query_span, key_span in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        queries_at, keys_at = slice(*query_span), slice(*key_span)
        q = query[queries_at].transpose(0, 1).float()
        k, v = (heads[keys_at].transpose(0, 1).float().repeat_interleave(group, 0) for heads in (key, value))
        prefix = k.shape[1] - q.shape[1]
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(prefix)
        if tokens_back >= 0:
            visible = visible.triu(prefix - tokens_back)
        weights = (q @ k.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1)
        yield _Sequence(queries_at, keys_at, q, k, v, weights)


def flash_forward(query, key, value, query_bounds, key_bounds, max_q, max_k, dropout, causal, debug, **options):
    events["flash"] += 1
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in (torch.bfloat16, torch.float16)
    assert all(heads.stride(-1) == 1 and heads.shape[-1] % 8 == 0 for heads in (query, key, value))
    assert causal or options["window_size_right"] == 0
    with unobserved():
        for bounds, heads, longest in ((query_bounds, query, max_q), (key_bounds, key, max_k)):
            assert on_gpu(bounds) and bounds.dtype == torch.int32 and bounds.is_contiguous()
            assert bounds[-1] == len(heads) and bounds.diff().max() <= longest
        sequences = _sequences(
            query, key, value, query_bounds, key_bounds, options["scale"], options["window_size_left"]
        )
        output = torch.cat([(one.weights @ one.value).transpose(0, 1) for one in sequences]).to(query.dtype)
        return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def flash_backward(upstream, query, key, value, output, log_sum, query_bounds, key_bounds, *others, **options):
    scale = options["scale"]
    with unobserved():
        d_query, d_key, d_value = (torch.zeros(heads.shape, dtype=heads.dtype) for heads in (query, key, value))
        for one in _sequences(query, key, value, query_bounds, key_bounds, scale, options["window_size_left"]):
            d_output = upstream[one.queries_at].transpose(0, 1).float()
            d_weights = d_output @ one.value.mT
            d_scores = one.weights * (d_weights - (d_weights * one.weights).sum(-1, keepdim=True)) * scale
            d_query[one.queries_at] = (d_scores @ one.key).transpose(0, 1)
            for total, by_head in ((d_key, d_scores.mT @ one.query), (d_value, one.weights.mT @ d_output)):
                total[one.keys_at] = by_head.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)
    return d_query, d_key, d_value


def efficient_forward(query, key, value, bias, compute_log_sumexp, *, scale):
    assert query.dtype == key.dtype == value.dtype
    assert all(heads.stride(-1) == 1 and heads.shape[-1] % 8 == 0 for heads in (query, key, value))
    with unobserved():
        scores = query.float() @ key.float().mT * scale
        if bias is not None:
            assert bias.dtype == query.dtype and bias.shape == scores.shape
            assert all(step % 16 == 0 for step in (bias.storage_offset(), *bias.stride()[:3]))
            scores += bias
        log_sum = torch.nn.functional.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=torch.inf)
        return (scores.softmax(-1) @ value.float()).to(query.dtype), log_sum, torch.zeros(()), torch.zeros(())

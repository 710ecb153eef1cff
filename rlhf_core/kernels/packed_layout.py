"""Attention over whole sequences that are packed into one row, for scoring, training and reading prompts.

Shapes: H query heads, T tokens, D head size.
"""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rlhf_core.kernels.attention import Attention
from rlhf_core.kernels.kv_cache import KVCache
from rlhf_core.kernels.packing import Pack


@dataclass
class PackedLayout:
    """The layout of one pack. Each sequence attends only to itself, its shared prefix included."""

    pack: Pack
    cache: KVCache | None = None  # if the sequences are prompts, their keys and values are stored here
    first_prompt: int = 0  # which of the cache's prompts the first sequence is
    windows_seen: set[int | None] = field(default_factory=set)  # each layer adds its sliding window
    _token_indices: Tensor | None = None  # the pack's, once they are on the device

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """One layer's attention output [1, T, H, D] for the pack's tokens."""
        self.windows_seen.add(attention.window)
        key = self._expand_prefixes(key)
        value = self._expand_prefixes(value)
        if self.cache is not None:
            self.cache.store_prompts(layer, self.first_prompt, self.pack.lengths, key, value)

        queries_per_key = query.shape[1] // key.shape[1]
        if queries_per_key > 1 and (value.is_cuda or attention.softcap is not None):
            key = key.repeat_interleave(queries_per_key, 1)
            value = value.repeat_interleave(queries_per_key, 1)

        if attention.can_use_flash(query, value):
            return self._attend_with_flash(self._expand_prefixes(query), key, value, attention)
        if value.is_cpu and value.dtype == torch.bfloat16:
            # On short sequences, fp32 takes a third of the time that bf16 takes.
            with torch.autocast("cpu", enabled=False):
                output = self._attend_one_by_one(query.float(), key.float(), value.float(), attention)
                return output.to(value.dtype)
        return self._attend_one_by_one(query, key, value, attention)

    def _expand_prefixes(self, heads: Tensor) -> Tensor:
        """Repeat the shared tokens of [1, H, T, D], so that it has every token of every whole sequence."""
        if not self.pack.shares_prefixes:
            return heads
        if self._token_indices is None:
            self._token_indices = torch.from_numpy(self.pack.token_indices).to(heads.device)
        by_token = heads[0].transpose(0, 1)
        return by_token.index_select(0, self._token_indices).transpose(0, 1)[None]

    def _attend_one_by_one(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Attend a sequence at a time. Keys and values cover whole sequences; queries leave out shared prefixes."""
        lengths = self.pack.lengths
        query_lengths = [length - prefix for length, prefix in zip(lengths, self.pack.prefix_lengths, strict=True)]
        sequences = zip(query.split(query_lengths, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True)
        outputs = []
        for queries, keys, values in sequences:
            visible = _visible_keys(queries.shape[2], keys.shape[2], attention.window, queries.device)
            outputs.append(attention.attend(queries, keys, values, visible).transpose(1, 2))
        return torch.cat(outputs, 1)

    def _attend_with_flash(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Attend over all whole sequences in one GPU kernel, and return the output of the pack's tokens."""
        query, key, value = (heads.squeeze(0).transpose(0, 1).to(value.dtype) for heads in (query, key, value))
        bounds = self._sequence_bounds
        longest = max(self.pack.lengths)
        tokens_back = -1 if attention.window is None else attention.window - 1  # -1 is no limit
        output = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=attention.scale, window_size=(tokens_back, 0)
        )
        output = cast(Tensor, output)
        if self.pack.shares_prefixes:
            _, first_occurrences = np.unique(self.pack.token_indices, return_index=True)
            output = output[first_occurrences]
        return output[None]

    @cached_property
    def _sequence_bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.pack.lengths)], dtype=torch.int32).cuda(non_blocking=True)


def _visible_keys(query_count: int, key_count: int, window: int | None, device: torch.device) -> Tensor | None:
    """The mask [queries, keys] for the last `query_count` tokens of a sequence, or None if it is just causal."""
    prefix_length = key_count - query_count
    window = window or key_count
    if prefix_length == 0 and key_count <= window:
        return None
    causal = torch.ones(query_count, key_count, dtype=torch.bool, device=device).tril(prefix_length)
    return causal.triu(prefix_length + 1 - window)

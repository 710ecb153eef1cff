"""Attention over whole sequences that are packed into one row, for scoring, training and reading prompts.

Shapes: H query heads, G key/value heads, T tokens, D head size.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention, KeysAndValues, causal_bias
from rlhf_core.kernels.long_attention import attend_long, is_long
from rlhf_core.kernels.openings import Opening
from rlhf_core.kernels.packing import Pack, to_device

# Is given each layer's number, with the keys and values of the opening, if there is one, and then of the pack.
Store = Callable[[int, KeysAndValues], None]


@dataclass
class PackedLayout:
    """The layout of one pack. Each sequence attends only to itself, its shared prefix included."""

    pack: Pack
    opening: Opening | None = None  # that the pack leaves out
    store: Store | None = None
    windows_seen: set[int | None] = field(default_factory=set)  # each layer adds its sliding window
    _token_indices: Tensor | None = None  # the pack's, once they are on the device
    _bounds: Tensor | None = None  # where each sequence's queries, and its keys, begin
    _biases: dict[tuple[int, int, int | None], Tensor] = field(default_factory=dict)  # by queries, keys and window

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """One layer's attention output [1, T, H, D] for the pack's tokens."""
        self.windows_seen.add(attention.window)
        if self.opening:
            earlier = self.opening.layers[layer]
            key = torch.cat([earlier.keys.to(key.dtype), key], 2)
            value = torch.cat([earlier.values.to(value.dtype), value], 2)
        if self.store:
            self.store(layer, KeysAndValues(key, value))

        if attention.can_use_flash(query, value):
            return self._attend_with_flash(query.to(value.dtype), key.to(value.dtype), value, attention)
        queries_per_key = query.shape[1] // key.shape[1]
        if queries_per_key > 1 and (value.is_cuda or attention.softcap is not None):
            key = key.repeat_interleave(queries_per_key, 1)
            value = value.repeat_interleave(queries_per_key, 1)
        if value.is_cpu and value.dtype == torch.bfloat16:
            # On short sequences, fp32 takes a third of the time that bf16 takes.
            with torch.autocast("cpu", enabled=False):
                output = self._attend_one_by_one(query.float(), key.float(), value.float(), attention, in_bf16=True)
                return output.to(value.dtype)
        return self._attend_one_by_one(query, key, value, attention)

    def _of_whole_sequences(self, heads: Tensor) -> Tensor:
        """From [1, G, T, D] to [tokens of the whole sequences, G, D], in which shared tokens are repeated."""
        by_token = heads.squeeze(0).transpose(0, 1)
        if not self.pack.shares_prefixes:
            return by_token
        if self._token_indices is None:
            self._token_indices = to_device(self.pack.token_indices, heads.device)
        return by_token.index_select(0, self._token_indices)

    def _attend_one_by_one(
        self, query: Tensor, key: Tensor, value: Tensor, attention: Attention, *, in_bf16: bool = False
    ) -> Tensor:
        """Attend a sequence at a time. Keys and values cover whole sequences; queries leave out shared prefixes.

        `in_bf16` says that these are fp32 copies on a CPU, whose products may be rounded.
        """
        all_queries = query.squeeze(0).transpose(0, 1).split(self.pack.own_lengths)
        all_keys, all_values = (self._of_whole_sequences(heads).split(self.pack.lengths) for heads in (key, value))
        outputs = []
        for by_token in zip(all_queries, all_keys, all_values, strict=True):
            queries, keys, values = (heads.transpose(0, 1).unsqueeze(0) for heads in by_token)
            if in_bf16 and is_long(queries, keys, attention):
                output = attend_long(queries, keys, values, attention)
            else:
                output = attention.attend(queries, keys, values, self._bias(queries, keys, attention.window))
            outputs.append(output.transpose(1, 2))
        return torch.cat(outputs, 1)

    def _bias(self, queries: Tensor, keys: Tensor, window: int | None) -> Tensor | None:
        """The bias for a sequence's last tokens, or None if it is just causal. All the layers share it."""
        query_count, key_count = queries.shape[2], keys.shape[2]
        if query_count == key_count <= (window or key_count):
            return None
        shape = (query_count, key_count, window)
        if shape not in self._biases:
            self._biases[shape] = causal_bias(*shape, like=queries)
        return self._biases[shape]

    def _attend_with_flash(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Attend over all the sequences in one GPU kernel, which takes a sequence's queries for its last tokens'."""
        own_lengths = self.pack.own_lengths
        if self._bounds is None:
            bounds = [[0, *accumulate(lengths)] for lengths in (own_lengths, self.pack.lengths)]
            self._bounds = to_device(bounds, query.device).int()
        # The kernel behind torch's `varlen_attn`, whose arguments for grouped heads differ between versions.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query.squeeze(0).transpose(0, 1),
            self._of_whole_sequences(key),
            self._of_whole_sequences(value),
            *self._bounds,
            max_q=max(own_lengths),
            max_k=max(self.pack.lengths),
            dropout_p=0.0,
            is_causal=attention.window is None,
            return_debug_mask=False,
            scale=attention.scale,
            window_size_left=-1 if attention.window is None else attention.window - 1,  # -1 is no limit
            window_size_right=0,
        )
        return output.unsqueeze(0)

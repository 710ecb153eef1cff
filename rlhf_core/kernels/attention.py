"""Attention without padding, plugged into any transformers decoder.

The model's own layers run unchanged. They hand queries, keys and values to the `layout` of the call, which
knows where each sequence starts and, when decoding, holds the KV cache.

Shapes: N rows, H query heads, G key/value heads, T tokens, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from rlhf_core.kernels.packing import Pack

IMPLEMENTATION = "rlhf_layout"


@dataclass(frozen=True)
class Rule:
    scale: float
    window: int | None
    softcap: float | None

    def suits_flash(self, query: Tensor, value: Tensor) -> bool:
        size = query.shape[3]
        suitable = self.softcap is None and size == value.shape[3] and size % 8 == 0 and size <= 128
        return suitable and _has_flash(query.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        """`visible` is True where a query may see a key; None means causal."""
        if self.softcap is None:
            grouped = query.shape[1] != key.shape[1]
            return functional.scaled_dot_product_attention(
                query, key, value, visible, is_causal=visible is None, scale=self.scale, enable_gqa=grouped
            )
        scores = torch.tanh(query @ key.mT * (self.scale / self.softcap)) * self.softcap
        if visible is None:
            visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        return scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value


@cache
def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device)[0] >= 8


@dataclass
class Packed:
    """A pack in one row. Each sequence attends to itself alone, the start that it shares included."""

    pack: Pack
    cache: "KVCache | None" = None  # filled as the layers run
    first: int = 0  # which of the cache's prompts the first sequence is
    windows: set[int | None] = field(default_factory=set)  # those that the layers asked for
    _places: Tensor | None = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        self.windows.add(rule.window)
        lengths, key, value = self.pack.lengths, self._unshared(key), self._unshared(value)
        if self.cache is not None:
            self.cache.store_prompts(layer, self.first, lengths, key, value)
        if (groups := query.shape[1] // key.shape[1]) > 1 and (value.is_cuda or rule.softcap is not None):
            key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
        if value.is_cuda and value.dtype == torch.bfloat16 and rule.suits_flash(query, value):
            return self._flash(self._unshared(query), key, value, rule)
        if value.is_cpu and value.dtype == torch.bfloat16:
            with torch.autocast("cpu", enabled=False):  # on short sequences, a third of the time that bf16 takes
                return self._in_turn(query.float(), key.float(), value.float(), rule).to(value.dtype)
        return self._in_turn(query, key, value, rule)

    def _in_turn(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        lengths, outputs = self.pack.lengths, []
        own = [length - shared for length, shared in zip(lengths, self.pack.shared, strict=True)]
        for q, k, v in zip(query.split(own, 2), key.split(lengths, 2), value.split(lengths, 2), strict=True):
            (length, shared), visible = (k.shape[2], k.shape[2] - q.shape[2]), None
            if shared or length > (rule.window or length):
                visible = torch.ones(length - shared, length, dtype=torch.bool, device=q.device).tril(shared)
                visible = visible.triu(shared + 1 - (rule.window or length))
            outputs.append(rule.attend(q, k, v, visible).transpose(1, 2))
        return torch.cat(outputs, 1)

    def _unshared(self, heads: Tensor) -> Tensor:
        """[1, H, T, D] for every token of every sequence."""
        if not any(self.pack.shared):
            return heads
        if self._places is None:
            self._places = torch.from_numpy(self.pack.places).to(heads.device)
        return heads[0].transpose(0, 1).index_select(0, self._places).transpose(0, 1)[None]

    @cached_property
    def _bounds(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.pack.lengths)], dtype=torch.int32).cuda(non_blocking=True)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """All sequences, whole, in one kernel."""
        query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
        longest, window = max(self.pack.lengths), (-1 if rule.window is None else rule.window - 1, 0)
        bounds = self._bounds, self._bounds, longest, longest
        output = cast(Tensor, varlen_attn(query, key, value, *bounds, scale=rule.scale, window_size=window))
        return output[np.unique(self.pack.places, return_index=True)[1] if any(self.pack.shared) else ...][None]


class KVCache:
    """One new token for each live row. Allocated once; prompts are aligned to end at the same column."""

    def __init__(self, rows_of_prompt: Sequence[Sequence[int]], lengths: Tensor, new_tokens: int) -> None:
        self.rows_of_prompt = rows_of_prompt
        self.column = int(lengths.max())
        self.starts = self.column - lengths  # [N]
        self.width = -(-(self.column + new_tokens) // 16) * 16  # a GPU's attention copies a mask of any other width
        self._places: dict[int, Tensor] = {}  # of each pack of prompts: rows, columns, and the tokens that go there
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, [N, G, width, D]

    @property
    def positions(self) -> Tensor:
        return self.column - self.starts

    def store_prompts(self, layer: int, first: int, lengths: Sequence[int], key: Tensor, value: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = [
                value.new_zeros(len(self.starts), x.shape[1], self.width, x.shape[3]) for x in (key, value)
            ]
        if first not in self._places:
            places = [
                np.stack(np.broadcast_arrays(np.array(rows)[:, None], self.column - length + at, end - length + at))
                for rows, length, end in zip(self.rows_of_prompt[first:], lengths, accumulate(lengths), strict=False)
                for at in [np.arange(length)]
            ]
            self._places[first] = torch.from_numpy(np.hstack([p.reshape(3, -1) for p in places])).to(key.device)
        rows, columns, sources = self._places[first]
        for store, packed in zip(self.layers[layer], (key, value), strict=True):
            store[rows, :, columns] = packed[0].transpose(0, 1).to(store.dtype)[sources]

    def advance(self) -> None:
        self.column += 1

    def keep(self, rows: Tensor) -> None:
        """Make `rows` the live rows, in this order. Only those that change place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        if len(moved):
            for stores in self.layers.values():
                for store in stores:
                    store[moved] = store[rows[moved]]
        self.starts = self.starts[rows]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        rows, end = len(self.starts), self.column + 1
        start = 0 if rule.window is None else max(0, end - rule.window)
        keys, values = (store[:rows, :, start:end] for store in self.layers[layer])
        keys[:, :, -1], values[:, :, -1] = key[:, :, 0], value[:, :, 0]
        visible = torch.arange(start, end, device=query.device) >= self.starts[:, None, None, None]
        return _attend_to_cache(query, keys, values, visible, rule)


class FixedCache:
    """Takes over a `KVCache` that holds the prompts. Its column is on the device, and it is always read whole."""

    def __init__(self, filled: KVCache) -> None:
        self._layers, self._starts = filled.layers, filled.starts
        self._column = filled.starts.new_full((1,), filled.column)
        self._columns = torch.arange(filled.width, device=filled.starts.device)
        self._visible: dict[int | None, Tensor] = {}  # in this step, for each window

    @property
    def positions(self) -> Tensor:
        return self._column - self._starts

    def advance(self) -> None:
        self._column += 1
        self._visible.clear()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        keys, values = self._layers[layer]
        keys.index_copy_(2, self._column, key.to(keys.dtype))
        values.index_copy_(2, self._column, value.to(values.dtype))
        if rule.window not in self._visible:
            first = self._starts if rule.window is None else self._starts.maximum(self._column + 1 - rule.window)
            self._visible[rule.window] = (self._columns >= first[:, None, None, None]) & (self._columns <= self._column)
        return _attend_to_cache(query, keys, values, self._visible[rule.window], rule)


def _attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, rule: Rule) -> Tensor:
    """The heads that share a key are passed as that key's queries, so the cache is never repeated."""
    grouped = query.reshape(len(keys), keys.shape[1], -1, query.shape[3]).to(keys.dtype)
    return rule.attend(grouped, keys, values, visible).reshape(len(keys), 1, query.shape[1], -1)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if attention_mask is not None or not getattr(module, "is_causal", True):
        raise NotImplementedError("only causal attention with no mask of the model's own can be packed")
    rule = Rule(options.get("scaling") or query.shape[3] ** -0.5, options.get("sliding_window"), options.get("softcap"))
    return options["layout"].attend(module.layer_idx, query, key, value, rule), None


AttentionInterface.register(IMPLEMENTATION, _attention)

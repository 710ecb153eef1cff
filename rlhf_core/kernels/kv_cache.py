"""Key/value caches for decoding. Each is an attention layout in which every row has one new token.

A cache is a grid of rows and columns. Prompts are right-aligned to end at the same column, so that all rows write their
next token to one column.

Shapes: N rows, H query heads, G key/value heads, T tokens, D head size.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention, Layout

WIDTH_MULTIPLE = 16  # a GPU's attention copies a mask of any other width


class LayerCache(NamedTuple):
    keys: Tensor  # [N, G, width, D]
    values: Tensor

    @classmethod
    def zeros(cls, rows: int, width: int, key: Tensor, value: Tensor) -> "LayerCache":
        """Room for keys and values like these, in the type of the values."""
        keys = value.new_zeros(rows, key.shape[1], width, key.shape[3])
        values = value.new_zeros(rows, value.shape[1], width, value.shape[3])
        return cls(keys, values)

    def first_rows(self, count: int) -> "LayerCache":
        """The first rows, without the memory of the others."""
        if count == len(self.keys):
            return self
        return LayerCache(self.keys[:count].clone(), self.values[:count].clone())


class StepLayout(Layout, Protocol):
    """What a decoding step needs of a cache."""

    @property
    def positions(self) -> Tensor:
        """[N]: the position of each row's next token within its sequence."""

    def advance(self) -> None:
        """Move on by a token, once every layer has attended."""


class Cache(StepLayout, Protocol):
    """A cache from which finished rows can be dropped."""

    def keep(self, rows: Tensor) -> None:
        """Make `rows` the live rows, in this order."""

    def trim(self) -> None:
        """Free the memory of the rows that were dropped."""


def compact(unfinished: Tensor) -> Tensor:
    """The indices of the unfinished rows. Those from the end move into the gaps, so most of a cache stays put."""
    count = int(unfinished.sum())
    kept = torch.arange(count, device=unfinished.device)
    gaps = ~unfinished[:count]
    kept[gaps] = unfinished[count:].nonzero()[:, 0] + count
    return kept


class KVCache:
    """A cache that is allocated once, and from which finished rows can be dropped."""

    def __init__(self, rows_of_prompt: Sequence[Sequence[int]], lengths: Tensor, new_tokens: int) -> None:
        """`rows_of_prompt` lists the rows that answer each distinct prompt. `lengths` [N] is of each row's prompt."""
        self.rows_of_prompt = rows_of_prompt
        self.column = int(lengths.max())  # where the next token goes
        self.starts = self.column - lengths  # [N]: the column of each live row's first token
        self.width = WIDTH_MULTIPLE * math.ceil((self.column + new_tokens) / WIDTH_MULTIPLE)
        self.layers: dict[int, LayerCache] = {}
        self._copy_indices: dict[int, Tensor] = {}  # by a pack's first prompt; they are the same in every layer

    @property
    def positions(self) -> Tensor:
        """[N]: the position of each live row's next token within its sequence."""
        return self.column - self.starts

    def store_prompts(self, layer: int, first_prompt: int, lengths: Sequence[int], key: Tensor, value: Tensor) -> None:
        """Copy one layer's keys and values [1, G, T, D] of a pack of prompts into every row that answers them."""
        if layer not in self.layers:
            self.layers[layer] = LayerCache.zeros(len(self.starts), self.width, key, value)
        if first_prompt not in self._copy_indices:
            indices = self._indices_for_copying(first_prompt, lengths)
            self._copy_indices[first_prompt] = torch.from_numpy(indices).to(key.device)
        rows, columns, sources = self._copy_indices[first_prompt]
        for cached, packed in zip(self.layers[layer], (key, value), strict=True):
            cached[rows, :, columns] = packed[0].transpose(0, 1).to(cached.dtype)[sources]

    def _indices_for_copying(self, first_prompt: int, lengths: Sequence[int]) -> np.ndarray:
        """[3, cells]: for each cell that a pack of prompts fills, its row, its column and its token in the pack."""
        indices = []
        for rows, length, end in zip(self.rows_of_prompt[first_prompt:], lengths, accumulate(lengths), strict=False):
            offsets = np.arange(length)
            columns = self.column - length + offsets
            sources = end - length + offsets
            cells = np.broadcast_arrays(np.array(rows)[:, None], columns, sources)
            indices.append(np.stack(cells).reshape(3, -1))
        return np.hstack(indices)

    def advance(self) -> None:
        """Move on to the next column, once every layer has attended."""
        self.column += 1

    def keep(self, rows: Tensor) -> None:
        """Make `rows` the live rows, in this order. Only those that change place are copied."""
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        if len(moved):
            for layer_cache in self.layers.values():
                for cached in layer_cache:
                    cached[moved] = cached[rows[moved]]
        self.starts = self.starts[rows]

    def trim(self) -> None:
        """Free the memory of the rows that were dropped."""
        for layer, layer_cache in self.layers.items():
            self.layers[layer] = layer_cache.first_rows(len(self.starts))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Store each live row's new key and value, and return its attention output [N, 1, H, D]."""
        live_rows = len(self.starts)
        end = self.column + 1
        start = 0 if attention.window is None else max(0, end - attention.window)
        keys = self.layers[layer].keys[:live_rows, :, start:end]
        values = self.layers[layer].values[:live_rows, :, start:end]
        keys[:, :, -1] = key[:, :, 0]
        values[:, :, -1] = value[:, :, 0]
        visible = torch.arange(start, end, device=query.device) >= self.starts[:, None, None, None]
        return _attend_to_cache(query, keys, values, visible, attention)


class FixedCache:
    """A cache whose steps all have the same shapes, so that a CUDA graph can replay them.

    It takes over a `KVCache` that holds the prompts. No row is dropped, every column is read, and the current column
    is a tensor on the device.
    """

    def __init__(self, filled: KVCache) -> None:
        filled.trim()
        self._filled = filled
        self._layers = filled.layers
        self._starts = filled.starts
        self._column = filled.starts.new_full((1,), filled.column)
        self._all_columns = torch.arange(filled.width, device=filled.starts.device)
        self._visible: dict[int | None, Tensor] = {}  # this step's mask for each sliding window

    @property
    def positions(self) -> Tensor:
        """[N]: the position of each row's next token within its sequence."""
        return self._column - self._starts

    def advance(self) -> None:
        """Move on to the next column, once every layer has attended."""
        self._column += 1
        self._visible.clear()

    def hand_back(self) -> None:
        """Let the `KVCache` go on from the steps that were taken here."""
        self._filled.column = int(self._column)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Store each row's new key and value, and return its attention output [N, 1, H, D]."""
        keys, values = self._layers[layer]
        keys.index_copy_(2, self._column, key.to(keys.dtype))
        values.index_copy_(2, self._column, value.to(values.dtype))
        if attention.window not in self._visible:
            self._visible[attention.window] = self._visible_columns(attention.window)
        return _attend_to_cache(query, keys, values, self._visible[attention.window], attention)

    def _visible_columns(self, window: int | None) -> Tensor:
        first = self._starts if window is None else self._starts.maximum(self._column + 1 - window)
        return (self._all_columns >= first[:, None, None, None]) & (self._all_columns <= self._column)


def _attend_to_cache(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, attention: Attention) -> Tensor:
    """Attend with one token a row. Heads that share a key are passed as its queries, so the cache is not repeated."""
    rows, query_heads, _, head_size = query.shape
    grouped = query.reshape(rows, keys.shape[1], -1, head_size).to(keys.dtype)
    return attention.attend(grouped, keys, values, visible).reshape(rows, 1, query_heads, -1)

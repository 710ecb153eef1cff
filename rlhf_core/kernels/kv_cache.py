"""A key/value cache for decoding, and attention to it with one new token a row.

A cache is a grid with a run of tokens in each row. The runs are right-aligned, so that all rows write their next token
to one column.

Shapes: N rows, G key/value heads, Q query heads for each of those, T tokens, D head size.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention, KeysAndValues
from rlhf_core.kernels.packing import to_device

WIDTH_MULTIPLE = 16  # a GPU's attention wants masks of such widths
# Added to a score that is not seen. It is finite, since a row may see nothing of one cache, and all of another.
HIDDEN = -1e8


class Attended(NamedTuple):
    """Attention over some of the tokens that a row sees."""

    output: Tensor  # [N, G, Q, D]
    log_sum: Tensor  # [N, G, Q]: the log of the softmax's denominator


def merged(parts: Sequence[Attended]) -> Tensor:
    """The attention over all the parts' tokens: exactly their outputs, weighted by their denominators."""
    output, log_sum = parts[0]
    for number, part in enumerate(parts[1:], 2):
        share = torch.sigmoid(part.log_sum - log_sum)
        output = torch.lerp(output, part.output, share.to(output.dtype)[..., None])
        if number < len(parts):
            log_sum = torch.logaddexp(log_sum, part.log_sum)
    return output


class KVCache:
    """Keys and values [N, G, width, D] for each layer. It grows as it is written, and rows can be dropped."""

    def __init__(self, lengths: Sequence[int], ends: Sequence[int], room: int, device: torch.device) -> None:
        """Each row's run has `lengths` tokens, and `ends` at that position of its sequence. `room` more can follow."""
        self.column = max(lengths)  # where the next token goes
        self.width = _rounded_up(self.column + room)
        self.layers: dict[int, KeysAndValues] = {}
        self.starts = to_device(self.column - np.array(lengths), device)  # [N]: the column of a row's first token
        self.origins = to_device(self.column - np.array(ends), device)  # [N]: the column that position 0 would have
        self.is_padded = min(lengths) < self.column
        self._cursor: Tensor | None = None  # `column` on the device, while shapes are fixed

    def __len__(self) -> int:
        return len(self.starts)

    def store(self, cells: Tensor, layer: int, packed: KeysAndValues) -> None:
        """Copy tokens from a pack. `cells` [3, T] has, for each, a row, a column, and its index in the pack."""
        if layer not in self.layers:
            self.layers[layer] = KeysAndValues(*(self._zeros_like(heads, packed.values.dtype) for heads in packed))
        rows, columns, sources = cells
        for cached, heads in zip(self.layers[layer], packed, strict=True):
            cached[rows, :, columns] = heads[0].transpose(0, 1).to(cached.dtype)[sources]

    def run(self, row: int) -> dict[int, KeysAndValues]:
        """Views [1, G, T, D] of one row's tokens."""
        columns = slice(int(self.starts[row]), self.column)
        return {
            layer: KeysAndValues(*(cached[row, None, :, columns] for cached in layer_cache))
            for layer, layer_cache in self.layers.items()
        }

    def _zeros_like(self, heads: Tensor, dtype: torch.dtype) -> Tensor:
        return heads.new_zeros(len(self), heads.shape[1], self.width, heads.shape[3], dtype=dtype)

    def keep(self, rows: np.ndarray) -> None:
        """Go on with only these rows, in this order. Only those that change place are copied."""
        moved = np.flatnonzero(rows != np.arange(len(rows)))
        targets, sources = to_device(np.stack([moved, rows[moved]]), self.starts.device)
        for layer, layer_cache in self.layers.items():
            if len(moved):
                for cached in layer_cache:
                    cached[targets, :, : self.column] = cached[sources, :, : self.column]
            self.layers[layer] = KeysAndValues(*(cached[: len(rows)] for cached in layer_cache))
        kept = to_device(rows, self.starts.device)
        self.starts = self.starts[kept]
        self.origins = self.origins[kept]

    def resize(self, room: int) -> None:
        """Move, a layer at a time, to memory for just the live rows, with room for that many more tokens."""
        self.width = _rounded_up(self.column + room)
        for layer, layer_cache in self.layers.items():
            resized = KeysAndValues(*(self._zeros_like(cached, cached.dtype) for cached in layer_cache))
            for new, old in zip(resized, layer_cache, strict=True):
                new[:, :, : self.column] = old[:, :, : self.column]
            self.layers[layer] = resized

    def append(self, layer: int, key: Tensor, value: Tensor) -> None:
        """Write each row's next key and value [N, G, 1, D]."""
        if layer not in self.layers:
            self.layers[layer] = KeysAndValues(*(self._zeros_like(heads, value.dtype) for heads in (key, value)))
        for cached, heads in zip(self.layers[layer], (key, value), strict=True):
            if self._cursor is None:
                cached.narrow(2, self.column, 1).copy_(heads)
            else:
                cached.index_copy_(2, self._cursor, heads.to(cached.dtype))

    def advance(self) -> None:
        """Move on to the next column, once every layer has appended."""
        if self._cursor is None:
            self.column += 1
        else:
            self._cursor += 1

    def fix_shapes(self) -> None:
        """Count columns on the device, and read the whole width, so that a CUDA graph can replay a step."""
        self._cursor = self.starts.new_full((1,), self.column)

    def free_shapes(self) -> None:
        """Undo `fix_shapes`, and go on from the steps that were taken since."""
        assert self._cursor is not None
        self.column = int(self._cursor)
        self._cursor = None

    def view(self, positions: Tensor, window: int | None) -> "View":
        """What each row sees once it has appended the token at its position [N]."""
        first = self.first_visible(slice(None), positions, window)[:, None, None, None]
        if self._cursor is not None:
            return View(slice(None), self.bias(first, self._cursor + 1))
        end = self.column + 1
        if window is None and not self.is_padded:
            return View(slice(end), None)
        start = 0 if window is None else max(0, end - window) // WIDTH_MULTIPLE * WIDTH_MULTIPLE
        return View(slice(start, end), self.bias(first, end)[..., start:end])

    def first_visible(self, rows: Tensor | slice, positions: Tensor, window: int | None) -> Tensor:
        """The first column of these rows that a token at each position sees."""
        if window is None:
            return self.starts[rows]
        return self.starts[rows].maximum(self.origins[rows] + positions + 1 - window)

    def bias(self, first: Tensor, end: Tensor | int) -> Tensor:
        """[…, width]: 0 from the column `first` […, 1] up to `end`, and `HIDDEN` elsewhere."""
        columns = torch.arange(self.width, device=first.device)
        dtype = next(iter(self.layers.values())).values.dtype
        return torch.where((columns >= first) & (columns < end), 0.0, HIDDEN).to(dtype)

    def attend(self, layer: int, query: Tensor, view: "View", attention: Attention) -> Attended:
        """Attend with the queries [N, G, Q, D]. Heads that share a key are its queries, so no key is repeated."""
        keys, values = (cached[:, :, view.columns] for cached in self.layers[layer])
        return Attended(*attention.attend_with_log_sum(query, keys, values, view.bias))


class View(NamedTuple):
    """The part of a cache that one step reads. It is the same in all layers that have the same sliding window."""

    columns: slice
    bias: Tensor | None  # added to the scores


def _rounded_up(columns: int) -> int:
    return WIDTH_MULTIPLE * math.ceil(columns / WIDTH_MULTIPLE)


def compact(is_kept: np.ndarray) -> np.ndarray:
    """The indices of the rows to keep. Those from the end move into the gaps, so most of a cache stays put."""
    count = int(is_kept.sum())
    kept = np.arange(count)
    kept[~is_kept[:count]] = np.flatnonzero(is_kept[count:]) + count
    return kept

"""Decoding, in one step, rows that began at different times and so have different caches.

The linear layers see all the rows at once. Only attention goes cache by cache, so a new row reads no old row's columns.

Shapes: N rows, H query heads, D head size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention
from rlhf_core.kernels.kv_cache import Cache, StepLayout, compact

PartCache = TypeVar("PartCache", bound=StepLayout)


@dataclass(frozen=True)
class CachePart(Generic[PartCache]):
    """Rows that began together."""

    cache: PartCache
    places: Tensor  # where each of the cache's live rows stands in the batch


class JoinedLayout(Generic[PartCache]):
    """Hands each row of a step to the cache that holds it."""

    def __init__(self, parts: Sequence[CachePart[PartCache]]) -> None:
        self._set_parts(parts)

    def _set_parts(self, parts: Sequence[CachePart[PartCache]]) -> None:
        self.parts = parts
        self._sizes = [len(part.places) for part in parts]
        self._part_by_part = torch.cat([part.places for part in parts])
        self._back_in_place = self._part_by_part.argsort()

    @property
    def positions(self) -> Tensor:
        """[N]: the position of each row's next token within its sequence."""
        return torch.cat([part.cache.positions for part in self.parts])[self._back_in_place]

    def advance(self) -> None:
        """Move on by a token, once every layer has attended."""
        for part in self.parts:
            part.cache.advance()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Store each row's new key and value, and return its attention output [N, 1, H, D]."""
        queries, keys, values = (self._split(heads) for heads in (query, key, value))
        outputs = []
        for index, part in enumerate(self.parts):
            outputs.append(part.cache.attend(layer, queries[index], keys[index], values[index], attention))
        return torch.cat(outputs).index_select(0, self._back_in_place)

    def _split(self, heads: Tensor) -> Sequence[Tensor]:
        return heads.index_select(0, self._part_by_part).split(self._sizes)


class JoinedCache(JoinedLayout[Cache]):
    """Several caches as one, from which finished rows can be dropped."""

    def keep(self, rows: Tensor) -> None:
        """Make `rows` the live rows, in this order. A cache that has none left is let go."""
        new_place = torch.full_like(self._back_in_place, -1)
        new_place[rows] = torch.arange(len(rows), device=rows.device)
        parts = []
        for part in self.parts:
            places = new_place[part.places]
            kept = compact(unfinished=places >= 0)
            if len(kept):
                part.cache.keep(kept)
                parts.append(CachePart(part.cache, places[kept]))
        self._set_parts(parts)

    def trim(self) -> None:
        """Free the memory of the rows that were dropped."""
        for part in self.parts:
            part.cache.trim()


def parts_of(cache: Cache) -> Sequence[CachePart[Cache]]:
    """The parts of a joined cache. Any other is its own one part."""
    if isinstance(cache, JoinedCache):
        return cache.parts
    positions = cache.positions
    return [CachePart(cache, torch.arange(len(positions), device=positions.device))]


def join(older: Cache, newer: Cache) -> JoinedCache:
    """The live rows of `older`, followed by those of `newer`."""
    after_older = [CachePart(part.cache, part.places + len(older.positions)) for part in parts_of(newer)]
    return JoinedCache([*parts_of(older), *after_older])

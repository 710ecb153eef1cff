"""The attention layout of a decoding step, in which every row has one new token.

The linear layers see all the rows at once. Attention goes cohort by cohort, so a new row reads no old row's columns.

Shapes: N rows, H query heads, G key/value heads, D head size.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rlhf_core.kernels.attention import Attention
from rlhf_core.kernels.histories import History, end_to_end
from rlhf_core.kernels.kv_cache import KVCache, View, compact, merged
from rlhf_core.kernels.packing import Tokens, to_device
from rlhf_core.kernels.shared_cache import SharedCache

ROOM = 64  # a full cache grows by this many columns, so that memory follows the answers' real lengths


@dataclass
class Cohort:
    """Rows that began together."""

    own: KVCache  # each row's answer, after whatever of its prompt is not shared
    shared: Sequence[SharedCache]
    positions: Tensor  # [N]: of each row's next token within its sequence
    prompts: SharedCache | None = None  # that one of `shared` which holds prompts, and not openings
    views: dict[int | None, list[View]] = field(default_factory=dict)  # this step's, for each sliding window

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Store each row's new key and value, and return its attention output [N, G, H / G, D]."""
        self.own.append(layer, key, value)
        window = attention.window
        if window not in self.views:
            shared_views = [cache.view(self.positions, window, query.shape[2]) for cache in self.shared]
            self.views[window] = [self.own.view(self.positions, window), *shared_views]
        caches: list[KVCache | SharedCache] = [self.own, *self.shared]
        seen = zip(caches, self.views[window], strict=True)
        return merged([cache.attend(layer, query, view, attention) for cache, view in seen])

    def advance(self) -> None:
        self.own.advance()
        self.positions += 1
        self.views.clear()

    def history(self, row: int, tokens: Tokens) -> History:
        """A copy of what is cached for a row that has read these tokens, and may have read junk after them."""
        runs = [(self.prompts.runs, self.prompts.run_of(row))] if self.prompts else []
        runs.append((self.own, row))
        first_cache, first_row = runs[0]
        start = int(first_cache.starts[first_row] - first_cache.origins[first_row])
        parts = [cache.run(index) for cache, index in runs if cache.layers]
        return History(tokens, start, end_to_end(parts)).cut_to(len(tokens))

    def keep(self, rows: np.ndarray) -> None:
        """Go on with only these rows, in this order."""
        if np.array_equal(rows, np.arange(len(self.own))):
            return
        self.own.keep(rows)
        for cache in self.shared:
            cache.keep(rows)
        self.positions = self.positions[to_device(rows, self.positions.device)]


@dataclass
class BatchCache:
    """The caches of all the rows that are being decoded, one cohort after another."""

    cohorts: list[Cohort]

    @property
    def positions(self) -> Tensor:
        """[N]: the position of each row's next token within its sequence."""
        return torch.cat([cohort.positions for cohort in self.cohorts])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """Store each row's new key and value, and return its attention output [N, 1, H, D]."""
        rows, query_heads, _, head_size = query.shape
        query = query.reshape(rows, key.shape[1], -1, head_size).to(value.dtype)
        if len(self.cohorts) == 1:
            output = self.cohorts[0].attend(layer, query, key, value, attention)
        else:
            output = torch.cat(
                [cohort.attend(layer, query[at], key[at], value[at], attention) for cohort, at in self._places()]
            )
        return output.reshape(rows, 1, query_heads, -1)

    def advance(self) -> None:
        """Move on by a token, once every layer has attended."""
        for cohort in self.cohorts:
            cohort.advance()

    def make_room(self) -> None:
        """Grow each cache that has no column for the next token."""
        for cohort in self.cohorts:
            if cohort.own.column == cohort.own.width:
                cohort.own.resize(ROOM)

    def compact(self, is_kept: np.ndarray) -> np.ndarray:
        """The indices of the rows to keep, in the order for which `keep` copies least."""
        return np.concatenate([at.start + compact(is_kept[at]) for _, at in self._places()])

    def keep(self, rows: np.ndarray) -> None:
        """Go on with only these rows, in this order. Those of an older cohort must come first."""
        kept = [(cohort, rows[(at.start <= rows) & (rows < at.stop)] - at.start) for cohort, at in self._places()]
        self.cohorts = []
        for cohort, its_rows in kept:
            if len(its_rows):
                cohort.keep(its_rows)
                self.cohorts.append(cohort)

    def history(self, row: int, tokens: Tokens) -> History:
        """See `Cohort.history`."""
        return next(cohort.history(row - at.start, tokens) for cohort, at in self._places() if row < at.stop)

    def trim(self) -> None:
        """Free the memory of the rows that were dropped."""
        for cohort in self.cohorts:
            cohort.own.resize(room=1)
            for cache in cohort.shared:
                cache.runs.resize(room=0)

    def _places(self) -> Iterator[tuple[Cohort, slice]]:
        """Each cohort, and where its rows stand in the batch."""
        start = 0
        for cohort in self.cohorts:
            yield cohort, slice(start, start + len(cohort.own))
            start += len(cohort.own)

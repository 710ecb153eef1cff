"""Attention to tokens that are cached once for several rows: a prompt for its answers, or a system message for all.

Decoding is bound by reading the cache, and most of that is prompts. Here the rows that share a run of tokens attend to
it together, so it is held once and read once.

Shapes: N rows, S shared runs, R the most rows of any run, G key/value heads, Q query heads for each, D head size.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rlhf_core.kernels.attention import Attention
from rlhf_core.kernels.kv_cache import Attended, KVCache, View, compact
from rlhf_core.kernels.packing import Tokens, to_device


class SharedCache:
    """A filled cache of distinct runs of tokens, and the run that each row reads."""

    def __init__(self, runs: KVCache, run_of_row: Sequence[int]) -> None:
        self.runs = runs
        self._group_rows(np.array(run_of_row))

    def _group_rows(self, run_of_row: np.ndarray) -> None:
        """Lay the rows out in a grid [S, R], with a line for each run. Row 0 fills its empty cells."""
        rows = np.arange(len(run_of_row))
        rows_so_far = (run_of_row[:, None] == np.arange(len(self.runs))).cumsum(0)
        cell_of_row = rows_so_far[rows, run_of_row] - 1
        grid = np.zeros((len(self.runs), rows_so_far.max()), np.int64)
        grid[run_of_row, cell_of_row] = rows
        device = self.runs.starts.device
        self._run_of_row = run_of_row
        self._grid = to_device(grid, device)
        self._runs, self._cells = to_device(np.stack([run_of_row, cell_of_row]), device)

    def run_of(self, row: int) -> int:
        return int(self._run_of_row[row])

    def keep(self, rows: np.ndarray) -> None:
        """Go on with only these rows, in this order, and drop the runs that none of them reads."""
        run_of_row = self._run_of_row[rows]
        kept = compact(np.bincount(run_of_row, minlength=len(self.runs)) > 0)
        new_number = np.zeros(len(self.runs), np.int64)
        new_number[kept] = np.arange(len(kept))
        if len(kept) < len(self.runs):
            self.runs.keep(kept)
        self._group_rows(new_number[run_of_row])

    def view(self, positions: Tensor, window: int | None, queries: int) -> View:
        """What each row sees from its position [N], with that many `queries` for each key/value head."""
        end = self.runs.column
        if window is None and not self.runs.is_padded:
            return View(slice(end), None)
        if window is None:
            first = self.runs.starts[:, None]
        else:
            first_of_row = self.runs.first_visible(self._runs, positions, window)
            first = first_of_row[self._grid][..., None].expand(-1, -1, queries).flatten(1)
        return View(slice(end), self.runs.bias(first[:, None, :, None], end)[..., :end])

    def attend(self, layer: int, query: Tensor, view: View, attention: Attention) -> Attended:
        """Each row's attention to its run, from its queries [N, G, Q, D]."""
        by_run = query[self._grid].transpose(1, 2).flatten(2, 3)  # [S, G, R * Q, D]
        attended = self.runs.attend(layer, by_run, view, attention)
        cells_and_queries = (self._grid.shape[1], query.shape[2])
        return Attended(*(part.unflatten(2, cells_and_queries)[self._runs, :, self._cells] for part in attended))


def is_worth_sharing(prompts: Sequence[Tokens]) -> bool:
    """Whether prompts have two rows or more on average, and are answered evenly enough to fill half the grid."""
    sizes = Counter(prompts).values()
    return len(prompts) >= 2 * len(sizes) and 2 * len(prompts) >= len(sizes) * max(sizes)

"""The processes that work on a stage together, and the ways in which they exchange results.

Each runs the same code on the same batch, computes its share of the rows, and then gets the others'. So whatever is
worked out from a batch, such as whitening, KL control and stopping, is global with no further care. Every process
must make the same calls here, in the same order, even when its share is empty.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from rlhf_core.runtime.atomic import atomic_path

T = TypeVar("T")
BUCKET = 2**23  # elements in one all-reduce


@dataclass(frozen=True)
class Group:
    """A group of `size` processes, as seen by the one numbered `rank`."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the first process, which alone writes files and reports."""
        return self.rank == 0

    def shares(self, sizes: Sequence[float]) -> list[slice]:
        """Divide items of these sizes into one run for each process, all of about the same total size."""
        midpoints = np.cumsum(sizes) - np.array(sizes) / 2
        even_cuts = sum(sizes) * np.arange(1, self.size) / self.size
        cuts = np.searchsorted(midpoints, even_cuts).tolist()
        return [slice(start, stop) for start, stop in pairwise([0, *cuts, len(sizes)])]

    def work_on_share(self, sizes: Sequence[float], work: Callable[[slice], list[T]]) -> list[T]:
        """Run `work` on this process's share of the items. `join` then gives every process all the results."""
        share = self.shares(sizes)[self.rank]
        return work(share) if share.stop > share.start else []

    def join(self, results: list[T]) -> list[T]:
        """All processes' results, by rank. They are pickled, and must not be on a GPU."""
        return list(chain.from_iterable(self._gather(results)))

    def total(self, values: Mapping[str, float]) -> dict[str, float]:
        """The sum of each named value over all processes."""
        totals: Counter[str] = Counter()
        for rank_values in self._gather(values):
            totals.update(rank_values)
        return dict(totals)

    def broadcast(self, value: T) -> T:
        """Return the first process's `value` in every process. None returns before all have called."""
        return self._gather(value if self.is_main else None)[0]

    def from_first(self, work: Callable[[], T]) -> T:
        """Do the work in the first process alone, and return its result in all."""
        return self._gather(work() if self.is_main else None)[0]

    def barrier(self) -> None:
        """Wait until all processes have come this far."""
        self._gather(None)

    @contextmanager
    def atomic_folder(self, target: Path) -> Iterator[Path]:
        """Yield a folder in which all processes may write. It becomes `target` once all have finished."""
        with atomic_path(target) if self.is_main else nullcontext() as draft:
            if draft:
                draft.mkdir()
            yield Path(self.broadcast(str(draft)))
            self.barrier()
        self.barrier()

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor, in place, by its sum over all processes."""
        if self.size == 1:
            return
        for bucket in _buckets(tensors):
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            distributed.all_reduce(flat)
            sums = flat.split([tensor.numel() for tensor in bucket])
            for tensor, summed in zip(bucket, sums, strict=True):
                tensor.copy_(summed.view_as(tensor))

    def _gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of tensors with about `BUCKET` elements in all, so that small tensors travel together."""
    bucket: list[Tensor] = []
    elements = 0
    for tensor in tensors:
        bucket.append(tensor)
        elements += tensor.numel()
        if elements >= BUCKET:
            yield bucket
            bucket = []
            elements = 0
    if bucket:
        yield bucket


ALONE = Group()

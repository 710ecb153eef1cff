"""The processes that work on a stage together.

Each runs the same code on the same batch, computes its share of the rows, and then gets the others'. So whatever is
worked out from a batch, such as whitening, KL control and stopping, is global with no further care. Every process
must make the same calls here, in the same order, even when its share is empty.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

T = TypeVar("T")
BUCKET = 2**23  # elements in one all-reduce


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Only the first process writes and reports."""
        return self.rank == 0

    def shares(self, sizes: Sequence[float]) -> list[slice]:
        """For each process, consecutive items of about the same total size."""
        middles = np.cumsum(sizes) - np.array(sizes) / 2
        cuts = np.searchsorted(middles, sum(sizes) * np.arange(1, self.size) / self.size).tolist()
        return [slice(*ends) for ends in pairwise([0, *cuts, len(sizes)])]

    def divide(self, sizes: Sequence[float], work: Callable[[slice], list[T]]) -> list[T]:
        """`work` on all the items. Its results must not be on a GPU."""
        own = self.shares(sizes)[self.rank]
        return list(chain(*self._gather(work(own) if own.stop > own.start else [])))

    def total(self, values: Mapping[str, float]) -> dict[str, float]:
        totals: Counter[str] = Counter()
        for own in self._gather(values):
            totals.update(own)
        return dict(totals)

    def agree(self, value: T) -> T:
        """The first process's."""
        return self._gather(value if self.leads else None)[0]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Make each the sum of all the processes'. Small ones travel together."""
        start = used = 0
        for end, tensor in enumerate(tensors if self.size > 1 else (), 1):
            if (used := used + tensor.numel()) >= BUCKET or end == len(tensors):
                distributed.all_reduce(flat := torch.cat([own.flatten() for own in tensors[start:end]]))
                for own, part in zip(
                    tensors[start:end], flat.split([t.numel() for t in tensors[start:end]]), strict=True
                ):
                    own.copy_(part.view_as(own))
                start, used = end, 0

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values


ALONE = Group()

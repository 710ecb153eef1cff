"""Stands in for SGLang's compiled kernels, which it imports by name. On a CPU it calls only the one defined here."""

import numpy as np
import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)


@torch.library.custom_op("sgl_kernel::murmur_hash32_cpu", mutates_args=())
def random_numbers(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """For seeded sampling: 32 random bits for each row and column, which follow from the row's seed and position."""
    rows = []
    for seed, position in zip(seeds.tolist(), positions.tolist(), strict=True):
        rows.append(np.random.default_rng([seed, position]).integers(2**32, size=len(columns), dtype=np.uint32))
    return torch.from_numpy(np.stack(rows))

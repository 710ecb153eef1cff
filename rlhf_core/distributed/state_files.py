"""Saving and loading the state of training through `torch.distributed.checkpoint`.

Each process writes and reads only its own slices, and a state can be read by another number of processes than wrote
it. The files are safetensors, since the default format is a pickle, which can run code.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_core.distributed.group import Group
from rlhf_core.distributed.sharding import is_slice

FILE_BYTES = 2**28  # a file is put together in memory before it is written


def save_state(state: Mapping[str, Tensor], folder: Path, group: Group) -> None:
    """Write tensors, which may be sharded, into a folder. All processes call this together."""
    from torch.distributed import checkpoint

    ends = accumulate(tensor.numel() * tensor.element_size() for tensor in state.values())
    file_numbers = {key: 1 + end // FILE_BYTES for key, end in zip(state, ends, strict=True)}
    writer = checkpoint.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    with _plain_errors():
        checkpoint.save(dict(state), storage_writer=writer, no_dist=group.size == 1)


def load_state(folder: Path, present: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Read what `save_state` wrote, sharded like the `present` state, whose weights it overwrites in place.

    Keys have the form `ROLE/INDEX/NAME`, and a tensor with the shape of `ROLE/INDEX/weight` is sharded like it.
    """
    from torch.distributed import checkpoint

    reader = checkpoint.HuggingFaceStorageReader(str(folder))
    stored_tensors: dict[str, Any] = reader.read_metadata().state_dict_metadata
    state = {}
    for key, stored in stored_tensors.items():
        prefix, _, name = key.rpartition("/")
        weight = present.get(f"{prefix}/weight")
        if weight is not None and name == "weight":
            state[key] = weight
        elif weight is not None and is_slice(weight) and weight.shape == stored.size:
            state[key] = torch.empty_like(weight)
        else:
            state[key] = torch.empty(stored.size, dtype=stored.properties.dtype)
    with _plain_errors():
        checkpoint.load(state, storage_reader=reader, no_dist=True)
    return state


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Raise the error itself, such as a full disk, which torch wraps in one that is no `Exception`."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as wrapper:
        cause, _ = next(iter(wrapper.failures.values()))
        raise cause from None

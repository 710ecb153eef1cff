"""Saving a whole model as a Hugging Face folder, in the type in which its base was stored."""

import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rlhf_core.distributed.group import Group
from rlhf_core.distributed.sharding import whole
from rlhf_core.models.adapters import merged_weights
from rlhf_core.models.settings import StoredType
from rlhf_core.models.storage.loading import quietly

LARGEST_FILE = "2GB"  # each goes to a tracking server in one request, which is repeated whole if it fails
NOISE_PERIOD = 1_000_003  # rounding repeats this many random numbers. It is a prime, so no two rows get the same


def type_to_store(model: Any, stored_type: StoredType) -> torch.dtype:
    """The type that the setting stands for. Loading has put the base's in the model's configuration."""
    return (model.config.dtype if stored_type == "base" else None) or torch.float32


@quietly()
def save_weights(model: Any, folder: Path, group: Group, dtype: torch.dtype, computed_in: torch.dtype) -> None:
    """Save a plain model, with adapters merged and shards gathered. All processes call this, and the first writes.

    `computed_in` is the type of the products in training. If that is `dtype`, the model has been running on its weights
    rounded to the nearest, and is saved so. Otherwise that would undo small changes, so rounding is unbiased.
    """
    weights: dict[str, Tensor] = {}
    by_identity: dict[int, Tensor] = {}  # tied weights must stay one tensor, to be stored once
    for name, weight, update in merged_weights(model):
        if id(weight) not in by_identity:
            tensor = whole(weight)
            if not group.is_main:
                tensor = torch.empty(0)
            elif update is not None:
                tensor = round_without_bias(tensor.to(update) + update, dtype, name)
            elif tensor.is_floating_point():
                tensor = tensor.to(dtype) if computed_in == dtype else round_without_bias(tensor, dtype, name)
            by_identity[id(weight)] = tensor.cpu()
        weights[name] = by_identity[id(weight)]
    if group.is_main:
        base_type = model.config.dtype
        model.save_pretrained(folder, state_dict=weights, max_shard_size=LARGEST_FILE)
        model.config.dtype = base_type  # transformers has noted the type in memory
        save_config(model, folder, dtype)


def save_config(model: Any, folder: Path, dtype: torch.dtype) -> None:
    """Save the configuration of a model whose weights are stored in `dtype`."""
    base_type = model.config.dtype
    model.config.architectures = [type(model).__name__.removeprefix("FSDP")]
    model.config.dtype = dtype
    model.config.save_pretrained(folder)
    model.config.dtype = base_type


def round_without_bias(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Round fp32 to bf16 up or down at random, with the odds that keep its expected value. Other types round plainly.

    bf16 is the upper half of fp32's bits, so this adds noise to the lower half and drops it. A number that bf16 can
    hold is unchanged. The noise follows from `name`, so the same weights always give the same result.
    """
    if (weight.dtype, dtype) != (torch.float32, torch.bfloat16):
        return weight.to(dtype)
    seeded = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randint(2**16, (min(weight.numel(), NOISE_PERIOD),), generator=seeded, dtype=torch.int32)
    noise = noise.to(weight.device)
    bits = weight.flatten().view(torch.int32).clone()
    for run in bits.split(NOISE_PERIOD):
        run += noise[: len(run)]
    return bits.bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16).view(weight.shape)

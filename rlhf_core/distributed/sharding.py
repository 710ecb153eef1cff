"""Sharding with FSDP2: each process holds a slice of every matrix in a model's blocks.

The norms, the embeddings and the output layer stay whole, since the fused kernels read them outside any forward pass.
torch's distributed tensors take a second to import, so they are imported only once something is sharded.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from rlhf_core.distributed.placement import block_matrices, placed_type
from rlhf_core.kernels.blocks import blocks_of, text_layers
from rlhf_core.kernels.precision import Precision

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")
_NO_BLOCK = -1


def shard(model: nn.Module, precision: Precision) -> None:
    """Divide the blocks' matrices among the processes, in place, unless that is done. Each reads only its slice."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    layers = text_layers(model)
    if hasattr(layers, "unshard"):
        return
    matrices = block_matrices(layers)
    # Slices are gathered in the compute type, to which autocast would round them anyway.
    types = MixedPrecisionPolicy(param_dtype=precision.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    options: dict[str, Any] = {
        "mesh": _mesh(precision.device.type),
        "mp_policy": types,
        "ignored_params": set(layers.parameters()) - matrices,
    }
    for block in blocks_of(layers):
        weights = {name: weight for name, weight in block.named_parameters() if weight in matrices}
        # FSDP would move each whole weight to the device, so it is shown weights that have no memory.
        placeholders = {name: weight.to("meta", placed_type(weight)) for name, weight in weights.items()}
        block.load_state_dict(placeholders, strict=False, assign=True)
        fully_shard(block, reshard_after_forward=True, **options)
        slices = {name: _read_slice(weight, block.get_parameter(name), precision) for name, weight in weights.items()}
        block.load_state_dict(slices, strict=False, assign=True)
    fully_shard(layers, **options)


@cache
def _mesh(device_type: str) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, (distributed.get_world_size(),))


def _read_slice(weight: Tensor, parameter: Any, precision: Precision) -> Tensor:
    """A sharded tensor like `parameter`, with this process's rows of the whole `weight`."""
    rows = part_like(weight.detach(), parameter).to(precision.device, parameter.dtype, copy=True)
    return sharded_like(rows.contiguous(), parameter)


def is_slice(tensor: Tensor) -> bool:
    """Whether the tensor is sharded (a `DTensor`), so that this process holds only a slice of it."""
    return hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds, detached but on the same memory. Unsharded, that is all of it."""
    if is_slice(tensor):
        return tensor.detach().to_local()
    return tensor.detach()


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded, detached. All processes must call this together."""
    return tensor.detach().full_tensor() if is_slice(tensor) else tensor.detach()


def sharded_like(part: Tensor, parameter: Any) -> Tensor:
    """Mark a plain tensor, such as Adam's moment, as this process's slice of one that is sharded like `parameter`."""
    if not is_slice(parameter) or part.dim() == 0:
        return part
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(
        part, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def part_like(tensor: Tensor, parameter: Any) -> Tensor:
    """This process's part of a tensor, whole or sharded, that goes with `parameter`. A scalar is never sliced."""
    if is_slice(tensor) or not is_slice(parameter) or tensor.dim() == 0:
        return local(tensor)
    mesh = parameter.device_mesh
    rows = -(-len(tensor) // mesh.size())  # FSDP rounds up, so the last slices may be short or empty
    start = rows * mesh.get_local_rank()
    return tensor[start : start + rows]


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Give every process all the blocks, in the compute type, to run without gradient as often as it needs."""
    with _without_fsdp_hooks(model) as blocks, ExitStack() as stack:
        for block in blocks:
            block.unshard()
            stack.callback(block.reshard)
        yield


@contextmanager
def gathered_block_by_block(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Let every process run the model without gradient as often as it needs, holding one whole block at a time.

    Gathering a block takes all the processes. So one that has finished goes on serving the others, until none is left.
    """

    def gather(index: int, block: Any, inputs: Any) -> None:
        _block_in_demand(index, device)
        block.unshard()

    def release(block: Any, inputs: Any, output: Any) -> None:
        block.reshard()

    with _without_fsdp_hooks(model) as blocks:
        for index, block in enumerate(blocks):
            block.register_forward_pre_hook(partial(gather, index))
            block.register_forward_hook(release)
        yield
        while (index := _block_in_demand(_NO_BLOCK, device)) != _NO_BLOCK:
            blocks[index].unshard()
            blocks[index].reshard()


def _block_in_demand(index: int, device: torch.device) -> int:
    """Say which block this process needs next, and learn which one any does. Those at work all need the same."""
    demand = torch.tensor(index, device=device)
    distributed.all_reduce(demand, distributed.ReduceOp.MAX)
    return int(demand)


@contextmanager
def _without_fsdp_hooks(model: nn.Module) -> Iterator[list[Any]]:
    """Switch off the hooks by which FSDP gathers weights. Yields the blocks, whose new hooks end with the context."""
    layers = text_layers(model)
    blocks = list(blocks_of(layers))
    with ExitStack() as stack:
        for module in [layers, *blocks]:
            for table in _HOOK_TABLES:
                stack.callback(setattr, module, table, getattr(module, table))
                setattr(module, table, OrderedDict())
        yield blocks

"""Sharding with FSDP2: each process holds a slice of every block's weights, gradients and optimiser state.

The embeddings and the output layer stay whole, since the fused head reads their weight outside any forward pass.
torch's distributed tensors take a second to import, so they are imported only once something is sharded.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from rlhf_core.kernels.blocks import blocks_of

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks")


def shard(layers: nn.Module, device_type: str, processes: int) -> None:
    """Divide the weights of the model's blocks among the processes, in place."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device_type, (processes,))
    blocks = blocks_of(layers)
    outside_blocks = set(layers.parameters()) - set(blocks.parameters())
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(layers, mesh=mesh, ignored_params=outside_blocks)
    assert all(map(is_slice, blocks.parameters()))


def is_slice(tensor: Tensor) -> bool:
    """Whether the tensor is sharded (a `DTensor`), so that this process holds only a slice of it."""
    return hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds, detached but on the same memory. Unsharded, that is all of it."""
    if is_slice(tensor):
        return tensor.detach().to_local()
    return tensor.detach()


def whole(tensor: Any) -> Tensor:
    """All of a tensor that may be sharded. All processes must call this together.

    The slices are gathered in the host's memory, since a whole model may not fit the device's.
    """
    if is_slice(tensor):
        return tensor.full_tensor().cpu()
    return tensor


def whole_like(part: Tensor, parameter: Any) -> Tensor:
    """Gather a plain tensor that is sliced as `parameter` is, such as Adam's moment. A scalar is never sliced."""
    if not is_slice(parameter) or part.dim() == 0:
        return part
    from torch.distributed.tensor import DTensor

    sharded = DTensor.from_local(
        part, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )
    return whole(sharded)


def part_like(tensor: Tensor, parameter: Any) -> Tensor:
    """This process's slice of a whole tensor, cut as `parameter` is. It undoes `whole_like`."""
    if not is_slice(parameter) or tensor.dim() == 0:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None))


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Give every process the model's whole weights inside the block.

    FSDP's hooks are off meanwhile. The processes then exchange nothing, so each can run the model as often as it needs.
    """
    sharded_modules: list[Any] = [module for module in model.modules() if hasattr(module, "unshard")]
    with ExitStack() as stack:
        for module in sharded_modules:
            module.unshard()
            stack.callback(module.reshard)
            for table in _HOOK_TABLES:
                stack.callback(setattr, module, table, getattr(module, table))
                setattr(module, table, OrderedDict())
        yield

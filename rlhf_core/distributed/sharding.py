"""FSDP2: each process holds a slice of every block's weights, gradients and optimiser state.

The embeddings and the output layer stay whole, since the fused head reads their weight outside any forward pass.
torch's distributed tensors take a second to import, so they are imported only once something is sharded.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from rlhf_core.kernels.blocks import blocks_of

_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


def shard(layers: nn.Module, device: str, processes: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, blocks = init_device_mesh(device, (processes,)), blocks_of(layers)
    outside = set(layers.parameters()) - set(blocks.parameters())
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    fully_shard(layers, mesh=mesh, ignored_params=outside)
    assert all(map(is_slice, blocks.parameters()))


def is_slice(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")


def local(tensor: Any) -> Tensor:
    """This process's part, on the same memory."""
    return tensor.detach().to_local() if is_slice(tensor) else tensor.detach()


def whole(tensor: Any) -> Tensor:
    """For all processes to call together. Gathered in the host's memory, since a model may not fit the device's."""
    return tensor.full_tensor().cpu() if is_slice(tensor) else tensor


def whole_like(part: Tensor, parameter: Any) -> Tensor:
    """`whole`, for a plain tensor that is cut as the parameter is."""
    if not (is_slice(parameter) and part.dim()):
        return part
    from torch.distributed.tensor import DTensor

    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return whole(DTensor.from_local(part, parameter.device_mesh, parameter.placements, **layout))


def part_like(tensor: Tensor, parameter: Any) -> Tensor:
    if not (is_slice(parameter) and tensor.dim()):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return local(distribute_tensor(tensor, parameter.device_mesh, parameter.placements, src_data_rank=None))


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """The whole weights on every process, and no word between them, so that each can run as often as it needs."""
    with ExitStack() as stack:
        module: Any
        for module in model.modules():
            if hasattr(module, "unshard"):
                module.unshard()
                stack.callback(module.reshard)
                stack.callback(vars(module).update, {name: getattr(module, name) for name in _HOOKS})
                vars(module).update({name: OrderedDict() for name in _HOOKS})
        yield

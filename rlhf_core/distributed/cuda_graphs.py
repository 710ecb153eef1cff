"""Repeating one step of work, as a CUDA graph where possible.

A decoding step is hundreds of small kernels, and launching them from Python takes longer than running them. A CUDA
graph records the kernels once, and then launches them all with one call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FREE_SHARE_TO_RECORD = 0.15  # of the device's memory


def can_be_recorded(step: Callable[[], object]) -> bool:
    """Run `step`, and say whether it kept to the device. A graph cannot hold work that waits for the host."""
    with _HostWatch() as watch:
        step()
    return not watch.host_was_needed


class _HostWatch(TorchDispatchMode):
    """Notes whether any operation needs the host."""

    host_was_needed = False

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        self.host_was_needed |= _needs_host(operation, tensors)
        return result


def _needs_host(operation: Any, tensors: list[Tensor]) -> bool:
    """Whether the operation copies between devices, reads a value, or has a shape that depends on values."""
    aten = torch.ops.aten
    is_copy = operation.overloadpacket in (aten._to_copy, aten.copy_)
    devices = {tensor.device for tensor in tensors if tensor.ndim or is_copy}  # a kernel can take a scalar as it is
    if len(devices) > 1:
        return True
    if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(tensor.dtype == torch.bool for tensor in tensors)
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


@contextmanager
def repeating(step: Callable[[], None], device: torch.device, *, capture: bool) -> Iterator[Callable[[], None]]:
    """Run `step` once, and give a function that runs it again.

    With `capture`, a GPU records the step and replays that. The step must then use the same shapes and addresses each
    time, and never read a tensor's value on the host.
    """
    if not capture or device.type != "cuda":
        step()
        yield step
        return
    graph = torch.cuda.CUDAGraph()
    try:
        _run_and_record(step, graph, device)
        yield graph.replay
        torch.cuda.current_stream().synchronize()
    finally:
        # Freeing a graph also frees cuBLAS's workspace for its stream, so it must go before the next is recorded.
        graph.reset()


def _run_and_record(step: Callable[[], None], graph: torch.cuda.CUDAGraph, device: torch.device) -> None:
    """Run `step` once, and then record it. Recording runs nothing."""
    stream, keeper = _stream_and_keeper(torch.cuda.current_device())
    main_stream = torch.cuda.current_stream()
    stream.wait_stream(main_stream)
    with torch.cuda.stream(stream):
        step()  # libraries set themselves up on a stream's first use, which cannot be recorded
        free, total = torch.cuda.mem_get_info(device)
        if free < FREE_SHARE_TO_RECORD * total:  # while recording, the allocator cannot take back what it has cached
            torch.cuda.empty_cache()
        graph.capture_begin(pool=keeper.pool(), capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    main_stream.wait_stream(stream)


@cache
def _stream_and_keeper(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream on which graphs are recorded, and a graph that is never replayed.

    That one keeps open the pool of memory which the others use in turn. torch refuses a pool whose last graph is gone.
    So the pool, which holds the temporaries of one step, stays reserved until the process ends.
    """
    stream = torch.cuda.Stream(device)
    keeper = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        keeper.capture_begin(capture_error_mode="thread_local")
        torch.ones(1, device=device)
        keeper.capture_end()
    return stream, keeper

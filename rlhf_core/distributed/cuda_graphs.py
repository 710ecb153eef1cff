"""Repeating one step of work, as a CUDA graph where possible.

A decoding step is hundreds of small kernels, and launching them from Python takes longer than running them. A CUDA
graph records the kernels once, and then launches them all with one call.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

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


class StepRepeater:
    """Repeats steps on one device. Its CUDA graphs, one after another, share their memory until it is closed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool: torch.cuda.MemPool | None = None

    def close(self) -> None:
        self._pool = None

    @contextmanager
    def repeating(self, step: Callable[[], None], *, capture: bool) -> Iterator[Callable[[], None]]:
        """Run `step` once, and give a function that runs it again.

        With `capture`, a GPU records the step and replays that. The step must then use the same shapes and addresses
        each time, and never read a tensor's value on the host.
        """
        if not capture or self._device.type != "cuda":
            step()
            yield step
            return
        graph = torch.cuda.CUDAGraph()
        try:
            self._run_and_record(step, graph)
            yield graph.replay
            torch.cuda.current_stream().synchronize()
        finally:
            # Freeing a graph also frees cuBLAS's workspace for its stream, so it must go before the next is recorded.
            graph.reset()

    def _run_and_record(self, step: Callable[[], None], graph: torch.cuda.CUDAGraph) -> None:
        """Run `step` once, and then record it. Recording runs nothing."""
        free, total = torch.cuda.mem_get_info(self._device)
        if free < FREE_SHARE_TO_RECORD * total:  # while recording, the allocator cannot take back what it has cached
            torch.cuda.empty_cache()
        self._pool = self._pool or torch.cuda.MemPool()
        capture_stream = _capture_stream(self._device)
        main_stream = torch.cuda.current_stream()
        capture_stream.wait_stream(main_stream)
        with torch.cuda.stream(capture_stream):
            step()  # libraries set themselves up on a stream's first use, which cannot be recorded
            graph.capture_begin(pool=cast(Any, self._pool.id), capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        main_stream.wait_stream(capture_stream)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

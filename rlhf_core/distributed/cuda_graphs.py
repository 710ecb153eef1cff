"""Repeating one step of work, as a CUDA graph where possible.

A decoding step is hundreds of small kernels, and launching them from Python takes longer than running them. A CUDA
graph records the kernels once, and then launches them all with one call.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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
    if operation.overloadpacket is aten._grouped_mm:
        return True  # on many GPUs it reads the groups' sizes
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


class StepRepeater:
    """Repeats steps on one device, and hands each CUDA graph's memory on to the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_graph: torch.cuda.CUDAGraph | None = None

    def repeat(self, step: Callable[[], None], *, capture: bool) -> Iterator[None]:
        """An endless iterator, on which each `next` runs `step` once.

        With `capture`, a GPU records the step and replays that. The step must then use the same shapes and addresses
        each time, and never read a tensor's value on the host.
        """
        if capture and self._device.type == "cuda":
            graph = self._run_and_record(step)
            yield
            step = graph.replay
        while True:
            step()
            yield

    def _run_and_record(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Run `step` once, and then record it as a graph. Recording runs nothing."""
        capture_stream = _capture_stream(self._device)
        main_stream = torch.cuda.current_stream()
        capture_stream.wait_stream(main_stream)
        with torch.cuda.stream(capture_stream):
            step()  # libraries set themselves up on a stream's first use, which cannot be recorded
            graph = torch.cuda.CUDAGraph()
            # The last graph is never replayed again. It is kept so that this one can take over its memory.
            pool = self._last_graph.pool() if self._last_graph else None
            if pool is None:  # while recording, the allocator cannot take back the blocks that it has cached
                torch.cuda.empty_cache()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        main_stream.wait_stream(capture_stream)
        self._last_graph = graph
        return graph


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

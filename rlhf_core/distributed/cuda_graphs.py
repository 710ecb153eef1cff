"""Repeating one step of work, as a CUDA graph where possible.

A decoding step is hundreds of small kernels, and launching them from Python takes longer than running them. A CUDA
graph records the kernels once, and then launches them all with one call.
"""

from collections.abc import Callable, Iterator
from functools import cache

import torch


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

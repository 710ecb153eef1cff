"""The device, and the precision that it is fast in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from rlhf_core.errors import InputError
from rlhf_core.models.blocks import recomputing
from rlhf_core.models.settings import HardwareSettings

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Hardware:
    """Trained weights are always fp32, and so are their own master copy; bf16 is applied by autocast."""

    def __init__(self, settings: HardwareSettings | None = None) -> None:
        self.settings = settings or HardwareSettings()
        self.accelerator = Accelerator(mixed_precision="no")
        if self.accelerator.num_processes > 1:
            raise InputError("Training runs in one process. Start `rlhf` directly, without a launcher.")
        self.device: torch.device = self.accelerator.device
        precision = self.settings.precision
        bf16 = has_fast_bf16(self.device) if precision == "auto" else precision == "bf16"
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.gpu = self.device.type == "cuda"
        self.fixed_shapes = self.gpu if self.settings.decoding == "auto" else self.settings.decoding == "fixed"
        self._graph: torch.cuda.CUDAGraph | None = None

    @contextmanager
    def autocast(self) -> Iterator[None]:
        # cuDNN's attention builds a plan for each new shape, and here nearly every shape is new.
        kernels = sdpa_kernel(_KERNELS) if self.gpu else nullcontext()
        with kernels, torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            yield

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """For a forward pass that may be trained through."""
        thrifty = self.settings.gradient_checkpointing and torch.is_grad_enabled()
        with self.autocast(), recomputing(model, self.autocast) if thrifty else nullcontext():
            yield

    def repeatedly(self, step: Callable[[], None], *, capture: bool) -> Iterator[None]:
        """Each `next` runs `step` once. With `capture`, a GPU records it, and replays that."""
        if not (capture and self.gpu):
            while True:
                step()
                yield
        own, main = _capture_stream(self.device), torch.cuda.current_stream()
        own.wait_stream(main)
        with torch.cuda.stream(own):
            step()  # libraries set themselves up on a stream's first use, which cannot be recorded
            graph = torch.cuda.CUDAGraph()
            # The last graph is never replayed again. It is kept so that this one can take over its memory.
            graph.capture_begin(pool=self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        main.wait_stream(own)
        self._graph = graph
        yield
        while True:
            graph.replay()
            yield

    def place(self, model: nn.Module, *, trainable: bool) -> None:
        """Move a model to the device, with dropout off.

        A frozen model keeps its projections in the compute type. That is the rounding that autocast applies,
        so a frozen copy gives the same numbers as the trainable one, in about half the memory.
        """
        model.eval().requires_grad_(trainable)
        if not trainable:
            embeddings = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
            for module in _projections(model):
                if id(module.weight) not in embeddings and min(module.weight.shape) > 64:
                    module.to(self.dtype)
        model.to(self.device)

    def project(self, linear: nn.Linear, inputs: Tensor) -> Tensor:
        """A wide linear layer, without gradient. On a CPU, oneDNN does that shape up to half again as fast as BLAS."""
        plain = type(linear) is nn.Linear and "forward" not in vars(linear) and not torch.is_grad_enabled()
        if plain and self.dtype == torch.float32 and self.device.type == "cpu" and torch.backends.mkldnn.is_available():
            return _packed_linear(linear.weight, linear.bias, inputs)
        with self.autocast():
            return linear(inputs)

    def micro_batches(self, sizes: Sequence[int]) -> Iterator[slice]:
        """Consecutive items, as many as fit the token budget and at least one."""
        start = used = 0
        for index, size in enumerate(sizes):
            if used and used + size > self.settings.micro_batch_tokens:
                yield slice(start, index)
                start, used = index, 0
            used += size
        if sizes:
            yield slice(start, len(sizes))

    @contextmanager
    def prepared_for_decoding(self, model: nn.Module, rows: int) -> Iterator[None]:
        """Convert the weights once for the many thin products of decoding: to bf16 and, on a CPU, to its layout.

        With few rows, converting them at each call costs as much as the product.
        """
        onednn = self.device.type == "cpu" and torch.backends.mkldnn.is_available()
        pack = onednn and rows > 1 and (self.dtype == torch.float32 or has_fast_bf16(self.device))
        modules = _projections(model) if pack or (self.gpu and self.dtype == torch.bfloat16) else []
        try:
            for module in modules:
                weight = (module.weight.t() if isinstance(module, Conv1D) else module.weight).detach().to(self.dtype)
                bias = None if module.bias is None else module.bias.detach().to(self.dtype)
                if pack:
                    module.forward = partial(
                        _packed_linear, torch.ops.mkldnn._reorder_linear_weight(weight, rows), bias
                    )
                else:
                    module.forward = partial(nn.functional.linear, weight=weight, bias=bias)
            yield
        finally:
            for module in modules:
                vars(module).pop("forward", None)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _projections(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module) in (nn.Linear, Conv1D)]


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, "none", [], "")

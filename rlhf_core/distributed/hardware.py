"""The device, and the precision that it is fast in."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice, repeat

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlhf_core.distributed.group import ALONE, Group
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.distributed.sharding import gathered, shard
from rlhf_core.errors import InputError
from rlhf_core.kernels import products
from rlhf_core.kernels.blocks import recomputing
from rlhf_core.kernels.buffers import Scratch, make_lookups_sparse
from rlhf_core.kernels.packing import Cost

_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Pass:
    """Items that are trained on together."""

    rows: slice
    weight: float = 1.0  # 0 for a pass that is made only to keep step with the other processes


class Hardware:
    """Trained weights are always fp32, and so are their own master copy; bf16 is applied by autocast."""

    def __init__(self, settings: HardwareSettings | None = None, group: Group = ALONE) -> None:
        self.settings = settings or HardwareSettings()
        self.group = group
        self.accelerator = Accelerator(mixed_precision="no", cpu=group.size > 1 and not uses_cuda(self.settings))
        if self.accelerator.num_processes != group.size:
            raise InputError("Start `rlhf` directly, without a launcher. It starts `hardware.processes` itself.")
        self.device = _choose_device(self.settings.device, self.accelerator.device)
        self.sharded = self.settings.strategy == "fsdp" and group.size > 1
        precision = self.settings.precision
        bf16 = has_fast_bf16(self.device) if precision == "auto" else precision == "bf16"
        self.dtype = torch.bfloat16 if bf16 else torch.float32
        self.gpu = self.device.type == "cuda"
        self.fixed_shapes = self.gpu if self.settings.decoding == "auto" else self.settings.decoding == "fixed"
        self.shares_prompts = not self.gpu if self.settings.share_prompts is None else self.settings.share_prompts
        self._onednn = self.device.type == "cpu" and torch.backends.mkldnn.is_available()
        self._scratch = Scratch()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __str__(self) -> str:
        """The device and the precision, for people to read."""
        name = self.device.type
        if self.gpu:
            name = f"{self.device} ({torch.cuda.get_device_name(self.device)})"
        elif name == "cpu":
            name = f"cpu ({torch.get_num_threads()} thread(s))"
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        if precision == "bf16" and not has_fast_bf16(self.device):
            precision += ", which it emulates slowly"
        processes = self.settings.world_size
        return f"{name}, in {precision}" + (f", in {processes} processes" if processes > 1 else "")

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
            for module in products.projections(model):
                if id(module.weight) not in embeddings and min(module.weight.shape) > 64:
                    module.to(self.dtype)
        if self._onednn and self.dtype == torch.float32 and products.convolves_faster():
            products.use_convolutions(model)
        if trainable and self.device.type == "cpu":
            make_lookups_sparse(model)
        model.to(self.device)

    def shard(self, layers: nn.Module) -> None:
        """For a trunk that is about to be trained, once it is settled which of its weights are."""
        if self.sharded:
            shard(layers, self.device.type, self.group.size)

    @contextmanager
    def at_hand(self, model: nn.Module) -> Iterator[None]:
        """For running a model without gradient, wherever its weights are kept. All processes enter it together."""
        away = self.settings.offload and not any(parameter.requires_grad for parameter in model.parameters())
        try:
            if away:
                model.to(self.device)
            with gathered(model) if self.sharded else nullcontext():
                yield
        finally:
            if away:
                model.to("cpu")

    def project(self, linear: nn.Linear, inputs: Tensor, *, fleeting: bool = False) -> Tensor:
        """A wide linear layer, without gradient. A `fleeting` result may be overwritten by the next such."""
        plain = type(linear) is nn.Linear and "forward" not in vars(linear) and not torch.is_grad_enabled()
        if plain and self._onednn:
            shape = len(inputs), linear.out_features
            out = self._scratch.matrix(*shape) if fleeting else torch.empty(shape)
            return products.wide_product(linear, inputs, out, self.dtype)
        with self.autocast():
            return linear(inputs)

    def micro_batches(self, costs: Sequence[Cost], within: slice = slice(None)) -> Iterator[slice]:
        """Consecutive items, as many as fit the token budget and at least one."""
        (start, stop, _), used = within.indices(len(costs)), 0.0
        for index in range(start, stop):
            if used and used + costs[index].following > self.settings.micro_batch_tokens:
                yield slice(start, index)
                start, used = index, 0
            used += costs[index].following if used else costs[index].alone
        if used:
            yield slice(start, stop)

    def passes(self, costs: Sequence[Cost]) -> list[Pass]:
        """This process's micro-batches. Sharded weights are gathered in each, so then all make the same number."""
        every = [list(self.micro_batches(costs, own)) for own in self.group.shares([c.following for c in costs])]
        own = [Pass(rows) for rows in every[self.group.rank]]
        if not (self.sharded and costs):
            return own
        least = min(range(len(costs)), key=lambda index: costs[index].alone)
        return list(islice(chain(own, repeat(Pass(slice(least, least + 1), 0.0))), max(map(len, every))))

    @contextmanager
    def prepared_for_decoding(self, model: nn.Module, rows: int) -> Iterator[None]:
        """Convert the weights once for the many thin products of decoding: to bf16 and, on a CPU, to its layout.

        With few rows, converting them at each call costs as much as the product.
        """
        pack = self._onednn and rows > 1 and (self.dtype == torch.float32 or has_fast_bf16(self.device))
        modules = products.projections(model) if pack or (self.gpu and self.dtype == torch.bfloat16) else []
        before = [vars(module).get("forward") for module in modules]
        try:
            for module in modules:
                module.forward = products.rearranged(module, self.dtype, rows if pack else None)
            yield
        finally:
            for module, forward in zip(modules, before, strict=True):
                vars(module).pop("forward", None)
                vars(module).update({"forward": forward} if forward else {})


def uses_cuda(settings: HardwareSettings) -> bool:
    return settings.device not in ("cpu", "mps") and torch.cuda.is_available()


def _choose_device(wanted: str, found: torch.device) -> torch.device:
    """`found` is the best that this process has."""
    device = found if wanted in ("auto", found.type) else torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if device.type == found.type else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"`hardware.device` is {wanted}, and torch sees {count} {device.type} device(s). Check the driver and "
            "the build of torch, or set `hardware.device` to auto."
        )
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)

"""The one object that tells models and training code where and how to compute.

It applies the recipe's `hardware` settings. The work is done in `devices`, `micro_batches`, `placement` and
`sharding`.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from accelerate import Accelerator
from torch import nn

from rlhf_core.distributed import placement, sharding
from rlhf_core.distributed.devices import choose_precision, describe, uses_cuda
from rlhf_core.distributed.group import ALONE, Group
from rlhf_core.distributed.micro_batches import Pass, plan_passes, split_by_budget
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import InputError
from rlhf_core.kernels.blocks import recomputing
from rlhf_core.kernels.packing import Cost
from rlhf_core.kernels.products import OutputProjector


class Hardware:
    """This process's device and precision, and its place in the group of processes that run a stage."""

    def __init__(self, settings: HardwareSettings | None = None, group: Group = ALONE) -> None:
        settings = settings or HardwareSettings()
        self.settings = settings
        self.group = group
        self.accelerator = Accelerator(mixed_precision="no", cpu=group.size > 1 and not uses_cuda(settings))
        if self.accelerator.num_processes != group.size:
            raise InputError("Only the `rlhf` command runs under a launcher. From Python, set `hardware.processes`.")

        self.precision = choose_precision(settings, self.accelerator.device)
        self.device = self.precision.device
        self.dtype = self.precision.dtype
        self.gpu = self.precision.gpu

        self.sharded = settings.strategy == "fsdp" and group.size > 1
        self.samples_whole = not self.sharded or settings.gather_to_sample  # else a block is gathered as it runs
        self.fixed_shapes = self.gpu if settings.decoding == "auto" else settings.decoding == "fixed"
        self.shares_prompts = settings.share_prompts is not False

        self.projector = OutputProjector(self.precision)  # it holds memory that all the models on the device reuse

    def __str__(self) -> str:
        """The device and the precision, for people to read."""
        return describe(self.precision, self.settings.world_size)

    def autocast(self) -> AbstractContextManager[None]:
        """A context in which products run in the compute type."""
        return self.precision.autocast()

    @contextmanager
    def running(self, model: nn.Module) -> Iterator[None]:
        """The context for a forward pass of `model`: autocast, and gradient checkpointing if that is on."""
        recompute = self.settings.gradient_checkpointing and torch.is_grad_enabled()
        checkpointing = recomputing(model, self.autocast) if recompute else nullcontext()
        with self.autocast(), checkpointing:
            yield

    def place(self, model: nn.Module, *, trainable: bool, defer: bool = False) -> None:
        """Move a model to the device with dropout off, and either freeze it or make all of it trainable.

        With `defer`, and always under `fsdp`, the blocks' matrices are left for quantising or sharding to read.
        """
        placement.place(model, self.precision, trainable=trainable, defer=defer or self.sharded)

    def shard(self, model: nn.Module) -> None:
        """Under `fsdp`, divide the model among the processes. Call it once it is settled which weights are trained."""
        if self.sharded:
            sharding.shard(model, self.precision)

    def offload(self, model: nn.Module) -> None:
        """With `hardware.offload`, send a frozen model to the host's memory, to make room for the next one."""
        if self.settings.offload and not self.sharded:
            placement.send_to_host(model)

    def inference(self, model: nn.Module, *, sampling: bool = False) -> AbstractContextManager[None]:
        """The context for running a model, which may be sharded or offloaded, without gradient.

        All processes enter it together, and exchange nothing of their own inside it.
        """
        if not self.sharded:
            return placement.fetched(model, self.device) if self.settings.offload else nullcontext()
        self.shard(model)
        if sampling and self.settings.gather_to_sample:
            return sharding.gathered(model)
        return sharding.gathered_block_by_block(model, self.device)

    def micro_batches(self, costs: Sequence[Cost]) -> Iterator[slice]:
        """Divide all the items into runs that fit `micro_batch_tokens`."""
        return split_by_budget(costs, self.settings.micro_batch_tokens)

    def passes(self, costs: Sequence[Cost]) -> list[Pass]:
        """The training passes that this process makes over its share of the items."""
        return plan_passes(costs, self.settings.micro_batch_tokens, self.group, sharded=self.sharded)

"""The machine that a recipe is sized for: this one, or one that the recipe's `hardware` describes."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings


@dataclass(frozen=True)
class Machine:
    gpu: bool
    compute_bytes: int  # of a number in the precision of the matrix products: 4, or 2 in bf16
    memory: float  # bytes of one GPU or, with none, of the host
    host_memory: float | None  # bytes beside the GPUs. None if that is not known
    description: str
    is_here: bool = True


def this_machine(hardware: Hardware) -> Machine:
    """The machine that `hardware` is on. The recipe's figures for memory take the place of the real ones."""
    settings = hardware.settings
    host_memory = settings.host_memory * 1e9 if settings.host_memory else _host_memory()
    if settings.memory:
        memory = settings.memory * 1e9
    elif hardware.gpu:
        memory = torch.cuda.get_device_properties(hardware.device).total_memory
    else:
        memory = host_memory
    return Machine(hardware.gpu, hardware.dtype.itemsize, memory, host_memory if hardware.gpu else None, str(hardware))


def described_machine(settings: HardwareSettings, *, elsewhere: bool = False) -> Machine | None:
    """The machine of settings that give a GPU's memory, if it is said to be `elsewhere` or has more GPUs than this."""
    if settings.device != "cuda" or settings.memory is None:
        return None
    if not elsewhere and settings.world_size <= torch.cuda.device_count():
        return None
    precision = "fp32" if settings.precision == "fp32" else "bf16"
    nodes = f" on each of {settings.node_count} machines" if settings.node_count > 1 else ""
    return Machine(
        gpu=True,
        compute_bytes=4 if precision == "fp32" else 2,
        memory=settings.memory * 1e9,
        host_memory=settings.host_memory * 1e9 if settings.host_memory else None,
        description=f"{settings.processes} GPU(s) of {settings.memory:g} GB{nodes}, in {precision}, as described",
        is_here=False,
    )


def _host_memory() -> float:
    """The machine's memory, or its container's if that is less."""
    memory = psutil.virtual_memory().total
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else ""
    if limit.isdigit():  # it reads "max" where there is none
        return min(memory, int(limit))
    return memory

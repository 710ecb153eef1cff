"""Choosing the device and the precision from the `hardware` settings, and naming them for people."""

import ctypes
import gc
import platform

import psutil
import torch

from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import InputError, brief
from rlhf_core.kernels.precision import Precision, has_fast_bf16

BYTES_WORTH_FREEING = 0.25e9  # looking for garbage takes up to a second, which less does not repay
_held_after_freeing = 0  # bytes, the last time


def uses_cuda(settings: HardwareSettings) -> bool:
    """Whether these settings lead to a CUDA GPU on this machine."""
    return settings.device not in ("cpu", "mps") and torch.cuda.is_available()


def choose_precision(settings: HardwareSettings, best_device: torch.device) -> Precision:
    """The device and compute type that the settings ask for. `auto` is `best_device`, in bf16 if that is fast."""
    if settings.device in ("auto", "cuda") and best_device.type == "cpu":
        _refuse_unusable_gpu()
    device = _choose_device(settings.device, best_device)
    use_bf16 = has_fast_bf16(device) if settings.precision == "auto" else settings.precision == "bf16"
    return Precision(device, torch.bfloat16 if use_bf16 else torch.float32)


def _refuse_unusable_gpu() -> None:
    """Raise InputError if the driver shows a GPU that torch cannot use. It would otherwise train on the CPU."""
    if not torch.cuda.device_count():  # it asks the driver, and so counts a GPU that CUDA cannot start
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise InputError(
            f"There is a GPU, and torch cannot use it ({brief(error)}). Update NVIDIA's driver, or install torch for "
            f"an older CUDA than its {torch.version.cuda}. To train on the CPU, set `hardware.device` to cpu."
        ) from error


def _choose_device(wanted: str, best_device: torch.device) -> torch.device:
    """The device named `wanted`, which must exist. A numbered GPU also becomes torch's current one."""
    device = best_device if wanted in ("auto", best_device.type) else torch.device(wanted)
    if device.type == "cpu":
        return torch.device("cpu")
    count = torch.accelerator.device_count() if device.type == best_device.type else 0
    if (device.index or 0) >= count:
        raise InputError(
            f"`hardware.device` is {wanted}, and torch sees {count} {device.type} device(s). Check the driver and "
            "the build of torch, or set `hardware.device` to auto."
        )
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def free_unused_memory() -> None:
    """Free the models that nothing uses any more, and hand their memory back, so that the next stage starts low.

    A model with a replaced `forward` refers to itself, and would stay. glibc keeps what has been freed, in pieces that
    the next stage mostly cannot use.
    """
    global _held_after_freeing
    growth = psutil.Process().memory_info().rss - _held_after_freeing
    if not torch.cuda.is_initialized() and growth < BYTES_WORTH_FREEING:
        return
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    _held_after_freeing = psutil.Process().memory_info().rss


def describe(precision: Precision, processes: int) -> str:
    """A phrase such as "cpu (2 thread(s)), in fp32, in 2 processes"."""
    device = precision.device
    if precision.gpu:
        parts = [f"{device} ({torch.cuda.get_device_name(device)})"]
    elif device.type == "cpu":
        parts = [f"cpu ({torch.get_num_threads()} thread(s))"]
    else:
        parts = [device.type]

    if precision.dtype != torch.bfloat16:
        parts.append("in fp32")
    elif has_fast_bf16(device):
        parts.append("in bf16")
    else:
        parts.append("in bf16, which it emulates slowly")

    if processes > 1:
        parts.append(f"in {processes} processes")
    return ", ".join(parts)

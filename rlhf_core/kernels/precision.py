"""Mixed precision: a device, and the number type of the matrix products on it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's attention is left out: it builds a plan for each new shape, and here nearly every shape is new.
_GPU_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Precision:
    """Products on `device` run in `dtype`. Trained weights stay fp32, and so are their own master copy."""

    device: torch.device
    dtype: torch.dtype

    @property
    def gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def has_onednn(self) -> bool:
        """Whether the device is a CPU and torch has oneDNN, its library of CPU kernels."""
        return self.device.type == "cpu" and torch.backends.mkldnn.is_available()

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the block's products in `dtype`."""
        attention_kernels = sdpa_kernel(_GPU_ATTENTION_KERNELS) if self.gpu else nullcontext()
        in_bf16 = self.dtype == torch.bfloat16
        with attention_kernels, torch.autocast(self.device.type, torch.bfloat16, enabled=in_bf16):
            yield


def has_fast_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 instructions. Without them torch emulates bf16, slowly."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return False

"""Making torch report two GPUs."""

import os
import sys
import threading
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import bitsandbytes  # noqa: F401 - before the patches, so that it loads its CPU library
import torch
import torch._dynamo  # it asks about devices as it is imported
from torch import Tensor, distributed
from torch.distributed import device_mesh
from torch.utils._device import DeviceContext

from tests.standin_gpu import attention
from tests.standin_gpu.graphs import CUDAGraph
from tests.standin_gpu.memory import Base, allocated, card, on_gpu, setting, state, tensors_in
from tests.standin_gpu.rules import Functions, Kernels

GPUS = 2  # they share one memory
ALWAYS_LIED_TO = ("rlhf_", "torch.utils.checkpoint")  # they look at devices from inside an operation
PROPERTIES = SimpleNamespace(
    name="Stand-in",
    total_memory=85_029_158_912,
    major=9,
    minor=0,
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
    multi_processor_count=132,
)
_kernels = torch.library.Library("aten", "IMPL")


@cache
def install():
    """Patch this process for good: this thread, every thread that starts later, and the workers that it starts."""
    _report_devices()
    _replace_torch_cuda()
    _run_contexts_on_the_cpu()
    _carry_nccl_on_gloo()
    _kernels.impl("_flash_attention_forward", attention.flash_forward, "CPU")
    _kernels.impl("_flash_attention_backward", attention.flash_backward, "CPU")
    _kernels.impl("_scaled_dot_product_efficient_attention", attention.efficient_forward, "CPU")
    _enter_modes_everywhere()
    here = Path(__file__).parent
    folders = [str(here / "for_workers"), str(here.parent.parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def _report_devices():
    """Have a tagged tensor say that it is on a GPU, except to torch's own code below the stand-in."""

    def lies(tensor):
        asked_by_product = sys._getframe(2).f_globals.get("__name__", "").startswith(ALWAYS_LIED_TO)
        return (not state.depth or asked_by_product) and on_gpu(tensor)

    Tensor.device = property(lambda t: torch.device("cuda", state.index) if lies(t) else Base.device.__get__(t))
    Tensor.is_cuda = property(lambda t: lies(t))
    Tensor.is_cpu = property(lambda t: not lies(t) and Base.is_cpu.__get__(t))
    Tensor.get_device = lambda t: state.index if lies(t) else -1

    reduce = Tensor.__reduce_ex__

    def pickled(tensor, protocol):
        if on_gpu(tensor):
            raise RuntimeError("A tensor on the GPU was pickled: the receiver would open that GPU")
        return reduce(tensor, protocol)

    Tensor.__reduce_ex__ = pickled


class _Nothing:
    """A stream or an event. Everything here runs in order anyway."""

    device = torch.device("cuda", 0)

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: self


def _replace_torch_cuda():
    def set_device(device):
        state.index = device if isinstance(device, int) else torch.device(device).index

    replacements = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "device_count": lambda: GPUS,
        "current_device": lambda: state.index,
        "set_device": set_device,
        "get_device_name": lambda device=None: PROPERTIES.name,
        "get_device_properties": lambda device=None: PROPERTIES,
        "get_device_capability": lambda device=None: card.capability,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: state.graph is not None,
        "synchronize": lambda device=None: None,
        "empty_cache": lambda: None,
        "mem_get_info": lambda device=None: (PROPERTIES.total_memory - allocated(), PROPERTIES.total_memory),
        "set_sync_debug_mode": lambda mode: setattr(card, "warns_of_waits", mode == "warn"),
        "memory_allocated": lambda device=None: allocated(),
        "get_rng_state": lambda device=0: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": lambda *args: None,
        "manual_seed_all": lambda seed: None,
        "current_stream": _Nothing,
        "Stream": _Nothing,
        "Event": _Nothing,
        "stream": lambda stream: nullcontext(),
        "device": lambda index: nullcontext(),
        "CUDAGraph": CUDAGraph,
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    torch.accelerator.device_count = lambda: GPUS
    torch.accelerator.current_stream = _Nothing
    # Only accelerate is told. torch's own callers would go on to ask C++ for streams.
    torch.accelerator.current_accelerator = lambda check_available=False: (
        torch.device("cuda") if sys._getframe(1).f_globals["__name__"].startswith("accelerate") else None
    )
    torch.backends.cuda.is_flash_attention_available = lambda: True


def _run_contexts_on_the_cpu():
    """Autocast for "cuda" becomes the CPU's, and `with torch.device("cuda")` tags what is made in it."""

    def as_cpu(function):
        def call(*args, **kwargs):
            kwargs = {key: "cpu" if isinstance(v, str) and v == "cuda" else v for key, v in kwargs.items()}
            return function(*("cpu" if isinstance(v, str) and v == "cuda" else v for v in args), **kwargs)

        return call

    torch.autocast.__init__ = as_cpu(torch.autocast.__init__)
    torch.is_autocast_enabled = as_cpu(torch.is_autocast_enabled)
    torch.get_autocast_dtype = as_cpu(torch.get_autocast_dtype)

    enter, leave = DeviceContext.__enter__, DeviceContext.__exit__
    DeviceContext.__enter__ = lambda c: setattr(state, "default", True) if c.device.type == "cuda" else enter(c)
    DeviceContext.__exit__ = lambda c, *e: setattr(state, "default", False) if c.device.type == "cuda" else leave(c, *e)


def _enter_modes_everywhere():
    run_backward = torch.autograd._engine_run_backward

    def backward(outputs, *args, **kwargs):
        with setting(depth=0, target=None, ambient=any(map(on_gpu, tensors_in(outputs)))), Functions():
            return run_backward(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = backward

    bootstrap = threading.Thread._bootstrap_inner

    def in_modes(thread):
        with Functions(), Kernels():
            bootstrap(thread)

    threading.Thread._bootstrap_inner = in_modes
    Functions().__enter__()
    Kernels().__enter__()


def _carry_nccl_on_gloo():
    """Gloo carries the data. As NCCL does, `all_reduce` refuses a tensor on the host."""
    start, all_reduce = distributed.init_process_group, distributed.all_reduce

    def checked(tensor, *args, **kwargs):
        if not on_gpu(tensor):
            raise RuntimeError("No backend type associated with device type cpu")
        return all_reduce(tensor, *args, **kwargs)

    def start_with_gloo(backend=None, *args, **kwargs):
        if backend == "nccl":
            distributed.all_reduce = checked
            device_mesh.get_backend = lambda group=None: "nccl"
        return start("gloo" if backend == "nccl" else backend, *args, **kwargs)

    distributed.init_process_group = start_with_gloo

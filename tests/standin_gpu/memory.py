"""Which tensors count as on the device, and when the host would wait for it."""

import threading
import warnings
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Base = torch._C.TensorBase  # its methods tell the truth
WAIT_WARNING = "called a synchronizing CUDA operation"  # as torch's own begins
card = SimpleNamespace(capability=(9, 0), warns_of_waits=False)
events = Counter()
_tagged = {}  # a weak reference to each storage that is on the device, by its id


class _State(threading.local):
    depth = 0  # above 0, torch's own code is running below the stand-in, and sees the truth
    ambient = False  # where a tensor goes that C++ makes from nothing
    target = None  # the explicit device of the call in progress: True, False or None
    default = False  # inside `with torch.device("cuda")`
    graph = None
    index = 0


state = _State()


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        tensor = getattr(tensor, "_local_tensor", tensor)
        if tensor.layout != torch.strided or tensor.is_meta or type(tensor).__name__ == "FakeTensor":
            return None
        return Base.untyped_storage(getattr(tensor, "elem", tensor))


def on_gpu(tensor):
    storage = storage_of(tensor)
    return storage is not None and id(storage) in _tagged


def tag(tensor):
    storage = storage_of(tensor)
    if storage is not None and id(storage) not in _tagged:
        _tagged[id(storage)] = weakref.ref(storage, partial(_tagged.pop, id(storage)))


def allocated():
    """Bytes that are alive on the device."""
    return sum(storage.nbytes() for ref in list(_tagged.values()) if (storage := ref()) is not None)


def wait_for_device(cause):
    if state.graph:
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({cause})")
    if card.warns_of_waits:
        warnings.warn(f"{WAIT_WARNING}: {cause}", stacklevel=1)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@contextmanager
def setting(**values):
    """Change this thread's `state` inside the block."""
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


@contextmanager
def unobserved():
    """Run the stand-in's own arithmetic, which is neither checked nor recorded."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        setting(depth=1),
    ):
        yield

"""CUDA graphs. A wait while recording raises, and so does a replay on memory that has been freed."""

import weakref
from collections import Counter

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tests.standin_gpu.memory import events, on_gpu, state, storage_of, tensors_in, unobserved

_graphs_in_pool = Counter()


class _Address:
    """A tensor as a graph knows it: a place in memory, which the graph does not keep alive."""

    def __init__(self, tensor):
        self.storage = weakref.ref(storage_of(tensor))
        self.dtype = tensor.dtype
        self.view = (tensor.storage_offset(), tensor.shape, tensor.stride())

    def read(self):
        storage = self.storage()
        if storage is None or (not storage.nbytes() and self.view[1].numel()):
            raise RuntimeError("A CUDA graph is replayed on memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


class CUDAGraph:
    """Replays the recorded ATen calls on the recorded addresses. No Python of the step runs again."""

    def __init__(self):
        self._calls = []
        self._pool = {}  # the storages that it made, by id
        self._saved = {}  # those that it wrote to, with what they held before
        self._workspace = None
        self._pool_handle = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert pool is None or _graphs_in_pool[pool] > 0, "torch refuses a pool whose last graph is gone"
        self._pool_handle = pool or object()
        _graphs_in_pool[self._pool_handle] += 1
        state.graph = self
        events["captures"] += 1
        self._workspace = events["workspaces freed"]

    def before(self, operation, args, kwargs):
        """Save what the call is about to overwrite, since a real recording runs nothing."""
        for position, argument in enumerate(operation._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in tensors_in(args[position] if position < len(args) else kwargs.get(argument.name)):
                    storage = storage_of(tensor)
                    if id(storage) not in self._pool and id(storage) not in self._saved:
                        with unobserved():
                            self._saved[id(storage)] = (storage, storage.clone())

    def record(self, operation, args, kwargs, result, fresh):
        self._pool |= {id(storage_of(tensor)): storage_of(tensor) for tensor in fresh}
        if not (fresh or operation._schema.is_mutable) or torch.Tag.inplace_view in operation.tags:
            return

        def address(leaf):
            if not isinstance(leaf, Tensor):
                return leaf
            return _Address(leaf) if on_gpu(leaf) else leaf.clone()  # a host scalar is baked in

        outputs = [_Address(tensor) if any(tensor is new for new in fresh) else None for tensor in tensors_in(result)]
        self._calls.append((operation, tree_map(address, (args, kwargs)), outputs))

    def capture_end(self):
        state.graph = None
        with unobserved():  # recording runs nothing
            for storage, saved in self._saved.values():
                storage.copy_(saved)
            for storage in self._pool.values():
                storage.fill_(0xFF)
        self._saved.clear()

    def replay(self):
        if self._workspace != events["workspaces freed"]:
            raise RuntimeError("A CUDA graph is replayed after another, when freed, took cuBLAS's workspace with it")
        events["replays"] += 1
        with unobserved():
            for operation, call, outputs in self._calls:
                args, kwargs = tree_map(lambda leaf: leaf.read() if isinstance(leaf, _Address) else leaf, call)
                for output, value in zip(outputs, tensors_in(operation(*args, **kwargs)), strict=True):
                    if output:
                        output.read().copy_(value)

    def pool(self):
        return self._pool_handle

    def reset(self):
        if self._workspace is not None:
            _graphs_in_pool[self._pool_handle] -= 1
            events["workspaces freed"] += 1
        self.__init__()

    __del__ = reset

"""Two modes that see every call of torch: they move tags as CUDA moves tensors, and refuse what it refuses."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.standin_gpu.memory import Base, on_gpu, setting, state, storage_of, tag, tensors_in, wait_for_device

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
COPY = "a copy between host and device"


class Functions(TorchFunctionMode):
    """Python's side: turns `device="cuda"` into the CPU and a tag."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if state.depth or name in ("__get__", "__set__"):
            return function(*args, **kwargs)
        if name in ("to", "cuda", "cpu"):
            return _move(name, *args, **kwargs)

        inputs = tensors_in((args, kwargs))
        is_there = any(map(on_gpu, inputs))
        if name in ("numpy", "__array__") and is_there and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "tolist" and is_there:
            wait_for_device(name)
        target = _target(name, inputs, kwargs.get("device"))
        if target and kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        is_there = is_there if target is None else target
        if is_there and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")

        with setting(depth=1, ambient=is_there, target=target):
            result = function(*args, **kwargs)
            is_from_data = name in ("tensor", "as_tensor", "new_tensor", "asarray")
            if is_from_data and target is not None and on_gpu(result) != target:
                wait_for_device(COPY)
                result = Base.to(result, copy=True)
        if name == "__deepcopy__" and is_there:
            tag(result)
        return result


def _target(name, inputs, device):
    """Whether a call asks for its result on the device. None if it leaves that to its inputs."""
    if device is not None:
        return isinstance(device, int) or torch.device(device).type == "cuda"
    if state.default and not inputs:
        return True
    if name.startswith("new_") and inputs:
        return on_gpu(inputs[0])
    return None


def _move(name, tensor, *args, copy=False, **kwargs):
    """`Tensor.to`, `Tensor.cuda` or `Tensor.cpu`."""
    device, dtype, non_blocking = None, None, kwargs.get("non_blocking")
    if name != "to":
        device = torch.device(name)
    else:
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and on_gpu(args[0]):
            device = torch.device("cuda")
    if device is not None and device.type == "meta":
        return Base.to(tensor, device, dtype)
    was_there = on_gpu(tensor)
    target = was_there if device is None else device.type == "cuda"
    if target != was_there and (not non_blocking or state.graph):
        wait_for_device(COPY)
    with setting(depth=1, ambient=target, target=target):
        return Base.to(tensor, "cpu" if device else None, dtype, copy=copy or target != was_there)


class Kernels(TorchDispatchMode):
    """ATen's side: refuses mixed devices, tags results, and records graphs."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # DTensor is working out shapes
            return operation(*args, **kwargs or {})
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # DTensor and its like first turn into plain tensors
        kwargs = dict(kwargs or {})
        with torch._C.DisableTorchFunction(), setting(depth=state.depth + 1):
            return self._run(operation, args, kwargs)

    def _run(self, operation, args, kwargs):
        packet = operation.overloadpacket
        inputs = tensors_in((args, kwargs))
        there = [on_gpu(tensor) for tensor in inputs]
        result_there = any(there) if inputs else state.ambient
        if "device" in kwargs and kwargs["device"] is not None and kwargs["device"].type == "cuda":
            kwargs["device"], result_there = torch.device("cpu"), True
        elif state.target is not None and (packet is aten._to_copy or "device" in kwargs):
            result_there = state.target
        if any(there):
            self._check(operation, args, inputs, there)
        if state.graph and (result_there or any(there)):
            state.graph.before(operation, args, kwargs)
        if packet is aten.histc and result_there:  # only CUDA's takes integers
            args = (args[0].float(), *args[1:])
        result = operation(*args, **kwargs)
        if result_there:
            given = {id(storage_of(tensor)) for tensor in inputs}
            fresh = [tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in given]
            for tensor in fresh:
                tag(tensor)
            if state.graph:
                state.graph.record(operation, args, kwargs, result, fresh)
        return result

    def _check(self, operation, args, inputs, there):
        packet = operation.overloadpacket
        if packet in (aten.copy_, aten.set_) or operation.namespace == "c10d":
            if packet is aten.copy_ and not all(there):
                wait_for_device(COPY)
            return
        strangers = [tensor for tensor in inputs if not on_gpu(tensor) and tensor.dim() and not tensor.is_meta]
        if packet in INDEXING:
            indices = [index for index in args[1] if index is not None]
            if not there[0] and any(map(on_gpu, indices)):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
            if any(not on_gpu(index) or index.dtype == torch.bool for index in indices):
                wait_for_device("an index that is a mask or on the host")
            strangers = [tensor for tensor in strangers if not any(tensor is index for index in indices)]
        elif WAITS & set(operation.tags):
            wait_for_device(str(operation))
        written = operation._schema.is_mutable and isinstance(args[0], Tensor) and not there[0]
        stacked = packet in (aten.cat, aten.stack) and not all(there)
        if strangers or written or stacked:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({operation})")

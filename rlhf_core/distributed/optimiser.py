"""AdamW with clipping, a check for non-finite steps, and state that safetensors can hold.

With several processes, a step first adds up their gradients. The state can be restored by any number of them.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.sharding import is_slice, local, part_like, sharded_like
from rlhf_core.errors import RlhfError
from rlhf_core.kernels.buffers import dense_gradient, release_gradient_buffer


class Optimiser:
    """Trains those of `parameters` that require gradients. `role`, such as "policy", names it in errors and state."""

    def __init__(
        self,
        role: str,
        parameters: Iterable[nn.Parameter],
        hardware: Hardware,
        learning_rate: float,
        max_grad_norm: float = 1.0,
        eps: float = 1e-5,
    ) -> None:
        self.role = role
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        # Adam sees plain tensors: the part of each parameter that this process holds, on the same memory.
        self._local_parts = [local(parameter) for parameter in self.parameters]
        self._learning_rate = learning_rate
        self._max_grad_norm = max_grad_norm
        self._adam = torch.optim.AdamW(self._local_parts, learning_rate, eps=eps, weight_decay=0, fused=True)
        self._hardware = hardware

    def backward(self, loss: Tensor) -> None:
        """Add the loss's gradients to those accumulated so far."""
        self.require_finite(loss, "loss")
        self._hardware.accelerator.backward(loss)

    def step(self, schedule: float = 1.0) -> float:
        """Apply and clear the gradients, at `schedule` times the learning rate. Returns their norm before clipping."""
        norm = self._collect_gradients()
        self.require_finite(norm, "gradient")
        # Fused Adam divides the gradients by this as it reads them, which saves clipping a pass of its own.
        vars(self._adam)["grad_scale"] = norm / self._max_grad_norm if norm > self._max_grad_norm else None
        self._adam.param_groups[0]["lr"] = self._learning_rate * schedule
        self._adam.step()
        for parameter, part in zip(self.parameters, self._local_parts, strict=True):
            release_gradient_buffer(parameter, part.grad)
        self._adam.zero_grad()
        return float(norm)

    def _collect_gradients(self) -> Tensor:
        """Move the gradients to the tensors that Adam sees, summed over all processes. Returns their norm."""
        group = self._hardware.group
        replicated: list[Tensor] = []
        sharded: list[Tensor] = []
        for parameter, part in zip(self.parameters, self._local_parts, strict=True):
            if parameter.grad is None and group.size == 1:
                continue
            part.data = local(parameter)  # FSDP2 may have moved it
            gradient = torch.zeros_like(part) if parameter.grad is None else local(parameter.grad)
            gradient = dense_gradient(parameter, gradient)
            part.grad = gradient
            parameter.grad = None
            if is_slice(parameter):
                sharded.append(gradient.mul_(group.size))  # FSDP2 took the mean
            else:
                replicated.append(gradient)

        group.add_up(replicated)
        replicated_norm = _total_norm(replicated)
        if not sharded:
            return replicated_norm
        sharded_square = _total_norm(sharded).square()
        group.add_up([sharded_square])
        return (sharded_square + replicated_norm.square()).sqrt()

    def require_finite(self, value: Tensor, what: str) -> None:
        """Drop the accumulated gradients and raise RlhfError, if the scalar `value` is infinite or NaN."""
        if math.isfinite(value.item()):
            return
        for tensor in (*self.parameters, *self._local_parts):
            tensor.grad = None
        raise RlhfError(
            f"The {self.role}'s {what} is {float(value.detach())}, so the step was not taken. "
            "Lower the learning rate, or set `hardware.precision` to fp32."
        )

    def state(self) -> dict[str, Tensor]:
        """The trained weights and Adam's state, named `ROLE/INDEX/NAME`. Nothing is copied: slices stay slices."""
        tensors: dict[str, Tensor] = {}
        for index, (parameter, part) in enumerate(zip(self.parameters, self._local_parts, strict=True)):
            local_state = self._adam.state.get(part, {}) | {"weight": local(parameter)}
            for name, tensor in local_state.items():
                tensors[f"{self.role}/{index}/{name}"] = sharded_like(tensor, parameter)
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        """Take over tensors such as `state` returns, whole or sharded. Those of other roles are ignored."""
        for key, tensor in tensors.items():
            role, index, name = key.split("/")
            if role != self.role:
                continue
            parameter = self.parameters[int(index)]
            part = self._local_parts[int(index)]
            saved_part = part_like(tensor, parameter)
            if name == "weight":
                local(parameter).copy_(saved_part)
            else:
                self._adam.state[part][name] = saved_part.to(part.device)


def _total_norm(tensors: Iterable[Tensor]) -> Tensor:
    """The L2 norm of all the tensors' elements together.

    On a CPU each row's norm is taken first. There torch adds a whole matrix up on one thread, which loses the third
    digit for a matrix of a vocabulary's size.
    """
    reduced = [tensor.norm(dim=-1) if tensor.is_cpu and tensor.ndim > 1 else tensor for tensor in tensors]
    return nn.utils.get_total_norm(reduced)

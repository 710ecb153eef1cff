"""AdamW with clipping, a check for non-finite steps, and state that safetensors can hold.

With several processes, a step first adds up their gradients. The state is the same however many there are.
"""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.sharding import is_slice, local, part_like, whole_like
from rlhf_core.errors import RlhfError
from rlhf_core.kernels.buffers import dense_gradient, give_back


class Optimiser:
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
        self._parts = list(map(local, self.parameters))  # what Adam sees
        self._learning_rate = learning_rate
        self._max_grad_norm = max_grad_norm
        self._adam = torch.optim.AdamW(self._parts, learning_rate, eps=eps, weight_decay=0, fused=True)
        self._hardware = hardware

    def backward(self, loss: Tensor) -> None:
        self.require_finite(loss, "loss")
        self._hardware.accelerator.backward(loss)

    def step(self, schedule: float = 1.0) -> float:
        """Apply and clear the accumulated gradients; return their norm before clipping."""
        norm = self._take_gradients()
        self.require_finite(norm, "gradient")
        # Fused Adam divides the gradients by this as it reads them, which saves clipping a pass of its own.
        vars(self._adam)["grad_scale"] = norm / self._max_grad_norm if norm > self._max_grad_norm else None
        self._adam.param_groups[0]["lr"] = self._learning_rate * schedule
        self._adam.step()
        for parameter, part in zip(self.parameters, self._parts, strict=True):
            give_back(parameter, part.grad)
        self._adam.zero_grad()
        return float(norm)

    def _take_gradients(self) -> Tensor:
        """Hand Adam the sum over all processes, and return its norm."""
        group, copies, slices = self._hardware.group, list[Tensor](), list[Tensor]()
        for parameter, part in zip(self.parameters, self._parts, strict=True):
            if parameter.grad is None and group.size == 1:
                continue
            part.data = local(parameter)  # FSDP2 may have moved it
            gradient = torch.zeros_like(part) if parameter.grad is None else local(parameter.grad)
            part.grad = gradient = dense_gradient(parameter, gradient)
            parameter.grad = None
            if is_slice(parameter):
                slices.append(gradient.mul_(group.size))  # FSDP2 took the mean
            else:
                copies.append(gradient)
        group.add_up(copies)
        norm = _norm(copies)
        if slices:
            group.add_up([square := _norm(slices).square()])
            return (square + norm.square()).sqrt()
        return norm

    def require_finite(self, value: Tensor, what: str) -> None:
        if not math.isfinite(value.item()):
            for tensor in (*self.parameters, *self._parts):
                tensor.grad = None
            raise RlhfError(
                f"The {self.role}'s {what} is {float(value.detach())}, so the step was not taken. "
                "Lower the learning rate, or set `hardware.precision` to fp32."
            )

    def state(self, *, weights: bool) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for index, (parameter, part) in enumerate(zip(self.parameters, self._parts, strict=True)):
            own = self._adam.state.get(part, {}) | ({"weight": local(parameter)} if weights else {})
            for name in sorted(own):
                tensors[f"{self.role}/{index}/{name}"] = whole_like(own[name], parameter).contiguous()
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            role, index, name = key.split("/")
            if role == self.role:
                parameter, part = self.parameters[int(index)], self._parts[int(index)]
                if name == "weight":
                    local(parameter).copy_(part_like(tensor, parameter))
                else:
                    self._adam.state[part][name] = part_like(tensor, parameter).to(part.device, copy=True)


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    """By rows on a CPU. There torch adds a whole matrix up on one thread, and loses a vocabulary's third digit."""
    return nn.utils.get_total_norm([own.norm(dim=-1) if own.is_cpu and own.ndim > 1 else own for own in tensors])

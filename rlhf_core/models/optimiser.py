"""AdamW with clipping, a check for non-finite steps, and state that safetensors can hold."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from rlhf_core.errors import RlhfError
from rlhf_core.models.hardware import Hardware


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
        self._learning_rate = learning_rate
        self._max_grad_norm = max_grad_norm
        self._adam = torch.optim.AdamW(self.parameters, learning_rate, eps=eps, weight_decay=0, fused=True)
        self._accelerator = hardware.accelerator

    def backward(self, loss: Tensor) -> None:
        self.require_finite(loss, "loss")
        self._accelerator.backward(loss)

    def step(self, schedule: float = 1.0) -> float:
        """Apply and clear the accumulated gradients; return their norm before clipping."""
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        self.require_finite(norm, "gradient")
        # Fused Adam divides the gradients by this as it reads them, which saves clipping a pass of its own.
        vars(self._adam)["grad_scale"] = norm / self._max_grad_norm if norm > self._max_grad_norm else None
        self._adam.param_groups[0]["lr"] = self._learning_rate * schedule
        self._adam.step()
        self._adam.zero_grad()
        return float(norm)

    def require_finite(self, value: Tensor, what: str) -> None:
        if not math.isfinite(value.item()):
            self._adam.zero_grad()
            raise RlhfError(
                f"The {self.role}'s {what} is {float(value.detach())}, so the step was not taken. "
                "Lower the learning rate, or set `hardware.precision` to fp32."
            )

    def state(self, *, weights: bool) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for index, parameter in enumerate(self.parameters):
            own = self._adam.state.get(parameter, {}) | ({"weight": parameter.detach()} if weights else {})
            tensors |= {f"{self.role}/{index}/{name}": tensor.contiguous() for name, tensor in own.items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            role, index, name = key.split("/")
            if role == self.role:
                parameter = self.parameters[int(index)]
                if name == "weight":
                    parameter.copy_(tensor)
                else:
                    self._adam.state[parameter][name] = tensor.to(parameter.device, copy=True)

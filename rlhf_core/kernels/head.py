"""From hidden states to log-probabilities, a chunk of tokens at a time.

Logits are the largest tensor of training. Here they exist for one chunk only: the loss and its gradient are
taken while the chunk is at hand, so nothing is kept for the backward pass and nothing is computed twice.

Shapes: R response tokens, C tokens of a chunk, V vocabulary, d hidden size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.kernels.buffers import is_large, room_for_gradient
from rlhf_core.kernels.products import strips

CHUNK_LOGITS = 3 * 2**23
GPU_CHUNK_LOGITS = 2**27  # each chunk also passes over the whole weight and its gradient


@dataclass(frozen=True)
class TokenLoss:
    """A loss that is a sum over tokens: `of(which tokens, their log-probabilities, their entropies)`."""

    of: Callable[[slice, Tensor, Tensor], Tensor]
    uses_entropy: bool = False


@dataclass(frozen=True)
class Head:
    linear: nn.Linear
    softcap: float | None
    temperature: float
    hardware: Hardware

    def logits(self, hidden: Tensor, *, fleeting: bool = False) -> Tensor:
        """[C, V] in fp32, of the distribution that is both sampled and scored."""
        logits = self.hardware.project(self.linear, hidden, fleeting=fleeting).float()
        if self.softcap is not None:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def chunks(self, count: int) -> Iterator[slice]:
        pieces = -(-count * self.linear.out_features // (GPU_CHUNK_LOGITS if self.hardware.gpu else CHUNK_LOGITS))
        size = -(-count // pieces)
        return (slice(start, start + size) for start in range(0, count, size))

    @torch.no_grad()
    def log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        parts = [
            _normalised(self.logits(hidden[chunk], fleeting=True)).gather(1, tokens[chunk, None])
            for chunk in self.chunks(len(tokens))
        ]
        return torch.cat(parts)[:, 0]

    def loss(self, hidden: Tensor, tokens: Tensor, loss: TokenLoss) -> tuple[Tensor, Tensor]:
        """The loss, and the log-probabilities [R] without gradient."""
        return _FusedLoss.apply(hidden, self.linear.weight, self.linear.bias, self, tokens, loss)

    def chunk_gradient(self, hidden: Tensor, tokens: Tensor, chunk: slice, loss: TokenLoss) -> tuple[Tensor, ...]:
        """The chunk's loss, its log-probabilities, and the gradient [C, V] at the linear layer's output.

        With p = softmax(z):  ∂log p[t]/∂z = onehot(t) - p  and  ∂H/∂z = -p·(log p + H).
        """
        logits = self.logits(hidden, fleeting=True)
        slope = None if self.softcap is None else 1 - (logits * (self.temperature / self.softcap)).square_()
        log_p = _normalised(logits)
        chosen = log_p.gather(1, tokens[:, None])[:, 0]
        p = log_p.exp() if loss.uses_entropy else log_p.exp_()
        entropy = -torch.linalg.vecdot(p, log_p) if loss.uses_entropy else torch.zeros_like(chosen)
        with torch.enable_grad():
            value = loss.of(chunk, chosen.requires_grad_(), entropy.requires_grad_())
            d_chosen, d_entropy = torch.autograd.grad(value, (chosen, entropy), materialize_grads=True)
        d_chosen, d_entropy = d_chosen[:, None] / self.temperature, d_entropy[:, None] / self.temperature
        factor = log_p.add_(entropy[:, None]).mul_(-d_entropy).sub_(d_chosen) if loss.uses_entropy else -d_chosen
        gradient = p.mul_(factor).scatter_add_(1, tokens[:, None], d_chosen)
        return value.detach(), chosen.detach(), gradient if slope is None else gradient.mul_(slope)


def _normalised(logits: Tensor) -> Tensor:
    """log-softmax. On a CPU it is done in place, since fresh memory of this size costs more than the arithmetic."""
    return torch.log_softmax(logits, -1, out=logits) if logits.is_cpu else logits.log_softmax(-1)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """With `first`, what `total` held is ignored."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=int(not first))
    elif first:
        total.copy_(left @ right)
    else:
        total += left @ right


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, tokens: Tensor, loss: TokenLoss
    ) -> tuple[Tensor, Tensor]:
        dtype = head.hardware.dtype
        operand = weight if weight.is_cpu else weight.to(dtype)
        d_hidden = torch.zeros_like(hidden)
        d_weight = room_for_gradient(weight) if weight.requires_grad else None
        d_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        values, log_probs = [], []
        for chunk in head.chunks(len(tokens)):
            value, chosen, gradient = head.chunk_gradient(hidden[chunk], tokens[chunk], chunk, loss)
            values.append(value)
            log_probs.append(chosen)
            if d_bias is not None:
                d_bias += gradient.sum(0)
            inputs = hidden[chunk].to(dtype)
            for rows in strips(operand, dtype):
                own = gradient[:, rows].to(dtype)
                d_hidden[chunk] += own @ operand[rows].to(dtype)
                if d_weight is not None:
                    _add_product(d_weight[rows], own.T, inputs, first=chunk.start == 0)
            del gradient, own  # before the next chunk's logits are made
        ctx.gradients, ctx.weight = [d_hidden, d_weight, d_bias], weight
        all_log_probs = torch.cat(log_probs)
        ctx.mark_non_differentiable(all_log_probs)
        return torch.stack(values).sum(), all_log_probs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if upstream[0] != 1:
            gradients = [None if gradient is None else gradient.mul_(upstream[0]) for gradient in gradients]
        if gradients[1] is not None and is_large(ctx.weight):
            # Left to autograd, it would be copied in order to add a tied embedding's sparse gradient to it.
            ctx.weight.grad = gradients[1] if ctx.weight.grad is None else gradients[1].add_(ctx.weight.grad)
            gradients[1] = None
        return (*gradients, None, None, None)

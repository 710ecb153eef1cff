"""The output layer: from hidden states to log-probabilities and losses, a chunk of tokens at a time.

Logits are the largest tensor of training. Here they exist for one chunk only: the loss and its gradient are
taken while the chunk is in memory, so no logits are kept for the backward pass and nothing is computed twice.

Shapes: R response tokens, C tokens of a chunk, V vocabulary, d hidden size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rlhf_core.kernels.buffers import is_large, take_gradient_buffer
from rlhf_core.kernels.products import OutputProjector, strips

CHUNK_LOGITS = 3 * 2**23
GPU_CHUNK_LOGITS = 2**27  # larger, since each chunk also passes over the whole weight and its gradient


@dataclass(frozen=True)
class TokenLoss:
    """A loss that is a sum over response tokens, and so can be taken a chunk at a time.

    `of(chunk, log_probs, entropies)` returns the loss of the tokens in the slice `chunk`. Unless `uses_entropy` is
    set, the entropies that it is given may be zeros.
    """

    of: Callable[[slice, Tensor, Tensor], Tensor]
    uses_entropy: bool = False


class ChunkResult(NamedTuple):
    loss: Tensor
    log_probs: Tensor  # [C]
    gradient: Tensor  # [C, V]: of the loss, at the linear layer's output


@dataclass(frozen=True)
class Head:
    """A language model's output layer, with its scale, its soft cap and the sampling temperature."""

    linear: nn.Linear
    softcap: float | None
    temperature: float
    projector: OutputProjector
    scale: float = 1.0  # by which the model multiplies its logits, before any soft cap
    chunk_factor: int = 1  # its chunks are this many times the usual size

    def logits(self, hidden: Tensor, *, reuse_buffer: bool = False) -> Tensor:
        """The logits [C, V], in fp32, of the distribution that is both sampled and scored.

        With `reuse_buffer`, the next such call may overwrite the result.
        """
        logits = self.projector.project(self.linear, hidden, reuse_buffer=reuse_buffer).float()
        if self.scale != 1:
            logits.mul_(self.scale)
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        if self.temperature != 1:
            logits.div_(self.temperature)
        return logits

    def chunks(self, token_count: int) -> list[slice]:
        """Divide the tokens into even chunks whose logits fit the budget."""
        budget = GPU_CHUNK_LOGITS if self.projector.precision.gpu else CHUNK_LOGITS
        chunk_count = math.ceil(token_count * self.linear.out_features / (self.chunk_factor * budget))
        size = math.ceil(token_count / chunk_count)
        return [slice(start, start + size) for start in range(0, token_count, size)]

    @torch.no_grad()
    def log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """The log-probability [R] of each token, given the hidden state [R, d] before it. There is no gradient."""
        return torch.cat([self._chunk_log_probs(hidden[chunk], tokens[chunk]) for chunk in self.chunks(len(tokens))])

    def _chunk_log_probs(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        log_p = _log_softmax(self.logits(hidden, reuse_buffer=True))
        return log_p.gather(1, tokens[:, None])[:, 0]

    def loss(self, hidden: Tensor, tokens: Tensor, loss: TokenLoss) -> tuple[Tensor, Tensor]:
        """The differentiable loss of the tokens, and their log-probabilities [R] without gradient."""
        return _FusedLoss.apply(hidden, self.linear.weight, self.linear.bias, self, tokens, loss)

    def chunk_gradient(self, hidden: Tensor, tokens: Tensor, chunk: slice, loss: TokenLoss) -> ChunkResult:
        """One chunk's loss and its gradient, worked out in the memory of the logits.

        Autograd differentiates only `loss.of`. The rest is by hand: with p = softmax(z) and entropy H,
        ∂log p[t]/∂z = onehot(t) - p  and  ∂H/∂z = -p·(log p + H).
        """
        logits = self.logits(hidden, reuse_buffer=True)
        softcap_slope = None
        if self.softcap is not None:
            softcap_slope = 1 - (logits * (self.temperature / self.softcap)).square_()  # tanh' = 1 - tanh²
        log_p = _log_softmax(logits)
        chosen = log_p.gather(1, tokens[:, None])[:, 0]
        if loss.uses_entropy:
            p = log_p.exp()
            entropy = -torch.linalg.vecdot(p, log_p)
        else:
            p = log_p.exp_()
            entropy = torch.zeros_like(chosen)

        with torch.enable_grad():
            value = loss.of(chunk, chosen.requires_grad_(), entropy.requires_grad_())
            d_chosen, d_entropy = torch.autograd.grad(value, (chosen, entropy), materialize_grads=True)
        d_chosen = d_chosen[:, None] * self.scale / self.temperature
        d_entropy = d_entropy[:, None] * self.scale / self.temperature

        # gradient = p · factor + onehot(t) · d_chosen
        factor = log_p.add_(entropy[:, None]).mul_(-d_entropy).sub_(d_chosen) if loss.uses_entropy else -d_chosen
        gradient = p.mul_(factor).scatter_add_(1, tokens[:, None], d_chosen)
        if softcap_slope is not None:
            gradient.mul_(softcap_slope)
        return ChunkResult(value.detach(), chosen.detach(), gradient)


def _log_softmax(logits: Tensor) -> Tensor:
    """On a CPU this overwrites `logits`, since fresh memory of this size costs more than the arithmetic."""
    if logits.is_cpu:
        return torch.log_softmax(logits, -1, out=logits)
    return logits.log_softmax(-1)


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool) -> None:
    """Add `left @ right` to `total`. With `overwrite`, what `total` held is ignored."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if overwrite else 1)
    elif overwrite:
        total.copy_(left @ right)
    else:
        total += left @ right


class _FusedLoss(torch.autograd.Function):
    """The output layer and the loss as one operation. `forward` computes the gradients, and `backward` scales them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, head: Head, tokens: Tensor, loss: TokenLoss
    ) -> tuple[Tensor, Tensor]:
        dtype = head.projector.precision.dtype
        operand = weight if weight.is_cpu else weight.to(dtype)  # a CPU converts it below, a strip at a time
        d_hidden = torch.zeros_like(hidden)
        d_weight = take_gradient_buffer(weight) if weight.requires_grad else None
        d_bias = torch.zeros_like(bias) if bias is not None and bias.requires_grad else None
        chunk_losses = []
        chunk_log_probs = []
        for chunk in head.chunks(len(tokens)):
            result = head.chunk_gradient(hidden[chunk], tokens[chunk], chunk, loss)
            chunk_losses.append(result.loss)
            chunk_log_probs.append(result.log_probs)
            if d_bias is not None:
                d_bias += result.gradient.sum(0)
            inputs = hidden[chunk].to(dtype)
            for rows in strips(operand, dtype):
                strip_gradient = result.gradient[:, rows].to(dtype)
                d_hidden[chunk] += strip_gradient @ operand[rows].to(dtype)
                if d_weight is not None:
                    _add_product(d_weight[rows], strip_gradient.T, inputs, overwrite=chunk.start == 0)
            del result, strip_gradient  # before the next chunk's logits are made
        ctx.gradients = (d_hidden, d_weight, d_bias)
        ctx.weight = weight
        log_probs = torch.cat(chunk_log_probs)
        ctx.mark_non_differentiable(log_probs)
        return torch.stack(chunk_losses).sum(), log_probs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_weight, d_bias = ctx.gradients
        ctx.gradients = None  # autograd copies a gradient that something else still refers to
        if upstream[0] != 1:
            for gradient in (d_hidden, d_weight, d_bias):
                if gradient is not None:
                    gradient.mul_(upstream[0])
        if d_weight is not None and is_large(ctx.weight):
            # Left to autograd, it would be copied in order to add a tied embedding's sparse gradient to it.
            if ctx.weight.grad is not None:
                d_weight.add_(ctx.weight.grad)
            ctx.weight.grad = d_weight
            d_weight = None
        return d_hidden, d_weight, d_bias, None, None, None

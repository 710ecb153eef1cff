"""Drawing a batch of responses token by token, in the two ways that suit a CPU and a GPU.

Shapes: N rows, T new tokens, V vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.models.decoder import CachedDecoding, Decoding

STEPS_BETWEEN_CHECKS = 16


@dataclass(frozen=True)
class Draws:
    """Given random numbers, and filled in as tokens are drawn. Past a row's first stop token it means nothing."""

    uniforms: Tensor  # [N, T]
    stops: Tensor  # [V]: True for a stop token
    value_head: nn.Module | None
    tokens: Tensor  # [N, T]
    measures: Tensor  # [N, T, 3]: log-probability, entropy, value

    def draw(self, decoding: Decoding, rows: Tensor, step: Tensor | int) -> Tensor:
        """The next token of each row. Inverting the CDF is far cheaper than `multinomial`."""
        logits = decoding.logits()
        log_p = logits.log_softmax(-1)
        p = torch.exp(log_p, out=logits)
        entropy = -torch.linalg.vecdot(p, log_p)
        cdf = p.cumsum_(-1)
        drawn = torch.searchsorted(cdf, (1 - self.uniforms[rows, step][:, None]) * cdf[:, -1:])
        drawn = drawn.clamp_(max=cdf.shape[1] - 1)
        value = self.value_head(decoding.hidden.float())[:, 0] if self.value_head else torch.zeros_like(entropy)
        self.tokens[rows, step] = drawn[:, 0]
        self.measures[rows, step] = torch.stack([log_p.gather(1, drawn)[:, 0], entropy, value], 1)
        return drawn[:, 0]


def draw_shrinking(decoding: Decoding, draws: Draws) -> None:
    """Finished rows leave the batch, so no work is spent on them. The host looks at every token."""
    count, length = draws.tokens.shape
    live = torch.arange(count, device=draws.tokens.device)
    for step in range(length):
        drawn = draws.draw(decoding, live, step)
        rows = _survivors(~draws.stops[drawn])
        if not len(rows) or step == length - 1:
            break
        live = live[rows]
        decoding.advance(rows, drawn[rows])


def _survivors(alive: Tensor) -> Tensor:
    """The live rows, with those from the end moved into the gaps, so that most of the cache stays in place."""
    count = int(alive.sum())
    rows = torch.arange(count, device=alive.device)
    rows[~alive[:count]] = alive[count:].nonzero()[:, 0] + count
    return rows


def draw_fixed(decoding: CachedDecoding, draws: Draws, hardware: Hardware) -> None:
    """Every step has the same shapes and addresses and asks nothing of the host, so a GPU can replay it as a graph."""
    count, length = draws.tokens.shape
    rows = torch.arange(count, device=draws.tokens.device)
    step = rows.new_zeros(1)
    last = draws.draw(decoding, rows, step)
    finished = draws.stops[last]
    decoding.fix_shapes()

    def advance() -> None:
        decoding.advance_all(last)
        last.copy_(draws.draw(decoding, rows, step.add_(1)))
        finished.logical_or_(draws.stops[last])

    repeated = hardware.repeatedly(advance, capture=decoding.capturable and length > 4)
    for number in range(1, length):
        if number % STEPS_BETWEEN_CHECKS == 0 and finished.all():
            break
        next(repeated)

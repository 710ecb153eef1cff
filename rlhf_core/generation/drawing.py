"""The built-in generator's inner loop, which draws a batch of responses token by token.

There are two versions: `draw_shrinking` suits a CPU, and `draw_fixed` a GPU. They draw the same tokens.

Shapes: N rows, T new tokens, V vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rlhf_core.distributed.cuda_graphs import repeating
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.packing import to_device
from rlhf_core.models.decoding import CachedDecoding, Decoding

STEPS_BETWEEN_CHECKS = 16  # of how many rows have finished, which makes the host wait for the GPU
FEWEST_STEPS_FOR_A_GRAPH = 5
MOST_STEPS_FOR_A_GRAPH = 128  # every step reads the columns of them all, and works on rows that have finished


@dataclass(frozen=True)
class Draws:
    """A request's random numbers, and its tokens as they are drawn. Entries past a row's first stop token are junk."""

    uniforms: Tensor  # [N, T], in [0, 1)
    is_stop: Tensor  # [V]: True for a stop token
    value_head: nn.Module | None
    tokens: Tensor  # [N, T]
    measures: Tensor  # [N, T, 3]: log-probability, entropy, value
    served: TokenChoice | None = None  # None samples from the whole softmax
    is_seen: Tensor | None = None  # [N, V]: the tokens of the prompt and the response, for a repetition penalty

    def draw(self, decoding: Decoding, rows: Tensor, step: Tensor) -> Tensor:
        """Draw, record and return each row's token number `step`. The rows are the live ones of `decoding`."""
        logits = decoding.logits()
        if self.served:
            logits = self.served.adjust(logits, None if self.is_seen is None else self.is_seen[rows])
        log_p = logits.log_softmax(-1)
        entropy = log_p.new_zeros(len(log_p))  # only training reads it
        if self.served and self.served.is_greedy:
            drawn = logits.argmax(-1, keepdim=True)
        else:
            p = torch.exp(log_p, out=logits)
            if not self.served:
                entropy = -torch.linalg.vecdot(p, log_p)
            # Inverting the CDF is far cheaper than `multinomial`.
            cdf = p.cumsum_(-1)
            threshold = (1 - self.uniforms[rows, step][:, None]) * cdf[:, -1:]
            drawn = torch.searchsorted(cdf, threshold).clamp_(max=cdf.shape[1] - 1)
        if self.is_seen is not None:
            self.is_seen[rows, drawn[:, 0]] = torch.ones_like(rows, dtype=torch.bool)

        value = self.value_head(decoding.hidden.float())[:, 0] if self.value_head else torch.zeros_like(entropy)
        log_prob = log_p.gather(1, drawn)[:, 0]
        self.tokens[rows, step] = drawn[:, 0]
        self.measures[rows, step] = torch.stack([log_prob, entropy, value], 1)
        return drawn[:, 0]


@dataclass
class LiveRows:
    """The rows that are being written. Each is ready to draw its next token."""

    decoding: Decoding
    rows: Tensor  # [N]: their indices in the draws
    steps: Tensor  # [N]: how many tokens each has
    before_dropping: Callable[["LiveRows", np.ndarray], None] | None = None  # is told where the finished rows stand

    def __len__(self) -> int:
        return len(self.rows)

    def go_on(self, drawn: Tensor, unfinished: Tensor) -> None:
        """Drop the finished rows, and let the others read the tokens that they have just drawn."""
        decoding = self.decoding
        is_kept = unfinished.cpu().numpy()
        if self.before_dropping and not is_kept.all():
            self.before_dropping(self, np.flatnonzero(~is_kept))
        order = decoding.cache.compact(is_kept) if isinstance(decoding, CachedDecoding) else np.flatnonzero(is_kept)
        kept = to_device(order, drawn.device)
        self.rows = self.rows[kept]
        self.steps = self.steps[kept] + 1
        if len(kept):
            decoding.advance(kept, drawn[kept])


def draw_shrinking(batch: LiveRows, draws: Draws, until: int) -> None:
    """Draw until no more than `until` rows are left. Each is dropped as it finishes, so no work is spent on it."""
    last_step = draws.tokens.shape[1] - 1
    while len(batch) > until:
        drawn = draws.draw(batch.decoding, batch.rows, batch.steps)
        batch.go_on(drawn, unfinished=~draws.is_stop[drawn] & (batch.steps < last_step))


def draw_fixed(batch: LiveRows, draws: Draws, until: int) -> None:
    """Draw a stretch of tokens, which ends early if no more than `until` rows are left. Then drop the finished rows.

    Every step has the same shapes and addresses and asks nothing of the host, so a GPU can replay it as a graph.
    """
    decoding = batch.decoding
    assert isinstance(decoding, CachedDecoding)
    last_step = draws.tokens.shape[1] - 1
    steps = min(MOST_STEPS_FOR_A_GRAPH, last_step - int(batch.steps.max()))
    drawn = draws.draw(decoding, batch.rows, batch.steps)
    finished = draws.is_stop[drawn]

    def draw_next(advance_all: Callable[[Tensor], None]) -> None:
        advance_all(drawn)
        batch.steps.add_(1)
        drawn.copy_(draws.draw(decoding, batch.rows, batch.steps))
        finished.logical_or_(draws.is_stop[drawn])

    if steps:
        capture = steps >= FEWEST_STEPS_FOR_A_GRAPH and decoding.capturable
        with (
            decoding.fixed_shapes(steps) as advance_all,
            repeating(partial(draw_next, advance_all), drawn.device, capture=capture) as draw_again,
        ):
            for taken in range(1, steps):
                if taken % STEPS_BETWEEN_CHECKS == 0 and (~finished).sum() <= until:
                    break
                draw_again()
    batch.go_on(drawn, unfinished=~finished & (batch.steps < last_step))

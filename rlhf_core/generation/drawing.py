"""The built-in generator's inner loop, which draws a batch of responses token by token.

There are two versions: `draw_shrinking` suits a CPU, and `draw_fixed` a GPU. They draw the same tokens.

Shapes: N rows, T new tokens, V vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rlhf_core.distributed.cuda_graphs import StepRepeater
from rlhf_core.models.decoding import CachedDecoding, Decoding

STEPS_BETWEEN_CHECKS = 16  # for whether all rows have finished, which makes the host wait for the GPU
FEWEST_STEPS_FOR_A_GRAPH = 5


@dataclass(frozen=True)
class Draws:
    """A batch's random numbers, and its tokens as they are drawn. Entries past a row's first stop token are junk."""

    uniforms: Tensor  # [N, T], in [0, 1)
    is_stop: Tensor  # [V]: True for a stop token
    value_head: nn.Module | None
    tokens: Tensor  # [N, T]
    measures: Tensor  # [N, T, 3]: log-probability, entropy, value

    def draw(self, decoding: Decoding, rows: Tensor, step: Tensor | int) -> Tensor:
        """Draw, record and return token number `step` of these rows, which are the live ones of `decoding`."""
        logits = decoding.logits()
        log_p = logits.log_softmax(-1)
        p = torch.exp(log_p, out=logits)
        entropy = -torch.linalg.vecdot(p, log_p)

        # Inverting the CDF is far cheaper than `multinomial`.
        cdf = p.cumsum_(-1)
        threshold = (1 - self.uniforms[rows, step][:, None]) * cdf[:, -1:]
        drawn = torch.searchsorted(cdf, threshold).clamp_(max=cdf.shape[1] - 1)

        value = self.value_head(decoding.hidden.float())[:, 0] if self.value_head else torch.zeros_like(entropy)
        log_prob = log_p.gather(1, drawn)[:, 0]
        self.tokens[rows, step] = drawn[:, 0]
        self.measures[rows, step] = torch.stack([log_prob, entropy, value], 1)
        return drawn[:, 0]


def draw_shrinking(decoding: Decoding, draws: Draws) -> None:
    """Fill `draws`, dropping rows from the batch as they finish, so that no work is spent on them."""
    row_count, max_new_tokens = draws.tokens.shape
    live_rows = torch.arange(row_count, device=draws.tokens.device)
    for step in range(max_new_tokens):
        drawn = draws.draw(decoding, live_rows, step)
        kept = _compact(unfinished=~draws.is_stop[drawn])
        if len(kept) == 0 or step == max_new_tokens - 1:
            break
        live_rows = live_rows[kept]
        decoding.advance(kept, drawn[kept])


def _compact(unfinished: Tensor) -> Tensor:
    """The indices of the unfinished rows. Those from the end move into the gaps, so most of the cache stays put."""
    count = int(unfinished.sum())
    kept = torch.arange(count, device=unfinished.device)
    gaps = ~unfinished[:count]
    kept[gaps] = unfinished[count:].nonzero()[:, 0] + count
    return kept


def draw_fixed(decoding: CachedDecoding, draws: Draws, repeater: StepRepeater) -> None:
    """Fill `draws`, keeping all rows in the batch until the last has finished.

    Every step has the same shapes and addresses and asks nothing of the host, so a GPU can replay it as a graph.
    """
    row_count, max_new_tokens = draws.tokens.shape
    rows = torch.arange(row_count, device=draws.tokens.device)
    step = rows.new_zeros(1)
    last_tokens = draws.draw(decoding, rows, step)
    finished = draws.is_stop[last_tokens]
    decoding.fix_shapes()

    def draw_next() -> None:
        decoding.advance_all(last_tokens)
        step.add_(1)
        last_tokens.copy_(draws.draw(decoding, rows, step))
        finished.logical_or_(draws.is_stop[last_tokens])

    capture = decoding.capturable and max_new_tokens >= FEWEST_STEPS_FOR_A_GRAPH
    steps = repeater.repeat(draw_next, capture=capture)
    for number in range(1, max_new_tokens):
        if number % STEPS_BETWEEN_CHECKS == 0 and finished.all():
            break
        next(steps)

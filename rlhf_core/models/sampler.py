"""Sampling from exactly the distribution that is scored: no top-k, top-p or penalty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf_core.errors import RlhfError
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Tokens
from rlhf_core.models.trunk import Episode


@dataclass(frozen=True)
class Sample:
    episode: Episode
    finished: bool  # ended by a stop token and not by the cap
    log_probs: Tensor  # one for each response token
    entropies: Tensor
    values: Tensor  # the value head's, if one was given; else zeros


@torch.no_grad()
def sample(
    decoder: Decoder,
    prompts: Sequence[Tokens],
    seeds: Sequence[int],
    max_new_tokens: int,
    stop_tokens: Sequence[int],
    value_head: torch.nn.Module | None = None,
) -> list[Sample]:
    """One response for each prompt. Each row has its own seed, so it does not depend on its batch."""
    order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
    size = decoder.hardware.settings.sampling_rows
    samples: dict[int, Sample] = {}
    with decoder.hardware.prepared_for_decoding(decoder.model, min(size, len(prompts))):
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            uniforms = np.stack([np.random.default_rng(seeds[row]).random(max_new_tokens, np.float32) for row in rows])
            batch = _sample_batch(decoder, [prompts[row] for row in rows], uniforms, stop_tokens, value_head)
            samples.update(zip(rows, batch, strict=True))
    return [samples[row] for row in range(len(prompts))]


def _sample_batch(
    decoder: Decoder,
    prompts: Sequence[Tokens],
    random: np.ndarray,
    stop_tokens: Sequence[int],
    value_head: torch.nn.Module | None,
) -> list[Sample]:
    device = decoder.hardware.device
    uniforms = torch.from_numpy(random).to(device)
    stops = torch.tensor(stop_tokens, dtype=torch.long, device=device)
    tokens = torch.full(uniforms.shape, -1, device=device)
    log_probs, entropies, values = uniforms.new_zeros(3, *uniforms.shape)
    live = torch.arange(len(prompts), device=device)
    decoding = decoder.start(prompts, uniforms.shape[1])
    for step in range(uniforms.shape[1]):
        drawn, log_probs[live, step], entropies[live, step] = _draw(decoding.logits(), uniforms[live, step])
        tokens[live, step] = drawn
        if value_head is not None:
            values[live, step] = value_head(decoding.hidden.float())[:, 0]
        rows = _survivors(~torch.isin(drawn, stops))
        if not len(rows) or step == uniforms.shape[1] - 1:
            break
        live = live[rows]
        decoding.advance(rows, drawn[rows])
    if not log_probs.isfinite().all():
        raise RlhfError("The policy's logits are not finite, so its weights have diverged. Lower the learning rate.")
    samples = []
    for row, padded in enumerate(tokens.tolist()):
        response = tuple(token for token in padded if token >= 0)
        measured = (x[row, : len(response)] for x in (log_probs, entropies, values))
        samples.append(Sample(Episode(prompts[row], response), response[-1] in stop_tokens, *measured))
    return samples


def _draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, their log-probabilities and the entropies. Inverting the CDF is far cheaper than `multinomial`."""
    log_p = logits.log_softmax(-1)
    p = torch.exp(log_p, out=logits)
    entropy = -torch.linalg.vecdot(p, log_p)
    cdf = p.cumsum_(-1)
    drawn = torch.searchsorted(cdf, (1 - uniforms[:, None]) * cdf[:, -1:]).clamp_(max=cdf.shape[1] - 1)
    return drawn[:, 0], log_p.gather(1, drawn)[:, 0], entropy


def _survivors(alive: Tensor) -> Tensor:
    """The live rows, with those from the end moved into the gaps, so that most of the cache stays in place."""
    count = int(alive.sum())
    rows = torch.arange(count, device=alive.device)
    rows[~alive[:count]] = alive[count:].nonzero()[:, 0] + count
    return rows

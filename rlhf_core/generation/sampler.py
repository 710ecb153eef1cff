"""Sampling from exactly the distribution that is scored: no top-k, top-p or penalty."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf_core.errors import RlhfError
from rlhf_core.generation.drawing import Draws, draw_fixed, draw_shrinking
from rlhf_core.models.decoder import CachedDecoding, Decoder
from rlhf_core.models.encoding import Tokens
from rlhf_core.models.trunk import Episode


@dataclass(frozen=True)
class Sample:
    episode: Episode
    finished: bool  # ended by a stop token and not by the cap
    log_probs: Tensor  # one for each response token
    entropies: Tensor
    values: Tensor  # the value head's, if one was given; else zeros

    def to(self, device: torch.device | str) -> "Sample":
        """Copies, which do not hold on to their whole batch."""
        measures = (own.to(device, copy=True) for own in (self.log_probs, self.entropies, self.values))
        return Sample(self.episode, self.finished, *measures)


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
    hardware = decoder.hardware

    def draw(share: slice) -> list[Sample]:
        order, size = (
            sorted(range(len(prompts))[share], key=lambda row: len(prompts[row])),
            hardware.settings.sampling_rows,
        )
        samples: dict[int, Sample] = {}
        with hardware.prepared_for_decoding(decoder.model, min(size, len(order))):
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                uniforms = np.stack(
                    [np.random.default_rng(seeds[row]).random(max_new_tokens, np.float32) for row in rows]
                )
                batch = _sample_batch(decoder, [prompts[row] for row in rows], uniforms, stop_tokens, value_head)
                samples.update(zip(rows, batch, strict=True))
        return [samples[row] for row in sorted(samples)]

    with hardware.at_hand(decoder.model):
        if hardware.group.size == 1:
            return draw(slice(None))
        found = hardware.group.divide([1] * len(prompts), lambda share: [own.to("cpu") for own in draw(share)])
    return [own.to(hardware.device) for own in found]


def _sample_batch(
    decoder: Decoder,
    prompts: Sequence[Tokens],
    random: np.ndarray,
    stop_tokens: Sequence[int],
    value_head: torch.nn.Module | None,
) -> list[Sample]:
    hardware = decoder.hardware
    uniforms = torch.from_numpy(random).to(hardware.device)
    stops = torch.zeros(decoder.head.linear.out_features, dtype=torch.bool)
    stops[[token for token in stop_tokens if token < len(stops)]] = True
    tokens, measures = torch.zeros_like(uniforms, dtype=torch.long), uniforms.new_zeros(*uniforms.shape, 3)
    draws = Draws(uniforms, stops.to(hardware.device), value_head, tokens, measures)
    decoding = decoder.start(prompts, uniforms.shape[1])
    if hardware.fixed_shapes and isinstance(decoding, CachedDecoding):
        draw_fixed(decoding, draws, hardware)
    else:
        draw_shrinking(decoding, draws)
    ends = draws.stops[tokens]
    real = ends.cumsum(1) - ends.long() == 0
    if not (measures[:, :, 0].isfinite() | ~real).all():
        raise RlhfError("The policy's logits are not finite, so its weights have diverged. Lower the learning rate.")
    samples = []
    for prompt, drawn, length, own in zip(prompts, tokens.tolist(), real.sum(1).tolist(), measures, strict=True):
        response = tuple(drawn[:length])
        samples.append(Sample(Episode(prompt, response), response[-1] in stop_tokens, *own[:length].unbind(1)))
    return samples

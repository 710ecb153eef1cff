"""The built-in generator. It samples from exactly the distribution that is scored: no top-k, top-p or penalty."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from rlhf_core.errors import RlhfError
from rlhf_core.generation.drawing import Draws, draw_fixed, draw_shrinking
from rlhf_core.generation.generator import Generation, GenerationRequest, Generator
from rlhf_core.generation.samples import Sample, draw_samples
from rlhf_core.kernels.products import converted_weights
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.decoding import CachedDecoding
from rlhf_core.models.encoding import Tokens


class BuiltInGenerator(Generator):
    """Samples in this process, from the very weights that are trained, so it has none to refresh."""

    is_exact = True

    @torch.no_grad()
    def generate(self, request: GenerationRequest) -> list[Generation]:
        """Sample in batches of `hardware.sampling_rows`, with prompts of similar length together."""
        hardware = self.decoder.hardware
        batch_size = hardware.settings.sampling_rows
        order = sorted(range(len(request.prompts)), key=lambda row: len(request.prompts[row]))
        by_row: dict[int, Generation] = {}
        # Sharded blocks are gathered in the compute type, and a second copy would double what sampling holds.
        to_convert = self.decoder.head.linear if hardware.sharded else self.decoder.model
        with converted_weights(to_convert, hardware.precision, rows=min(batch_size, len(order))):
            for start in range(0, len(order), batch_size):
                rows = order[start : start + batch_size]
                prompts = [request.prompts[row] for row in rows]
                seeds = [request.seeds[row] for row in rows]
                generations = self._generate_batch(replace(request, prompts=prompts, seeds=seeds))
                by_row.update(zip(rows, generations, strict=True))
        return [by_row[row] for row in sorted(by_row)]

    def _generate_batch(self, request: GenerationRequest) -> list[Generation]:
        hardware = self.decoder.hardware
        draws = self._prepare_draws(request)
        decoding = self.decoder.start(request.prompts, request.max_new_tokens)
        if hardware.fixed_shapes and isinstance(decoding, CachedDecoding):
            draw_fixed(decoding, draws, hardware.step_repeater)
        else:
            draw_shrinking(decoding, draws)
        return self._read_responses(draws, request.stop_tokens)

    def _prepare_draws(self, request: GenerationRequest) -> Draws:
        """Draw each row's random numbers from its own seed, and make room for its tokens."""
        device = self.decoder.hardware.device
        rows = [np.random.default_rng(seed).random(request.max_new_tokens, np.float32) for seed in request.seeds]
        uniforms = torch.from_numpy(np.stack(rows)).to(device)
        vocabulary_size = self.decoder.head.linear.out_features
        is_stop = torch.zeros(vocabulary_size, dtype=torch.bool)
        is_stop[[token for token in request.stop_tokens if token < vocabulary_size]] = True
        return Draws(
            uniforms=uniforms,
            is_stop=is_stop.to(device),
            value_head=request.value_head,
            tokens=torch.zeros_like(uniforms, dtype=torch.long),
            measures=uniforms.new_zeros(*uniforms.shape, 3),
        )

    def _read_responses(self, draws: Draws, stop_tokens: Sequence[int]) -> list[Generation]:
        """Cut each row of the finished draws after its first stop token."""
        is_stop = draws.is_stop[draws.tokens]
        earlier_stops = is_stop.cumsum(1) - is_stop.long()
        mask = earlier_stops == 0
        if not (draws.measures[:, :, 0].isfinite() | ~mask).all():
            raise RlhfError(
                "The policy's logits are not finite, so its weights have diverged. Lower the learning rate."
            )
        generations = []
        for row, length, measures in zip(draws.tokens.tolist(), mask.sum(1).tolist(), draws.measures, strict=True):
            tokens = tuple(row[:length])
            log_probs, entropies, values = measures[:length].unbind(1)
            generation = Generation(
                tokens=tokens,
                log_probs=log_probs,
                stop_reason="stop" if tokens[-1] in stop_tokens else "length",
                policy_version=self.policy_version,
                entropies=entropies,
                values=values,
            )
            generations.append(generation)
        return generations


def sample(
    decoder: Decoder, prompts: Sequence[Tokens], seeds: Sequence[int], max_new_tokens: int, stop_tokens: Sequence[int]
) -> list[Sample]:
    """Run the built-in generator on a model that has no tokenizer, such as one that is made up to be timed."""
    request = GenerationRequest(prompts, seeds, max_new_tokens, stop_tokens)
    return draw_samples(BuiltInGenerator(decoder), decoder, request)

"""The built-in generator. For training it samples from exactly the distribution that is scored."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from rlhf_core.errors import RlhfError
from rlhf_core.generation.drawing import Draws, LiveRows, draw_fixed, draw_shrinking
from rlhf_core.generation.generator import Generation, GenerationRequest, Generator
from rlhf_core.generation.samples import Sample, draw_samples
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.packing import Tokens
from rlhf_core.kernels.products import converted_weights
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.decoding import CachedDecoding


class BuiltInGenerator(Generator):
    """Samples in this process, from the very weights that are trained, so it has none to refresh."""

    is_exact = True

    def can_serve(self, choice: TokenChoice) -> bool:
        return True

    @torch.no_grad()
    def generate(self, request: GenerationRequest) -> list[Generation]:
        """Sample up to `hardware.sampling_rows` responses at once, with prompts of similar length together."""
        if not request.prompts:
            return []
        hardware = self.decoder.hardware
        draws = self._prepare_draws(request)
        rows = min(hardware.settings.sampling_rows, len(request.prompts))
        with converted_weights(self.decoder.head.linear, hardware.precision, rows), self.decoder.trunk.sampling(rows):
            self._fill(draws, request)
        return self._read_responses(draws, request.stop_tokens)

    def _fill(self, draws: Draws, request: GenerationRequest) -> None:
        """Draw all the responses. On the fast path, a batch is refilled from the queue once half of it has finished."""
        hardware = self.decoder.hardware
        capacity = hardware.settings.sampling_rows
        is_fast = self.decoder.trunk.fast
        queue = sorted(range(len(request.prompts)), key=lambda row: len(request.prompts[row]))
        refill_at = capacity // 2 if is_fast else 0
        batch = None
        while queue or batch:
            live_rows = len(batch) if batch else 0
            if queue and live_rows <= refill_at:
                room = capacity - live_rows
                batch = self._admit(queue[:room], request, batch)
                queue = queue[room:]
                if request.histories or request.on_stop:
                    batch.before_dropping = partial(_hand_over, request, draws)
            assert batch
            until = refill_at if queue else 0
            if hardware.fixed_shapes and is_fast:
                draw_fixed(batch, draws, until)
            else:
                draw_shrinking(batch, draws, until)
            batch = batch or None  # an empty one would hold on to its cache

    def _admit(self, rows: Sequence[int], request: GenerationRequest, batch: LiveRows | None) -> LiveRows:
        """The batch with these rows of the request added, or a new one of them."""
        prompts = [request.prompts[row] for row in rows]
        indices = self.decoder.trunk.tensor(rows)
        steps = torch.zeros_like(indices)
        if batch is None:
            decoder = self.decoder.untempered() if request.served else self.decoder
            return LiveRows(decoder.start(prompts, request.max_new_tokens, request.histories), indices, steps)
        assert isinstance(batch.decoding, CachedDecoding)
        batch.decoding.add(prompts)
        return LiveRows(batch.decoding, torch.cat([batch.rows, indices]), torch.cat([batch.steps, steps]))

    def _prepare_draws(self, request: GenerationRequest) -> Draws:
        """Draw each row's random numbers from its own seed, and make room for its tokens."""
        device = self.decoder.hardware.device
        rows = [np.random.default_rng(seed).random(request.max_new_tokens, np.float32) for seed in request.seeds]
        uniforms = torch.from_numpy(np.stack(rows)).to(device)
        vocabulary_size = self.decoder.head.linear.out_features
        is_stop = torch.zeros(vocabulary_size, dtype=torch.bool)
        is_stop[[token for token in request.stop_tokens if token < vocabulary_size]] = True
        is_seen = None
        if request.served and request.served.repetition_penalty != 1:
            is_seen = torch.zeros(len(rows), vocabulary_size, dtype=torch.bool)
            for row, prompt in enumerate(request.prompts):
                is_seen[row, list(prompt)] = True
            is_seen = is_seen.to(device)
        return Draws(
            uniforms=uniforms,
            is_stop=is_stop.to(device),
            value_head=request.value_head,
            tokens=torch.zeros_like(uniforms, dtype=torch.long),
            measures=uniforms.new_zeros(*uniforms.shape, 3),
            served=request.served,
            is_seen=is_seen,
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


def _hand_over(request: GenerationRequest, draws: Draws, batch: LiveRows, places: np.ndarray) -> None:
    """Keep the caches of the finished rows that stopped, and pass their responses on while the others are written."""
    for place in places.tolist():
        row = int(batch.rows[place])
        drawn = draws.tokens[row, : int(batch.steps[place]) + 1]
        stops = draws.is_stop[drawn].tolist()
        if True not in stops:
            continue
        response = tuple(drawn[: stops.index(True) + 1].tolist())
        if request.histories and isinstance(batch.decoding, CachedDecoding):
            request.histories.keep(batch.decoding.cache.history(place, request.prompts[row] + response[:-1]))
        if request.on_stop:
            request.on_stop(row, response)


def sample(
    decoder: Decoder, prompts: Sequence[Tokens], seeds: Sequence[int], max_new_tokens: int, stop_tokens: Sequence[int]
) -> list[Sample]:
    """Run the built-in generator on a model that has no tokenizer, such as one that is made up to be timed."""
    request = GenerationRequest(prompts, seeds, max_new_tokens, stop_tokens)
    return draw_samples(BuiltInGenerator(decoder), decoder, request)

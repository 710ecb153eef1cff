"""Running a generator on every process, and turning what it returns into the samples that training uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, get_args

import torch
from torch import Tensor

from rlhf_core.errors import InputError
from rlhf_core.generation.generator import Generation, GenerationRequest, Generator, StopReason
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.encoding import Exchange


@dataclass(frozen=True)
class Sample:
    """A prompt with its sampled response. Each tensor has one number for each response token."""

    exchange: Exchange
    finished: bool  # ended by a stop token and not by the cap
    log_probs: Tensor
    entropies: Tensor
    values: Tensor  # the value head's, if one was given and the generator took them; else zeros
    policy_version: int = field(default=0, kw_only=True)

    @property
    def stop_reason(self) -> StopReason:
        return "stop" if self.finished else "length"

    def to(self, device: torch.device | str) -> Self:
        """A copy on `device`. Unlike views, its tensors do not hold on to their whole batch."""
        return replace(
            self,
            log_probs=self.log_probs.to(device, copy=True),
            entropies=self.entropies.to(device, copy=True),
            values=self.values.to(device, copy=True),
        )


@torch.no_grad()
def draw_samples(generator: Generator, decoder: Decoder, request: GenerationRequest) -> list[Sample]:
    """One sample for each prompt. All processes call this together: each generates a share, and gets the rest."""
    hardware = decoder.hardware
    if generator.is_remote:
        samples = hardware.group.from_first(start_samples(generator, decoder, request))
        return [sample.to(hardware.device) for sample in samples]

    def draw_share(share: slice) -> list[Sample]:
        share_request = replace(request, prompts=request.prompts[share], seeds=request.seeds[share])
        generations = generator.generate(share_request)
        return [sample.to("cpu") for sample in _as_samples(generator, generations, share_request, hardware.device)]

    with hardware.inference(decoder.model, sampling=True):
        if hardware.group.size == 1:
            return _as_samples(generator, generator.generate(request), request, hardware.device)
        samples = hardware.group.work_on_share([1] * len(request.prompts), draw_share)
    return [sample.to(hardware.device) for sample in hardware.group.join(samples)]


def start_samples(generator: Generator, decoder: Decoder, request: GenerationRequest) -> Callable[[], list[Sample]]:
    """Begin `draw_samples`, after which the weights may change. Only a remote generator has not finished by then.

    The returned function waits for the samples, and gives them on the CPU. Any thread of the first process may call it.
    """
    if generator.is_remote:
        generations = generator.start(request)
        return lambda: _as_samples(generator, generations.result(), request, "cpu")
    samples = [sample.to("cpu") for sample in draw_samples(generator, decoder, request)]
    return lambda: samples


def _as_samples(
    generator: Generator, generations: Sequence[Generation], request: GenerationRequest, device: torch.device | str
) -> list[Sample]:
    """Check a generator's responses, and fill in what it left out."""
    fault = _find_fault(generations, request)
    if fault:
        raise InputError(f"The generator {type(generator).__name__} returned {fault}. Correct its `generate`.")

    def as_tensor(numbers: Tensor | Sequence[float]) -> Tensor:
        return torch.as_tensor(numbers, dtype=torch.float32, device=device)

    samples = []
    for prompt, generation in zip(request.prompts, generations, strict=True):
        exchange = Exchange(prompt, tuple(map(int, generation.tokens)))
        log_probs = as_tensor(generation.log_probs)
        # The mean of -log p over sampled tokens is the entropy, so each is an unbiased estimate of it.
        entropies = -log_probs if generation.entropies is None else as_tensor(generation.entropies)
        values = torch.zeros_like(log_probs) if generation.values is None else as_tensor(generation.values)
        finished = generation.stop_reason == "stop"
        samples.append(
            Sample(exchange, finished, log_probs, entropies, values, policy_version=generation.policy_version)
        )
    return samples


def _find_fault(generations: Sequence[Generation], request: GenerationRequest) -> str | None:
    """Describe the first way in which a generator's responses do not answer the request, if there is one."""
    if len(generations) != len(request.prompts):
        return f"{len(generations)} responses to {len(request.prompts)} prompts"
    for generation in generations:
        length = len(generation.tokens)
        if not 1 <= length <= request.max_new_tokens:
            return f"a response of {length} tokens, where 1 to {request.max_new_tokens} are allowed"
        if generation.stop_reason not in get_args(StopReason):
            return f"the stop reason {generation.stop_reason!r}, which is neither 'stop' nor 'length'"
        for name in ("log_probs", "entropies", "values"):
            numbers = getattr(generation, name)
            if numbers is not None and len(numbers) != length:
                return f"{len(numbers)} `{name}` for a response of {length} tokens"
    return None

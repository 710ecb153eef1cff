"""Sampling answers of uneven length: 8 to each of 4 prompts, or one to each of 16 that share a long system message."""

from dataclasses import dataclass
from functools import partial
from itertools import count

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model

from .turns import OURS, SMOL, Clock, Work, forward_operations, make_prompts

PROMPTS = make_prompts(4, 96, 256)
(SYSTEM_MESSAGE,) = make_prompts(1, 1450, 1450)
AFTER_A_SYSTEM_MESSAGE = [f"{SYSTEM_MESSAGE} {question}" for question in make_prompts(16, 30, 70)]


@dataclass(frozen=True)
class Lengths:
    cap: int
    stop_every: int  # one token of the vocabulary in this many ends an answer

    def stop_tokens(self, vocabulary_size: int) -> list[int]:
        return list(range(0, vocabulary_size, self.stop_every))


def ours(prompts: list[str], answers: int, lengths: Lengths, model: str, clock: Clock) -> None:
    """Sample with the built-in generator until the process is ended."""
    policy = Policy.load(find_model(model), Sampling(format="plain", max_new_tokens=lengths.cap), Hardware())
    policy.stop_tokens = lengths.stop_tokens(policy.model.config.vocab_size)
    repeated = [prompt for prompt in prompts for _ in range(answers)]
    for seed in count():
        exchanges = [episode.reply.exchange for episode in play(policy, repeated, seed)]
        inputs = [exchange.inputs for exchange in exchanges]
        predicted = sum(len(exchange.response) for exchange in exchanges)
        clock.on_step_end(operations=forward_operations(policy.model, inputs, predicted))


def generate(
    prompts: list[str], answers: int, lengths: Lengths, prompts_at_once: int, model: str, clock: Clock
) -> None:
    """Sample with transformers' `generate` until the process is ended."""
    hardware = Hardware()
    folder = find_model(model).folder
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=hardware.dtype).to(hardware.device)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    stops = lengths.stop_tokens(network.config.vocab_size)
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": stops}
    for seed in count():
        torch.manual_seed(seed)
        for start in range(0, len(prompts), prompts_at_once):
            batch = prompts[start : start + prompts_at_once]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(hardware.device)
            outputs = network.generate(**inputs, max_new_tokens=lengths.cap, num_return_sequences=answers, **options)
            tokenizer.batch_decode(outputs)
        clock.on_step_end()


def work(prompts: list[str], answers: int, lengths: Lengths) -> Work:
    sides = {
        "`generate`, all at once": partial(generate, prompts, answers, lengths, len(prompts)),
        "`generate`, a prompt at a time": partial(generate, prompts, answers, lengths, 1),
        OURS: partial(ours, prompts, answers, lengths),
    }
    return Work(SMOL, sides)


SHORT = work(PROMPTS, 8, Lengths(cap=48, stop_every=16))
LONG = work(PROMPTS, 8, Lengths(cap=256, stop_every=64))
SYSTEM = work(AFTER_A_SYSTEM_MESSAGE, 1, Lengths(cap=48, stop_every=16))

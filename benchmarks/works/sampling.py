"""8 answers to each of 4 prompts of 96 to 256 tokens. One token in 16 ends an answer, and the cap is 48."""

from functools import partial
from itertools import count

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import find_model

from .turns import OURS, SMOL, Clock, Work, forward_operations, make_prompts

PROMPTS = make_prompts(4, 96, 256)
ANSWERS = 8
CAP = 48


def stop_tokens(vocabulary_size: int) -> list[int]:
    return list(range(0, vocabulary_size, 16))


def ours(model: str, clock: Clock) -> None:
    """Sample with the built-in generator until the process is ended."""
    policy = Policy.load(find_model(model), Sampling(format="plain", max_new_tokens=CAP), Hardware())
    policy.stop_tokens = stop_tokens(policy.model.config.vocab_size)
    repeated = [prompt for prompt in PROMPTS for _ in range(ANSWERS)]
    for seed in count():
        episodes = [answer.episode for answer in policy.answer(repeated, seed)]
        inputs = [episode.inputs for episode in episodes]
        predicted = sum(len(episode.response) for episode in episodes)
        clock.on_step_end(operations=forward_operations(policy.model, inputs, predicted))


def generate(prompts_at_once: int, model: str, clock: Clock) -> None:
    """Sample with transformers' `generate` until the process is ended."""
    hardware = Hardware()
    folder = find_model(model).folder
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=hardware.dtype).to(hardware.device)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    stops = stop_tokens(network.config.vocab_size)
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": stops}
    for seed in count():
        torch.manual_seed(seed)
        for start in range(0, len(PROMPTS), prompts_at_once):
            batch = PROMPTS[start : start + prompts_at_once]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(hardware.device)
            outputs = network.generate(**inputs, max_new_tokens=CAP, num_return_sequences=ANSWERS, **options)
            tokenizer.batch_decode(outputs)
        clock.on_step_end()


PEERS = {
    "`generate`, all at once": partial(generate, len(PROMPTS)),
    "`generate`, a prompt at a time": partial(generate, 1),
}
WORK = Work(SMOL, PEERS | {OURS: ours})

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

PROMPTS, ANSWERS, CAP, EVERY = make_prompts(4, 96, 256), 8, 48, 16


def ours(model: str, clock: Clock) -> None:
    policy = Policy.load(find_model(model), Sampling(format="plain", max_new_tokens=CAP), Hardware())
    policy.stop_tokens = list(range(0, policy.model.config.vocab_size, EVERY))
    for seed in count():
        episodes = [own.episode for own in policy.answer([text for text in PROMPTS for _ in range(ANSWERS)], seed)]
        predicted = sum(len(episode.response) for episode in episodes)
        clock.on_step_end(operations=forward_operations(policy.model, [e.inputs for e in episodes], predicted))


def generate(together: int, model: str, clock: Clock) -> None:
    hardware, folder = Hardware(), find_model(model).folder
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=hardware.dtype).to(hardware.device)
    tokenizer, stops = (
        AutoTokenizer.from_pretrained(folder, padding_side="left"),
        list(range(0, network.config.vocab_size, EVERY)),
    )
    options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "eos_token_id": stops}
    for seed in count():
        torch.manual_seed(seed)
        for start in range(0, len(PROMPTS), together):
            inputs = tokenizer(PROMPTS[start : start + together], padding=True, return_tensors="pt").to(hardware.device)
            tokenizer.batch_decode(
                network.generate(**inputs, max_new_tokens=CAP, num_return_sequences=ANSWERS, **options)
            )
        clock.on_step_end()


PEERS = {
    "`generate`, all at once": partial(generate, len(PROMPTS)),
    "`generate`, a prompt at a time": partial(generate, 1),
}
WORK = Work(SMOL, PEERS | {OURS: ours})

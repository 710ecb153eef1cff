"""A DPO step on 8 pairs that it has not seen: prompts of 24 to 192 tokens, and answers of 16 to 96."""

from functools import partial
from itertools import count
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.source import find_model
from rlhf_core.policy.dpo import DPO
from rlhf_core.policy.settings import OptimizeSettings

from .ppo import LEARNING_RATE
from .turns import CURRENT_TRL, OURS, SMOL, Clock, Work, make_prompts, peer_settings

PAIRS_IN_A_STEP = 8
STEPS = 4  # one epoch, in which each side also runs the reference once on every pair
PROMPTS = make_prompts(STEPS * PAIRS_IN_A_STEP, 24, 192)
ANSWERS = [f" {text}" for text in make_prompts(2 * len(PROMPTS), 16, 96)]
CHOSEN = ANSWERS[0::2]
REJECTED = ANSWERS[1::2]


def ours(model: str, clock: Clock) -> None:
    """Run our DPO until the process is ended."""
    hardware = Hardware()
    sampling = Sampling(format="plain")
    policy = Policy.load(find_model(model), sampling, hardware, trainable=True)
    reference = Policy.load(find_model(model), sampling, hardware)
    comparisons = [
        Comparison(prompt, (Response(chosen), Response(rejected)), (Vote((0, 1)),))
        for prompt, chosen, rejected in zip(PROMPTS, CHOSEN, REJECTED, strict=True)
    ]
    answers = 2 * PAIRS_IN_A_STEP
    settings = OptimizeSettings(algorithm="dpo", steps=STEPS, batch_size=answers, learning_rate=LEARNING_RATE)
    clock.on_step_end()
    dpo = DPO(policy, reference, comparisons, settings, seed=0)
    for number in count(1):
        dpo.step(number)
        clock.on_step_end()


def peer(pairs_in_a_pass: int, model: str, clock: Clock) -> None:
    """Run TRL's DPO until the process is ended."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    folder = str(find_model(model).folder)
    with TemporaryDirectory() as output:
        settings = DPOConfig(
            max_steps=1000,
            per_device_train_batch_size=pairs_in_a_pass,
            gradient_accumulation_steps=PAIRS_IN_A_STEP // pairs_in_a_pass,
            learning_rate=LEARNING_RATE,
            model_init_kwargs={"dtype": torch.float32},
            **peer_settings(output),
        )
        pairs = Dataset.from_dict({"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED})
        tokenizer = AutoTokenizer.from_pretrained(folder)
        trainer = DPOTrainer(folder, args=settings, train_dataset=pairs, processing_class=tokenizer, callbacks=[clock])
    clock.on_step_end()
    trainer.train()


PEERS = {f"TRL 1.20 DPO, {pairs} pair(s) a pass": partial(peer, pairs) for pairs in (1, 4)}
WORK = Work(SMOL, PEERS | {OURS: ours}, trl=CURRENT_TRL, epoch=STEPS)

"""A DPO step on 8 pairs that it has not seen: prompts of 24 to 192 tokens, and answers of 16 to 96."""

from functools import partial
from itertools import count
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms.dpo.step import DPO
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.settings import OptimizeSettings

from .ppo import LEARNING_RATE
from .turns import (
    CURRENT_TRL,
    OURS,
    OURS_IN_SMALL_PASSES,
    SMALL_PASSES,
    SMOL,
    Clock,
    Work,
    forward_operations,
    make_prompts,
    peer_settings,
)

PAIRS_IN_A_STEP = 8
STEPS = 4  # one epoch, in which each side also runs the reference once on every pair
PROMPTS = make_prompts(STEPS * PAIRS_IN_A_STEP, 24, 192)
ANSWERS = [f" {text}" for text in make_prompts(2 * len(PROMPTS), 16, 96)]
CHOSEN = ANSWERS[0::2]
REJECTED = ANSWERS[1::2]


def ours(hardware_settings: HardwareSettings, model: str, clock: Clock) -> None:
    """Run our DPO until the process is ended."""
    hardware = Hardware(hardware_settings)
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
    dpo = DPO(OfflineSource(policy, reference, comparisons, settings, seed=0))
    exchanges = [exchange for example in dpo.examples for exchange in example.exchanges]
    predicted = sum(len(exchange.response) for exchange in exchanges)
    forward = forward_operations(policy.model, [exchange.inputs for exchange in exchanges], predicted)
    for number in count(1):
        dpo.step(number)
        clock.on_step_end(operations=4 * forward / STEPS)  # the reference, and three for training


def peer(model: str, clock: Clock) -> None:
    """Run TRL's DPO until the process is ended. A pair at a time leaves it the least padding, and is its fastest."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    folder = str(find_model(model).folder)
    with TemporaryDirectory() as output:
        settings = DPOConfig(
            max_steps=1000,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=PAIRS_IN_A_STEP,
            learning_rate=LEARNING_RATE,
            model_init_kwargs={"dtype": torch.float32},
            **peer_settings(output),
        )
        pairs = Dataset.from_dict({"prompt": PROMPTS, "chosen": CHOSEN, "rejected": REJECTED})
        tokenizer = AutoTokenizer.from_pretrained(folder)
        trainer = DPOTrainer(folder, args=settings, train_dataset=pairs, processing_class=tokenizer, callbacks=[clock])
    clock.on_step_end()
    trainer.train()


SIDES = {
    "TRL 1.20 DPO": peer,
    OURS: partial(ours, HardwareSettings()),
    OURS_IN_SMALL_PASSES: partial(ours, SMALL_PASSES),
}
WORK = Work(SMOL, SIDES, trl=CURRENT_TRL, epoch=STEPS)

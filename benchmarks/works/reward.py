"""A reward model's epoch on hh_helpful, in steps of 8 pairs.

It takes a seeded sample of RLHF_BENCH_PAIRS pairs (48): on two cores, the whole file would take the peer hours. The
file is in the folder that RLHF_REFERENCE_DATA names. The peer runs a pair at a time, which leaves it the least padding.
"""

import os
import random
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison, as_dicts
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.storage.finding import find_model
from rlhf_core.reward import training
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.runtime.reporter import Reporter

from .turns import (
    CURRENT_TRL,
    OURS,
    OURS_IN_SMALL_PASSES,
    SMALL_PASSES,
    SMOL,
    Clock,
    Work,
    forward_operations,
    peer_settings,
)

BATCH = 8
MAX_TOKENS = 1024
LEARNING_RATE = 2e-5
STEPS = int(os.environ.get("RLHF_BENCH_PAIRS", "48")) // BATCH


def sample_pairs(model: str) -> list[Comparison]:
    """The epoch's pairs. None is too long for `MAX_TOKENS`, since TRL would drop it and we would shorten it."""
    path = Path(os.environ.get("RLHF_REFERENCE_DATA", ""), "hh_helpful/pairs.jsonl")
    if not path.exists():
        sys.exit("Set RLHF_REFERENCE_DATA to a folder that holds hh_helpful/pairs.jsonl, rows of Anthropic's hh-rlhf.")
    pairs = read_preferences(PreferenceSource(source=str(path))).records
    encoder = Encoder(AutoTokenizer.from_pretrained(find_model(model).folder))

    def fits(pair: Comparison) -> bool:
        sequences = encoder.answers([pair.prompt] * len(pair.texts), pair.texts)
        return all(len(tokens) <= MAX_TOKENS for tokens in sequences)

    random.Random(0).shuffle(pairs)
    fitting = filter(fits, pairs)
    return [next(fitting) for _ in range(STEPS * BATCH)]


def ours(hardware_settings: HardwareSettings, name: str, clock: Clock) -> None:
    """Train our reward model for one epoch."""
    model = RewardModel.from_base(find_model(name), Scoring("chat", MAX_TOKENS), Hardware(hardware_settings), seed=0)
    pairs = sample_pairs(name)
    sequences = [model.encode(pair.prompt, text) for pair in pairs for text in pair.texts]
    operations = 3 * forward_operations(model.classifier.model, sequences)

    class ClockReporter(Reporter):
        def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
            clock.on_step_end(operations=operations / STEPS)

    training.SECONDS_BETWEEN_CHECKPOINTS = 10**6  # the waits between turns would count towards it
    with TemporaryDirectory() as folder:
        settings = RewardTraining(batch_size=BATCH, learning_rate=LEARNING_RATE, harden=False)  # as the peer
        training.train_reward_model(model, pairs, settings, 0, Path(folder), ClockReporter())


def conversation(pair: Comparison, rank: int) -> list[dict[str, str]]:
    """The pair's prompt with its chosen response (rank 0) or its rejected one (rank 1), as TRL takes them."""
    response = pair.texts[pair.votes[0].ranks.index(rank)]
    return [*as_dicts(pair.prompt), {"role": "assistant", "content": response}]


def trl(name: str, clock: Clock) -> None:
    """Train TRL's reward model for one epoch."""
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    folder = find_model(name).folder
    rows = [{"chosen": conversation(pair, 0), "rejected": conversation(pair, 1)} for pair in sample_pairs(name)]
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=torch.float32)
    with TemporaryDirectory() as output:
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH, "max_length": MAX_TOKENS}
        settings = RewardConfig(num_train_epochs=1, learning_rate=LEARNING_RATE, **options, **peer_settings(output))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        trainer = RewardTrainer(
            model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[clock]
        )
    assert len(trainer.train_dataset) == len(rows)
    clock.on_step_end()  # loading is not timed
    trainer.train()


SIDES = {
    "TRL 1.20 RewardTrainer": trl,
    OURS: partial(ours, HardwareSettings()),
    OURS_IN_SMALL_PASSES: partial(ours, SMALL_PASSES),
}
WORK = Work(SMOL, SIDES, trl=CURRENT_TRL, epoch=STEPS)

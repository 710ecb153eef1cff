"""A reward model's epoch on hh_helpful, in steps of 8 pairs.

It takes a seeded sample of RLHF_BENCH_PAIRS pairs (48): on two cores, the whole file would take the peer hours. The
file is in the folder that RLHF_REFERENCE_DATA names. The peer runs a pair at a time, which leaves it the least padding.
"""

import os
import random
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.records import Comparison, as_dicts
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.models.encoding import Encoder
from rlhf_core.models.source import find_model
from rlhf_core.reporter import Reporter
from rlhf_core.reward import training
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.settings import RewardTraining

from .turns import OURS, SMOL, Clock, Work, forward_operations, peer_settings

BATCH, LONGEST, LEARNING_RATE = 8, 1024, 2e-5
STEPS = int(os.environ.get("RLHF_BENCH_PAIRS", "48")) // BATCH


def pairs(model: str) -> list[Comparison]:
    """None that is too long, since TRL would drop it and we would shorten it."""
    if not (path := Path(os.environ.get("RLHF_REFERENCE_DATA", ""), "hh_helpful/pairs.jsonl")).exists():
        sys.exit("Set RLHF_REFERENCE_DATA to a folder that holds hh_helpful/pairs.jsonl, rows of Anthropic's hh-rlhf.")
    every, encoder = (
        read_preferences(PreferenceSource(source=str(path))).records,
        Encoder(AutoTokenizer.from_pretrained(find_model(model).folder)),
    )
    random.Random(0).shuffle(every)
    fitting = (c for c in every if max(len(encoder.answer(c.prompt, text, 2**20)) for text in c.texts) <= LONGEST)
    return [next(fitting) for _ in range(STEPS * BATCH)]


def ours(name: str, clock: Clock) -> None:
    class Ticking(Reporter):
        def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
            clock.on_step_end(operations=operations / STEPS)

    model, votes = RewardModel.from_base(find_model(name), Scoring("chat", LONGEST), Hardware(), seed=0), pairs(name)
    sequences = [model.encode(own.prompt, text) for own in votes for text in own.texts]
    operations = 3 * forward_operations(model.classifier.model, sequences)
    training.SECONDS_BETWEEN_CHECKPOINTS = 10**6  # the waits between turns would count towards it
    with TemporaryDirectory() as folder:
        settings = RewardTraining(batch_size=BATCH, learning_rate=LEARNING_RATE, harden=False)  # as the peer
        training.train_reward_model(model, votes, settings, 0, Path(folder), Ticking())


def trl(name: str, clock: Clock) -> None:
    from datasets import Dataset
    from trl import RewardConfig, RewardTrainer

    def side(own: Comparison, place: int) -> list[dict[str, str]]:
        return [*as_dicts(own.prompt), {"role": "assistant", "content": own.texts[own.votes[0].ranks.index(place)]}]

    folder, rows = find_model(name).folder, [{"chosen": side(own, 0), "rejected": side(own, 1)} for own in pairs(name)]
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, dtype=torch.float32)
    with TemporaryDirectory() as output:
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH, "max_length": LONGEST}
        settings = RewardConfig(num_train_epochs=1, learning_rate=LEARNING_RATE, **options, **peer_settings(output))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        trainer = RewardTrainer(
            model, settings, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[clock]
        )
    assert len(trainer.train_dataset) == len(rows)
    clock.on_step_end()
    trainer.train()


WORK = Work(SMOL, {"TRL 1.20 RewardTrainer": trl, OURS: ours}, trl="1.20.0", epoch=STEPS)

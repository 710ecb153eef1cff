"""A critic-free step: 8 answers of 32 tokens to each of 4 prompts, a function as reward, a reference, one update."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.judges.base import Request
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.settings import OptimizeSettings

from .ppo import LEARNING_RATE, Size, forward_cost, rollouts
from .turns import CURRENT_TRL, OURS, SMOL, Clock, Work, make_prompts, peer_settings

SIZE = Size(make_prompts(4, 24, 96), new_tokens=32)
GROUP = 8
BETA = 0.05
ANSWERS = GROUP * len(SIZE.prompts)


class SpaceCounter:
    """`count_spaces` as one of our judges."""

    def score(self, requests: Sequence[Request]) -> list[float]:
        return count_spaces([text for request in requests for text in request.responses])


def count_spaces(completions: list[str], **others: object) -> list[float]:
    """The reward of both sides, which takes next to no time."""
    return [float(text.count(" ")) for text in completions]


def settings_for(algorithm: str, *, overlap: bool = False) -> OptimizeSettings:
    options = {"batch_size": ANSWERS, "group_size": GROUP, "epochs": 1, "learning_rate": LEARNING_RATE}
    return OptimizeSettings(algorithm=algorithm, kl={"beta": BETA}, overlap=overlap, **options)


def ours(algorithm: str, model: str, clock: Clock) -> None:
    """Run our `rloo` or `grpo` until the process is ended."""
    source = rollouts(model, SIZE, SpaceCounter(), settings_for(algorithm), Hardware())
    objective = make_objective(source)
    for number in count(1):
        cost = forward_cost(source, objective.step(number).audit)
        clock.on_step_end(operations=5 * cost.policy)  # sampling, the reference, and three for training


def peer(algorithm: str, model: str, clock: Clock) -> None:
    """Run TRL's RLOO or GRPO until the process is ended."""
    import trl
    from datasets import Dataset

    folder = str(find_model(model).folder)
    with TemporaryDirectory() as output:
        settings = getattr(trl, f"{algorithm.upper()}Config")(
            max_steps=1000,
            per_device_train_batch_size=GROUP,
            gradient_accumulation_steps=len(SIZE.prompts),
            num_generations=GROUP,
            max_completion_length=SIZE.new_tokens,
            generation_kwargs={"min_new_tokens": SIZE.new_tokens},
            beta=BETA,
            learning_rate=LEARNING_RATE,
            model_init_kwargs={"dtype": torch.float32},
            **peer_settings(output),
        )
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        prompts = Dataset.from_dict({"prompt": SIZE.prompts})
        trainer_class = getattr(trl, f"{algorithm.upper()}Trainer")
        trainer = trainer_class(folder, count_spaces, settings, prompts, processing_class=tokenizer, callbacks=[clock])
    trainer.train()


def work(algorithm: str) -> Work:
    sides = {f"TRL 1.20 {algorithm.upper()}": partial(peer, algorithm), OURS: partial(ours, algorithm)}
    return Work(SMOL, sides, trl=CURRENT_TRL)

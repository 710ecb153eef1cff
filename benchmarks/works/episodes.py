"""A GRPO step on episodes of four turns: three calls, each with a result of 40 words, and then an answer.

It has 8 episodes for each of 2 prompts, a reference and one update. Both sides get the same class, and the same model:
SmolLM2 with Qwen 2.5's template, which TRL knows, after a little fine-tuning to play the four turns.
"""

import random
import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoTokenizer

from rlhf_core.data.records import Message, PromptRow, as_messages
from rlhf_core.data.tools import with_calls
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.environments.environment import ToolsAndUser, rows_to_play
from rlhf_core.environments.settings import EnvironmentSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.own_reward import OwnReward
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.algorithms.sft import SFT
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings, SftSettings

from .ppo import LEARNING_RATE
from .rloo import BETA, GROUP
from .turns import BUILD, CURRENT_TRL, OURS, SMOL, WORDS, Clock, Work, forward_operations, make_prompts, peer_settings

PROMPTS = make_prompts(2, 24, 96)
PAGES = 3
WORDS_ON_A_PAGE = 40
SAMPLING = Sampling(max_new_tokens=48)
DEMONSTRATIONS = 32
ROWS_IN_A_PASS = 2  # of TRL's. With 8 it takes over 18 GB
DRAW = random.Random(0)


class Book:
    """Every episode has other pages, so none shares more than its first turn with another."""

    def reset(self, **row: object) -> None:
        self._read: list[str] = []

    def read(self, page: int) -> str:
        """Read one page of the book.

        Args:
            page: The page's number.
        """
        self._read.append(" ".join(DRAW.choices(WORDS, k=WORDS_ON_A_PAGE)))
        return self._read[-1] + (f". Go on to page {page + 1}." if len(self._read) < PAGES else ". The end.")

    def get_reward(self) -> float:
        return float(" ".join(self._read).count("house"))


ENVIRONMENT = EnvironmentSettings(factory=Book, max_turns=PAGES + 1)


def fine_tuned(model: str) -> Path:
    """The folder of a model that reads the three pages and then answers. It is made once."""
    folder = BUILD / f"episodes-{Path(model).name}"
    if folder.exists():
        return folder
    policy = Policy.load(find_model(model), SAMPLING, Hardware(), trainable=True)
    template = BUILD / f"trl-{CURRENT_TRL}/trl/chat_templates/qwen2_5.jinja"
    policy.encoder.tokenizer.chat_template = template.read_text()
    exchanges = []
    for row in rows_to_play(map(PromptRow, make_prompts(DEMONSTRATIONS, 4, 40)), ENVIRONMENT):
        messages = as_messages(row.prompt)
        book = Book()
        book.reset()
        for page in range(1, PAGES + 1):
            call = with_calls("", {"name": "read", "arguments": {"page": page}})
            exchanges.append(policy.exchange(messages, call))
            messages += (Message("assistant", call), Message("tool", book.read(page)))
        exchanges.append(policy.exchange(messages, "It is a story about two people and their old house."))
    settings = SftSettings(learning_rate=2e-4, batch_size=6).as_optimisation(len(exchanges))
    objective = SFT(policy, settings, 0, exchanges)
    for number in range(1, settings.steps + 1):
        objective.step(number)
    policy.save(folder)
    return folder


def ours(model: str, clock: Clock) -> None:
    """Run our `grpo` until the process is ended."""
    source = find_model(str(fine_tuned(model)))
    policy, reference = (Policy.load(source, SAMPLING, Hardware(), trainable=flag) for flag in (True, False))
    sizes = {"batch_size": GROUP * len(PROMPTS), "group_size": GROUP}
    settings = OptimizeSettings(algorithm="grpo", kl={"beta": BETA}, learning_rate=LEARNING_RATE, **sizes)
    rows = rows_to_play(map(PromptRow, PROMPTS), ENVIRONMENT)
    anchors = Anchors(reference, reference)
    objective = make_objective(
        RolloutSource(policy, anchors, OwnReward(), rows, settings, seed=0, environment=ToolsAndUser(ENVIRONMENT))
    )
    for number in count(1):
        step = objective.step(number)
        print(f"  Ours: {step.metrics['episode/calls']:.2f} calls an episode.", file=sys.stderr)
        conversations = [tuple(Message(**turn) for turn in row["conversation"][:-1]) for row in step.audit]
        predicted = sum(len(row["tokens"]) for row in step.audit)
        operations = forward_operations(policy.model, policy.encode(conversations), predicted)
        clock.on_step_end(operations=5 * operations)  # sampling, the reference, and three for training


def peer(model: str, clock: Clock) -> None:
    """Run TRL's GRPO until the process is ended."""
    import trl
    from datasets import Dataset

    def count_calls(completions: list[list[dict]], **others: object) -> list[float]:
        calls = sum(turn["role"] == "tool" for turns in completions for turn in turns) / len(completions)
        print(f"  TRL: {calls:.2f} calls an episode.", file=sys.stderr)
        return [0.0] * len(completions)

    folder = str(fine_tuned(model))
    with TemporaryDirectory() as output:
        settings = trl.GRPOConfig(
            max_steps=1000,
            per_device_train_batch_size=ROWS_IN_A_PASS,
            gradient_accumulation_steps=GROUP * len(PROMPTS) // ROWS_IN_A_PASS,
            num_generations=GROUP,
            max_completion_length=384,  # of a whole episode
            max_tool_calling_iterations=PAGES,
            generation_kwargs={"max_new_tokens": SAMPLING.max_new_tokens},
            beta=BETA,
            learning_rate=LEARNING_RATE,
            model_init_kwargs={"dtype": torch.float32},
            **peer_settings(output),
        )
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        prompts = Dataset.from_dict({"prompt": [[{"role": "user", "content": prompt}] for prompt in PROMPTS]})
        trainer = trl.GRPOTrainer(
            folder,
            count_calls,
            settings,
            prompts,
            processing_class=tokenizer,
            callbacks=[clock],
            environment_factory=Book,
        )
    trainer.train()


WORK = Work(SMOL, {"TRL 1.20 GRPO": peer, OURS: ours}, trl=CURRENT_TRL)

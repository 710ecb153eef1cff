"""A PPO iteration: a reward model and a separate critic of the policy's size, two epochs, every answer at full length.

The peer is TRL 1.12, the last with PPO.
"""

from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.model import ModelScorer
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.reward.model import RewardModel, Scoring

from .turns import OURS, SMOL, Clock, Work, forward_operations, make_prompts, peer_settings

EPOCHS = 2
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Size:
    """How much a step samples: this many new tokens after each prompt."""

    prompts: list[str]
    new_tokens: int


@dataclass(frozen=True)
class ForwardCost:
    """The operations in one forward pass over a step's answers."""

    trunk: float  # of a model with no output layer, such as a critic or a reward model
    policy: float


def write_reward_model(model: str, folder: str) -> None:
    """Save `model` with an untrained score head, for either side to load."""
    RewardModel.from_base(find_model(model), Scoring("plain", 1024), Hardware(), seed=0).save(Path(folder))


def rollouts(model: str, size: Size, reward: object, settings: OptimizeSettings, hardware: Hardware) -> RolloutSource:
    """Load the policy and its reference. The policy has no stop token, so every answer is at full length."""
    sampling = Sampling(format="plain", max_new_tokens=size.new_tokens)
    policy = Policy.load(find_model(model), sampling, hardware, trainable=True)
    reference = Policy.load(find_model(model), sampling, hardware, trainable=False)
    policy.stop_tokens = []
    rows = [PromptRow(prompt) for prompt in size.prompts]
    return RolloutSource(policy, Anchors(reference, reference), reward, rows, settings, seed=0)


def forward_cost(source: RolloutSource, audit: list[dict]) -> ForwardCost:
    """Count the operations of a forward pass over the answers in a step's audit table."""
    policy = source.policy
    inputs = [policy.encode([row["prompt"]])[0] + tuple(row["tokens"][:-1]) for row in audit]
    predicted = sum(len(row["tokens"]) for row in audit)
    assert predicted == len(audit) * policy.sampling.max_new_tokens
    return ForwardCost(forward_operations(policy.model, inputs), forward_operations(policy.model, inputs, predicted))


def ours(size: Size, model: str, clock: Clock) -> None:
    """Run our PPO until the process is ended."""
    hardware = Hardware()
    with TemporaryDirectory() as folder:
        write_reward_model(model, folder)
        reward = ModelScorer(RewardModel.load(find_model(folder), hardware))
    as_the_peer = {"epochs": EPOCHS, "group_size": 1, "gae_lambda": 0.95, "critic": {"kind": "separate"}}
    settings = OptimizeSettings(batch_size=len(size.prompts), learning_rate=LEARNING_RATE, **as_the_peer)
    source = rollouts(model, size, reward, settings, hardware)
    ppo = make_objective(source)
    for number in count(1):
        cost = forward_cost(source, ppo.step(number).audit)
        rollout = 2 * cost.policy + cost.trunk  # sampling, the reference and the reward model
        training = 3 * EPOCHS * (cost.policy + cost.trunk)  # the policy and the critic
        clock.on_step_end(operations=rollout + training)


def trl(size: Size, micro_batch: int, model: str, clock: Clock) -> None:
    """Run TRL's PPO, with `micro_batch` rows in a pass, until the process is ended."""
    from datasets import Dataset
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    with TemporaryDirectory() as folder:
        write_reward_model(model, folder)
        shared = peer_settings(folder)
        rows = len(size.prompts)
        frozen = torch.bfloat16 if shared["bf16"] else torch.float32
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        prompts = Dataset.from_dict({"input_ids": tokenizer(size.prompts)["input_ids"]})
        settings = PPOConfig(
            total_episodes=rows * 1000,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=rows // micro_batch,
            local_rollout_forward_batch_size=rows,
            num_mini_batches=1,
            num_ppo_epochs=EPOCHS,
            learning_rate=LEARNING_RATE,
            response_length=size.new_tokens,
            temperature=1.0,
            num_sample_generations=0,
            **shared,
        )
        trainer = PPOTrainer(
            args=settings,
            processing_class=tokenizer,
            model=AutoModelForCausalLM.from_pretrained(find_model(model).folder, dtype=torch.float32),
            ref_model=AutoModelForCausalLM.from_pretrained(find_model(model).folder, dtype=frozen),
            reward_model=AutoModelForSequenceClassification.from_pretrained(folder, dtype=frozen),
            value_model=AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32),
            train_dataset=prompts,
            eval_dataset=prompts,
            callbacks=[clock],
        )
    trainer.train()


def work(model: str, size: Size, micro_batches: list[int]) -> Work:
    """Our side, and one side of TRL for each size of micro-batch."""
    peers = {f"TRL 1.12 PPO, {rows} rows a pass": partial(trl, size, rows) for rows in micro_batches}
    return Work(model, peers | {OURS: partial(ours, size)}, trl="1.12.0")


A = work("distilbert/distilgpt2", Size(make_prompts(32, 4, 16), 24), [32, 16])
B = work(SMOL, Size(make_prompts(16, 24, 96), 32), [8])  # a second peer beside these would not fit 24 GB

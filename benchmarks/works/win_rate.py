"""The training time in which GRPO takes distilgpt2 to a given win rate over itself, here and in TRL.

The task is to continue the opening of a review favourably. A sentiment classifier is the reward, and on other openings
it is gold. Each side tries the same learning rates on validation prompts. Its quickest is then run on new seeds, and
judged on test prompts. Only training steps are timed.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from transformers import AutoTokenizer, TrainerCallback, TrainerControl

from rlhf_core.api import load_reward
from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.episodes.play import play
from rlhf_core.episodes.types import Turn
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Request
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings

from .turns import OURS, peer_settings

POLICY = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
OPENINGS = Path(__file__).resolve().parents[2] / "flows/recipes/review_openings.txt"
SAMPLING = Sampling(format="plain", max_new_tokens=16)
ANSWERS = 32  # in a step
GROUP = 8
GOLD_PROMPTS = 128
TARGET = 0.9
MAX_KL = 15.0  # without a limit, the quickest way to win is to repeat one phrase
MAX_STEPS = 16
LEARNING_RATES = (2e-4, 4e-4, 1e-4)
TUNING_SEED = 0
TEST_SEEDS = (1, 2, 3)


class Sentiment:
    """The classifier, as one of our judges and as one of TRL's reward functions."""

    def __init__(self) -> None:
        self._model = load_reward(CLASSIFIER, label="POSITIVE")

    def of_texts(self, prompts: Sequence[object], completions: Sequence[str], **others: object) -> list[float]:
        return self._model.score(list(prompts), completions)

    def score(self, requests: Sequence[Request]) -> list[float]:
        return self.of_texts([request.prompt for request in requests], [request.responses[0] for request in requests])


@dataclass(frozen=True)
class Task:
    prompts: list[str]
    reward: Sentiment


class Gold:
    """Compares a model with the original on fixed prompts. It samples from a copy, so both sides are judged alike."""

    def __init__(self, prompts: list[str], judge: Sentiment) -> None:
        self._prompts = prompts
        self._judge = judge
        self._original = Policy.load(find_model(POLICY), SAMPLING, Hardware())
        self._copy = Policy.load(find_model(POLICY), SAMPLING, Hardware())
        self._original_scores = self._scores([one.reply for one in play(self._original, prompts, seed=0)])

    def answers_of(self, model: nn.Module) -> list[Turn]:
        self._copy.model.load_state_dict(model.state_dict())
        return [one.reply for one in play(self._copy, self._prompts, seed=1)]

    def win_rate(self, answers: list[Turn]) -> float:
        pairs = zip(self._scores(answers), self._original_scores, strict=True)
        return statistics.fmean(score > original for score, original in pairs)

    def kl(self, answers: list[Turn]) -> float:
        sampled = torch.cat([answer.log_probs for answer in answers])
        original = self._original.decoder.log_probs([answer.exchange for answer in answers])
        return float((sampled - original).sum()) / len(answers)

    def _scores(self, answers: list[Turn]) -> list[float]:
        return self._judge.of_texts(self._prompts, [answer.text for answer in answers])


class Race(TrainerCallback):
    """Adds up one run's training time, and says when the run is over. `result` is infinite if it missed the target."""

    def __init__(self, gold: Gold, time_limit: float = math.inf) -> None:
        self.result = math.inf
        self.summary = "did not reach the target in time"
        self._gold = gold
        self._time_limit = time_limit
        self._seconds = 0.0
        self._steps = 0

    def on_step_begin(self, *args: object, **options: object) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: object, state: object, control: TrainerControl, **options: nn.Module) -> None:
        control.should_training_stop = self.is_over_after_step(options["model"])

    def is_over_after_step(self, model: nn.Module) -> bool:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self._seconds += time.perf_counter() - self._started
        self._steps += 1
        if self._seconds > self._time_limit:
            return True
        answers = self._gold.answers_of(model)
        win_rate = self._gold.win_rate(answers)
        if win_rate < TARGET:
            return self._steps >= MAX_STEPS
        kl = self._gold.kl(answers)
        self.summary = f"won {win_rate:.0%} at KL {kl:.1f}, after {self._steps} steps and {self._seconds:.1f} s"
        if kl <= MAX_KL:
            self.result = self._seconds
        return True


def ours(task: Task, learning_rate: float, seed: int, race: Race) -> None:
    """Run our GRPO until the race is over. Like TRL's by default, it has no KL penalty."""
    policy = Policy.load(find_model(POLICY), SAMPLING, Hardware(), trainable=True)
    sizes = {"batch_size": ANSWERS, "group_size": GROUP, "epochs": 1}
    settings = OptimizeSettings(algorithm="grpo", learning_rate=learning_rate, grpo={"reference": False}, **sizes)
    rows = [PromptRow(prompt) for prompt in task.prompts]
    grpo = make_objective(RolloutSource(policy, Anchors(None, None), task.reward, rows, settings, seed))
    for number in count(1):
        race.on_step_begin()
        grpo.step(number)
        if race.is_over_after_step(policy.model):
            return


def peer(task: Task, learning_rate: float, seed: int, race: Race) -> None:
    """Run TRL's GRPO until the race is over."""
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    folder = str(find_model(POLICY).folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left", pad_token="<|endoftext|>")
    prompts = Dataset.from_dict({"prompt": task.prompts})
    with TemporaryDirectory() as output:
        settings = GRPOConfig(
            max_steps=MAX_STEPS,
            per_device_train_batch_size=ANSWERS,
            num_generations=GROUP,
            max_completion_length=SAMPLING.max_new_tokens,
            learning_rate=learning_rate,
            lr_scheduler_type="constant",
            disable_dropout=True,
            seed=seed,
            model_init_kwargs={"dtype": torch.float32},
            **peer_settings(output),
        )
        trainer = GRPOTrainer(
            folder, task.reward.of_texts, settings, prompts, processing_class=tokenizer, callbacks=[race]
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


SIDES: dict[str, Callable[[Task, float, int, Race], None]] = {"TRL 1.20": peer, OURS: ours}


def run(side: str, task: Task, learning_rate: float, seed: int, race: Race) -> float:
    """Run one race, print how it ended, and return its time."""
    SIDES[side](task, learning_rate, seed, race)
    print(f"  {side}, rate {learning_rate:g}, seed {seed}: {race.summary}.", flush=True)
    return race.result


def quickest_rate(side: str, task: Task, validation: Gold) -> float:
    """The learning rate with which this side reaches the target soonest."""
    seconds: dict[float, float] = {}
    for rate in LEARNING_RATES:
        best_so_far = min(seconds.values(), default=math.inf)
        seconds[rate] = run(side, task, rate, TUNING_SEED, Race(validation, time_limit=best_so_far))
    return min(seconds, key=seconds.__getitem__)


def main() -> None:
    openings = OPENINGS.read_text(encoding="utf-8").splitlines()
    random.Random(0).shuffle(openings)
    task = Task(openings[2 * GOLD_PROMPTS :], Sentiment())

    print("Tuning, on validation prompts:", flush=True)
    gold = Gold(openings[:GOLD_PROMPTS], task.reward)
    rates = {side: quickest_rate(side, task, gold) for side in SIDES}

    print("On test prompts:", flush=True)
    gold = Gold(openings[GOLD_PROMPTS : 2 * GOLD_PROMPTS], task.reward)
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    for seed in TEST_SEEDS:
        for side, rate in rates.items():
            seconds[side].append(run(side, task, rate, seed, Race(gold)))
    for side, times in seconds.items():
        print(f"{side} wins {TARGET:.0%} after a median of {statistics.median(times):.1f} s.")


if __name__ == "__main__":
    main()

"""Training one reward model of any kind, from its base model to its saved folder."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from rlhf_core import migrations
from rlhf_core.data.records import Comparison, Prompt
from rlhf_core.data.solutions import Solution
from rlhf_core.distributed.group import Group
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.distributed.state_files import load_state, save_state
from rlhf_core.errors import InputError
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.settings import StoredType
from rlhf_core.models.storage.source import ModelSource
from rlhf_core.reward.calibration import calibrate
from rlhf_core.reward.examples import Example, prepare_examples
from rlhf_core.reward.hardening import spoiled_solutions
from rlhf_core.reward.losses import centring_loss, comparison_loss, plackett_luce_loss, rating_loss
from rlhf_core.reward.marking import DEPTH, marking_loss
from rlhf_core.reward.model import RewardModel, Scoring
from rlhf_core.reward.pairwise import as_orders
from rlhf_core.reward.process import ProcessModel, StepExample
from rlhf_core.reward.settings import RewardTraining
from rlhf_core.runtime.atomic import remove
from rlhf_core.runtime.hashing import generator
from rlhf_core.runtime.reporter import SILENT, Reporter

SECONDS_BETWEEN_CHECKPOINTS = 120
SECONDS_BETWEEN_REPORTS = 2  # a write to the tracking store can take longer than a small model's step
WARMUP_SHARE = 0.1
LINEAR_SCORE_WEIGHT = 3.0  # where a comparison's votes weigh 1
CHECKPOINT_PREFIX = "training-2-step-"  # a folder, in format 2


class HasSequences(Protocol):
    """An example of any kind of reward model: the token sequences that its loss needs scores for."""

    @property
    def sequences(self) -> list[Tokens]: ...


E = TypeVar("E", bound=HasSequences)


@dataclass(frozen=True)
class Fitting:
    """Everything that training one reward model needs. Call it to do the training.

    It is plain data, so that it can be sent to each process of a distributed run.
    """

    base: ModelSource
    settings: RewardTraining
    heads: int
    seed: int
    comparisons: Sequence[Comparison]
    heldout: Sequence[Comparison]  # for calibration
    solutions: Sequence[Solution]  # for a process model
    typical: tuple[Sequence[Prompt], Sequence[str]]  # prompts and answers, on which rewards are normalised
    unvoted: Sequence[tuple[Prompt, str]]  # those of them that hardening may use, since no probe will
    folder: Path  # for checkpoints
    output: Path  # for the finished model, or with LoRA its adapter
    stored_type: StoredType = "base"

    def __call__(self, hardware: Hardware, reporter: Reporter) -> float | None:
        """Train, calibrate, normalise and save the model. Returns the temperature, if one was fitted."""
        settings = self.settings
        scoring = Scoring(
            settings.format,
            settings.max_length,
            heads=self.heads,
            kind=settings.kind,
            sees_reasoning=settings.sees_reasoning,
        )
        model: RewardModel
        if settings.kind == "process":
            model = ProcessModel.from_base(self.base, scoring, hardware, self.seed, settings.lora)
            self._train_on_steps(model, reporter)
            temperature = None
        else:
            model = RewardModel.from_base(self.base, scoring, hardware, self.seed, settings.lora)
            temperature = self._train_on_votes(model, reporter)

        if settings.kind != "pairwise":  # a pairwise model gives no reward to one answer alone
            prompts, answers = self.typical
            model.normalise(prompts, answers)
        model.save(self.output, self.stored_type, merge=False)
        return temperature

    def _train_on_steps(self, model: ProcessModel, reporter: Reporter) -> None:
        """Train a process model on solutions whose steps are labelled right or wrong."""
        labels = {label for solution in self.solutions for label in solution.labels}
        if len(labels) < 2:
            raise InputError("The training side of `reward.steps` needs both right and wrong steps. Add some.")
        examples = model.examples(self.solutions, reporter)
        spoiled = spoiled_solutions(self.solutions, self.seed) if self.settings.harden else []
        if spoiled:
            examples += model.examples(spoiled)
        fit(model, examples, StepExample.loss, self.settings, self.seed, self.folder, reporter)

    def _train_on_votes(self, model: RewardModel, reporter: Reporter) -> float | None:
        """Train a scalar or pairwise model on comparisons and calibrate it. Returns the temperature, if it has one."""
        comparisons = self.comparisons
        heldout = self.heldout
        if self.settings.kind == "pairwise":
            comparisons = as_orders(model, comparisons)
            heldout = as_orders(model, heldout)
        train_reward_model(model, comparisons, self.settings, self.seed, self.folder, reporter, self.unvoted)
        if not self.settings.calibrate:
            return None
        temperature = calibrate(model, heldout)
        if temperature:
            reporter.say(f"  Scores are divided by {temperature:.2f}, the temperature fitted on held-out votes.")
        return temperature


def train_reward_model(
    model: RewardModel,
    comparisons: Sequence[Comparison],
    settings: RewardTraining,
    seed: int,
    folder: Path,
    reporter: Reporter = SILENT,
    unvoted: Sequence[tuple[Prompt, str]] = (),
) -> None:
    """Train the model in place on the comparisons, continuing from the checkpoint in `folder` if there is one.

    `unvoted` are prompts with answers of the policy, which hardening also uses.
    """
    examples = prepare_examples(model, comparisons, settings, seed, reporter, unvoted)

    def loss_of(example: Example, rewards: Tensor) -> Tensor:
        return example_loss(rewards, example, settings)

    fit(model, examples, loss_of, settings, seed, folder, reporter)


def example_loss(rewards: Tensor, example: Example, settings: RewardTraining) -> Tensor:
    """The loss on an example's votes and on hardening's pairs, given the [sequences, heads] rewards of its texts."""
    voted_on = rewards[: len(example.log_lengths)]
    if example.offsets is not None:
        voted_on = voted_on + rewards.new_tensor(example.offsets)[:, None]
    if example.share_good is not None:
        losses = rating_loss(voted_on, example.share_good, settings.label_smoothing)
    elif example.linear_score is not None:
        losses = LINEAR_SCORE_WEIGHT * (voted_on[0] - example.linear_score).square()
    elif not example.targets:
        losses = rewards.new_zeros(rewards.shape[1])
    elif settings.loss == "pairwise":
        losses = comparison_loss(voted_on, example.targets, settings.margin, settings.label_smoothing)
    else:
        losses = plackett_luce_loss(voted_on, example.rankings)
    if example.artefacts:
        losses = losses + comparison_loss(rewards, example.artefacts)
    if example.head_weights is not None:
        losses = losses * losses.new_tensor(example.head_weights)
    return losses.mean()


def accumulate_gradients(
    model: RewardModel, batch: Sequence[E], loss: Callable[[E, Tensor], Tensor], optimiser: Optimiser, centring: float
) -> float:
    """Add the gradient of the batch's mean loss, never splitting an example. Returns that loss without centring."""
    total = 0.0
    for part in model.classifier.passes([example.sequences for example in batch]):
        examples = batch[part.rows]
        weight = part.weight / len(batch)
        sequences = [sequence for example in examples for sequence in example.sequences]
        if any(map(_marks, examples)):
            reading = model.classifier.read_padded(sequences, DEPTH)
            scores = reading.logits
            mismarked = torch.stack(_marking_losses(examples, reading.states)).sum()
        else:
            scores = model.forward(sequences)
            mismarked = scores.new_zeros(())
        by_example = scores.split([len(example.sequences) for example in examples])
        losses = [loss(example, rewards) for example, rewards in zip(examples, by_example, strict=True)]
        misfit = torch.stack(losses).sum() + mismarked
        off_centre = torch.stack([centring_loss(rewards).mean() for rewards in by_example]).sum()
        optimiser.backward(weight * (misfit + centring * off_centre))
        total += weight * float(misfit.detach())
    return model.classifier.hardware.group.total({"loss": total})["loss"]


def _marks(example: HasSequences) -> list[np.ndarray]:
    return example.marks if isinstance(example, Example) else []


def _marking_losses(examples: Sequence[HasSequences], states: Sequence[Tensor]) -> list[Tensor]:
    """The loss of each example that has marks, given the hidden states of all the examples' sequences."""
    losses = []
    start = 0
    for example in examples:
        end = start + len(example.sequences)
        if _marks(example):
            losses.append(marking_loss(states[start:end], _marks(example)))
        start = end
    return losses


def fit(
    model: RewardModel,
    examples: Sequence[E],
    loss_of: Callable[[E, Tensor], Tensor],
    settings: RewardTraining,
    seed: int,
    folder: Path,
    reporter: Reporter = SILENT,
) -> None:
    """Train in place on examples of any kind, continuing from the checkpoint in `folder` if there is one."""
    hardware = model.classifier.hardware
    network = model.classifier.model
    centring = 0.0 if settings.kind == "process" else settings.centring  # a step's logit has a level of its own
    default_rate = 1e-4 if network.num_parameters(only_trainable=True) < 50e6 else 2e-5
    hardware.shard(network)
    learning_rate = settings.learning_rate or default_rate
    optimiser = Optimiser("reward model", network.parameters(), hardware, learning_rate, eps=1e-8)
    batches = _batches(len(examples), settings, seed)

    done = _restore(optimiser, folder, hardware.group)
    if done:
        reporter.say(f"  Resuming after step {done}.")
    saved_at = reported_at = time.monotonic()
    unreported: dict[int, dict[str, float]] = {}
    reporter.progress("Training", done, len(batches))
    for step in range(done + 1, len(batches) + 1):
        batch = [examples[index] for index in batches[step - 1]]
        loss = accumulate_gradients(model, batch, loss_of, optimiser, centring)
        norm = optimiser.step(_schedule(step, len(batches)))
        unreported[step] = {"reward_model/train_loss": loss, "reward_model/grad_norm": norm}
        save_is_due = hardware.group.broadcast(time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS)
        if save_is_due or step == len(batches) or time.monotonic() - reported_at >= SECONDS_BETWEEN_REPORTS:
            reporter.curves(unreported)
            unreported = {}
            reported_at = time.monotonic()
        if save_is_due:
            _save(optimiser, step, folder, hardware.group)
            reporter.saved()
            saved_at = time.monotonic()
        reporter.progress("Training", step, len(batches), f"loss {loss:.3f}")


def _batches(count: int, settings: RewardTraining, seed: int) -> list[np.ndarray]:
    """The indices of each step's examples. Every epoch has an order of its own."""
    size = settings.batch_size_for(count)
    orders = [generator(seed, "epoch", epoch).permutation(count) for epoch in range(settings.epochs)]
    return [order[start : start + size] for order in orders for start in range(0, count, size)]


def _save(optimiser: Optimiser, step: int, folder: Path, group: Group) -> None:
    """Write a checkpoint of the weights and the optimiser's state, and remove the one before."""
    older = [*folder.glob(f"{CHECKPOINT_PREFIX}*"), folder / migrations.REWARD_CHECKPOINT_FILE]
    with group.atomic_folder(folder / f"{CHECKPOINT_PREFIX}{step:08d}") as draft:
        save_state(optimiser.state(), draft, group)
    if group.is_main:
        for path in older:
            remove(path)


def _restore(optimiser: Optimiser, folder: Path, group: Group) -> int:
    """Load the newest checkpoint, and return the number of steps that it has had. That is 0 if there is none."""
    newest = group.broadcast(max(folder.glob(f"{CHECKPOINT_PREFIX}*"), default=None))
    if newest:
        optimiser.restore(load_state(newest, optimiser.state()))
        return int(newest.name.removeprefix(CHECKPOINT_PREFIX))
    if not group.broadcast((folder / migrations.REWARD_CHECKPOINT_FILE).exists()):
        return 0
    state = load_file(folder / migrations.REWARD_CHECKPOINT_FILE)
    step = int(state.pop("step"))
    optimiser.restore(state)
    return step


def _schedule(step: int, steps: int) -> float:
    """The share of the learning rate that a step uses: linear warm-up, then linear decay."""
    warmup = max(1, round(WARMUP_SHARE * steps))
    return min(step / warmup, (steps - step + 1) / (steps - warmup + 1))

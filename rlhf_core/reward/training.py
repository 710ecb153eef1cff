"""Fitting a reward model to comparisons."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf_core.atomic import atomic_path
from rlhf_core.data.records import Comparison
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.hashing import generator
from rlhf_core.kernels.blocks import text_layers
from rlhf_core.models.encoding import Tokens
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.examples import Example, prepare_examples
from rlhf_core.reward.losses import centring_loss, comparison_loss, plackett_luce_loss, rating_loss
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.settings import RewardTraining

SECONDS_BETWEEN_CHECKPOINTS = 120
WARMUP_SHARE = 0.1


class HasSequences(Protocol):
    """An example of any kind of reward model: the token sequences that its loss needs scores for."""

    @property
    def sequences(self) -> list[Tokens]: ...


E = TypeVar("E", bound=HasSequences)


def train_reward_model(
    model: RewardModel,
    comparisons: Sequence[Comparison],
    settings: RewardTraining,
    seed: int,
    folder: Path,
    reporter: Reporter = SILENT,
) -> None:
    """Train the model in place on the comparisons, continuing from the checkpoint in `folder` if there is one."""
    examples = prepare_examples(model, comparisons, settings, seed, reporter)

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
        scores = model.forward([sequence for example in examples for sequence in example.sequences])
        by_example = scores.split([len(example.sequences) for example in examples])
        losses = [loss(example, rewards) for example, rewards in zip(examples, by_example, strict=True)]
        misfit = torch.stack(losses).sum()
        off_centre = torch.stack([centring_loss(rewards).mean() for rewards in by_example]).sum()
        optimiser.backward(weight * (misfit + centring * off_centre))
        total += weight * float(misfit.detach())
    return model.classifier.hardware.group.total({"loss": total})["loss"]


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
    hardware.shard(text_layers(network))
    learning_rate = settings.learning_rate or default_rate
    optimiser = Optimiser("reward model", network.parameters(), hardware, learning_rate, eps=1e-8)
    batches = _batches(len(examples), settings, seed)

    checkpoint = folder / "training-1.safetensors"
    done = 0
    if hardware.group.broadcast(checkpoint.exists()):
        done = _restore(optimiser, checkpoint)
        reporter.say(f"  Resuming after step {done}.")
    saved_at = time.monotonic()
    reporter.progress("Training", done, len(batches))
    for step in range(done + 1, len(batches) + 1):
        batch = [examples[index] for index in batches[step - 1]]
        loss = accumulate_gradients(model, batch, loss_of, optimiser, centring)
        norm = optimiser.step(_schedule(step, len(batches)))
        reporter.metrics({"reward_model/train_loss": loss, "reward_model/grad_norm": norm}, step)
        if hardware.group.broadcast(time.monotonic() - saved_at >= SECONDS_BETWEEN_CHECKPOINTS):
            state = optimiser.state(weights=True) | {"step": torch.tensor(step)}
            if hardware.group.is_main:
                with atomic_path(checkpoint) as draft:
                    save_file(state, draft)
            del state
            reporter.saved()
            saved_at = time.monotonic()
        reporter.progress("Training", step, len(batches), f"loss {loss:.3f}")


def _batches(count: int, settings: RewardTraining, seed: int) -> list[np.ndarray]:
    """The indices of each step's examples. Every epoch has an order of its own."""
    size = settings.batch_size_for(count)
    orders = [generator(seed, "epoch", epoch).permutation(count) for epoch in range(settings.epochs)]
    return [order[start : start + size] for order in orders for start in range(0, count, size)]


def _restore(optimiser: Optimiser, checkpoint: Path) -> int:
    """Load the weights and the optimiser's state, and return the number of steps that they have had."""
    state = load_file(checkpoint)
    step = int(state.pop("step"))
    optimiser.restore(state)
    return step


def _schedule(step: int, steps: int) -> float:
    """The share of the learning rate that a step uses: linear warm-up, then linear decay."""
    warmup = max(1, round(WARMUP_SHARE * steps))
    return min(step / warmup, (steps - step + 1) / (steps - warmup + 1))

"""Fitting a reward model to comparisons."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from rlhf_core.atomic import atomic_path
from rlhf_core.data.records import Comparison, Pair
from rlhf_core.errors import InputError
from rlhf_core.hashing import generator
from rlhf_core.models.encoding import Tokens
from rlhf_core.models.optimiser import Optimiser
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.losses import centring_loss, comparison_loss
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.settings import RewardTraining

SECONDS_BETWEEN_CHECKPOINTS = 120
WARMUP_SHARE = 0.1


@dataclass(frozen=True)
class Example:
    """One comparison: each response encoded once, and all its pairs."""

    sequences: list[Tokens]
    pairs: list[Pair]


def encode_examples(model: RewardModel, comparisons: Sequence[Comparison], reporter: Reporter) -> list[Example]:
    examples, dropped = [], 0
    for comparison in comparisons:
        sequences = [model.encode(comparison.prompt_of(response), response.text) for response in comparison.responses]
        pairs = comparison.pairs()
        usable = [pair for pair in pairs if sequences[pair.first] != sequences[pair.second]]
        dropped += len(pairs) - len(usable)
        if usable:
            examples.append(Example(sequences, usable))
    reporter.metrics({"reward_model/identical_pairs": dropped, "reward_model/comparisons": len(examples)})
    if dropped:
        reporter.say(
            f"  Dropped {dropped} pair(s) whose answers are identical within {model.scoring.max_length} tokens."
        )
    if not examples:
        raise InputError("No training comparison has two different answers. Add data, or raise `reward.max_length`.")
    return examples


def accumulate_gradients(model: RewardModel, batch: Sequence[Example], optimiser: Optimiser, centring: float) -> float:
    """Add the gradient of the batch's mean loss, never splitting a comparison. Returns the mean pair loss."""
    total = 0.0
    for part in model.classifier.hardware.micro_batches([sum(map(len, example.sequences)) for example in batch]):
        examples = batch[part]
        scores = model.forward([sequence for example in examples for sequence in example.sequences])
        rewards = scores.split([len(example.sequences) for example in examples])
        fit = torch.stack([comparison_loss(r, e.pairs) for r, e in zip(rewards, examples, strict=True)]).sum()
        level = torch.stack([centring_loss(r) for r in rewards]).sum()
        optimiser.backward((fit + centring * level) / len(batch))
        total += float(fit.detach())
    return total / len(batch)


def train_reward_model(
    model: RewardModel,
    comparisons: Sequence[Comparison],
    settings: RewardTraining,
    seed: int,
    folder: Path,
    reporter: Reporter = SILENT,
) -> None:
    """Train in place, continuing from the checkpoint in `folder` if there is one."""
    examples = encode_examples(model, comparisons, reporter)
    network, size = model.classifier.model, settings.batch_size
    learning_rate = settings.learning_rate or (1e-4 if network.num_parameters() < 50e6 else 2e-5)
    optimiser = Optimiser("reward model", network.parameters(), model.classifier.hardware, learning_rate, eps=1e-8)
    orders = [generator(seed, "epoch", epoch).permutation(len(examples)) for epoch in range(settings.epochs)]
    batches = [order[start : start + size] for order in orders for start in range(0, len(order), size)]

    checkpoint, done, saved = folder / "training-1.safetensors", 0, time.monotonic()
    if checkpoint.exists():
        state = load_file(checkpoint)
        done = int(state.pop("step"))
        optimiser.restore(state)
        reporter.say(f"  Resuming after step {done}.")
    reporter.progress("Training", done, len(batches))
    for step in range(done + 1, len(batches) + 1):
        loss = accumulate_gradients(model, [examples[i] for i in batches[step - 1]], optimiser, settings.centring)
        norm = optimiser.step(_schedule(step, len(batches)))
        reporter.metrics({"reward_model/train_loss": loss, "reward_model/grad_norm": norm}, step)
        if time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS:
            with atomic_path(checkpoint) as draft:
                save_file(optimiser.state(weights=True) | {"step": torch.tensor(step)}, draft)
            saved = time.monotonic()
        reporter.progress("Training", step, len(batches), f"loss {loss:.3f}")


def _schedule(step: int, steps: int) -> float:
    """Linear warm-up, then linear decay."""
    warmup = max(1, round(WARMUP_SHARE * steps))
    return min(step / warmup, (steps - step + 1) / (steps - warmup + 1))

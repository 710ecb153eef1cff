"""Fitting a reward model to comparisons."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlhf_core.atomic import atomic_path
from rlhf_core.data.records import Comparison
from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.errors import InputError
from rlhf_core.hashing import generator
from rlhf_core.logistic import fit_logistic
from rlhf_core.models.encoding import Tokens
from rlhf_core.reporter import SILENT, Reporter
from rlhf_core.reward.hardening import TIE_WEIGHT, Artefacts, Hardener
from rlhf_core.reward.losses import Ranks, Target, centring_loss, comparison_loss, pair_targets, plackett_luce_loss
from rlhf_core.reward.model import RewardModel
from rlhf_core.reward.settings import RewardTraining

SECONDS_BETWEEN_CHECKPOINTS = 120
WARMUP_SHARE = 0.1


class HasSequences(Protocol):
    @property
    def sequences(self) -> list[Tokens]: ...


E = TypeVar("E", bound=HasSequences)


@dataclass(frozen=True)
class Example:
    """One comparison: each response encoded once, and all its votes."""

    sequences: list[Tokens]
    targets: list[Target]
    rankings: list[Ranks]
    log_lengths: np.ndarray
    offsets: np.ndarray | None = None  # added to the rewards in the loss alone
    head_weights: np.ndarray | None = None
    artefacts: list[Target] = field(default_factory=list)  # hardening's pairs, whose texts follow the responses


def encode_examples(
    model: RewardModel, comparisons: Sequence[Comparison], reporter: Reporter, hardener: Hardener | None = None
) -> list[Example]:
    examples, dropped = [], 0
    for index, comparison in enumerate(comparisons):
        sequences = [model.encode(comparison.prompt_of(response), response.text) for response in comparison.responses]
        dropped += sum(sequences[pair.first] == sequences[pair.second] for pair in comparison.pairs())
        if targets := pair_targets(comparison, sequences):
            rankings, lengths = [vote.ranks for vote in comparison.votes], list(map(len, comparison.texts))
            example = Example(sequences, targets, rankings, np.log1p(lengths))
            if hardener:
                example = _hardened(model, example, comparison, hardener.artefacts(index))
            examples.append(example)
    reporter.metrics({"reward_model/identical_pairs": dropped, "reward_model/comparisons": len(examples)})
    if dropped:
        reporter.say(
            f"  Dropped {dropped} pair(s) whose answers are identical within {model.scoring.max_length} tokens."
        )
    if not examples:
        raise InputError("No training comparison has two different answers. Add data, or raise `reward.max_length`.")
    return examples


def _hardened(model: RewardModel, example: Example, comparison: Comparison, artefacts: Artefacts) -> Example:
    """A text that reads the same as one of the responses is left to the votes."""
    sequences = list(example.sequences)
    targets = []
    for spoiled in artefacts.spoiled:
        sequence = model.encode(comparison.prompt_of(comparison.responses[spoiled.original]), spoiled.text)
        if sequence not in sequences:
            targets.append(Target(spoiled.original, len(sequences), 1.0, 0.0, spoiled.weight))
            sequences.append(sequence)
    tied = [model.encode(comparison.prompt, text) for text in artefacts.tie or ()]
    if tied and not any(sequence in example.sequences for sequence in tied):
        targets.append(Target(len(sequences), len(sequences) + 1, 0.5, 0.0, TIE_WEIGHT))
        sequences += tied
    return replace(example, sequences=sequences, artefacts=targets)


def without_length(examples: Sequence[Example], reporter: Reporter) -> list[Example]:
    """A model of length alone joins the loss, and is then thrown away (a product of experts; Clark et al. 2019)."""
    rows = [(e.log_lengths[t.first] - e.log_lengths[t.second], t.point, t.weight) for e in examples for t in e.targets]
    leads, points, weights = np.array(rows).T
    (slope,) = fit_logistic(leads[:, None], points, weights, ridge=1.0)
    reporter.metrics({"reward_model/length_slope": slope})
    reporter.say(f"  Length alone: twice the characters is worth {slope * np.log(2):+.2f} log-odds. That is left out.")
    return [replace(example, offsets=slope * example.log_lengths) for example in examples]


def _prepare(
    model: RewardModel, comparisons: Sequence[Comparison], settings: RewardTraining, seed: int, reporter: Reporter
) -> list[Example]:
    # A pairwise model's "responses" each hold two answers, so padding one of them would mean nothing.
    hardens = settings.harden and settings.kind == "scalar"
    hardener = Hardener(comparisons, seed, reads_prompt=model.scoring.format != "response") if hardens else None
    examples = encode_examples(model, comparisons, reporter, hardener)
    if settings.margin and not any(target.strength for example in examples for target in example.targets):
        raise InputError(
            "`reward.margin` multiplies each vote's `strength`, and no vote has one. Add it, or remove the key."
        )
    if settings.debias_length:
        examples = without_length(examples, reporter)
    if (heads := model.scoring.heads) > 1:
        # Linear heads on one trunk would converge on the same votes, so each gets its own resample of them.
        draws = generator(seed, "heads").poisson(1.0, (len(examples), heads))
        examples = [replace(example, head_weights=own) for example, own in zip(examples, draws, strict=True)]
    return examples


def example_loss(rewards: Tensor, example: Example, settings: RewardTraining) -> Tensor:
    voted_on = rewards[: len(example.log_lengths)]
    if example.offsets is not None:
        voted_on = voted_on + rewards.new_tensor(example.offsets)[:, None]
    if settings.loss == "pairwise":
        losses = comparison_loss(voted_on, example.targets, settings.margin, settings.label_smoothing)
    else:
        losses = plackett_luce_loss(voted_on, example.rankings)
    if example.artefacts:
        losses = losses + comparison_loss(rewards, example.artefacts)
    return (losses if example.head_weights is None else losses * losses.new_tensor(example.head_weights)).mean()


def accumulate_gradients(
    model: RewardModel, batch: Sequence[E], loss: Callable[[E, Tensor], Tensor], optimiser: Optimiser, centring: float
) -> float:
    """Add the gradient of the batch's mean loss, never splitting an example. Returns that loss without centring."""
    total = 0.0
    for part in model.classifier.passes([example.sequences for example in batch]):
        examples, weight = batch[part.rows], part.weight / len(batch)
        scores = model.forward([sequence for example in examples for sequence in example.sequences])
        rewards = scores.split([len(example.sequences) for example in examples])
        misfit = torch.stack([loss(e, r) for r, e in zip(rewards, examples, strict=True)]).sum()
        level = torch.stack([centring_loss(r).mean() for r in rewards]).sum()
        optimiser.backward(weight * (misfit + centring * level))
        total += weight * float(misfit.detach())
    return model.classifier.hardware.group.total({"loss": total})["loss"]


def train_reward_model(
    model: RewardModel,
    comparisons: Sequence[Comparison],
    settings: RewardTraining,
    seed: int,
    folder: Path,
    reporter: Reporter = SILENT,
) -> None:
    examples = _prepare(model, comparisons, settings, seed, reporter)
    fit(model, examples, lambda own, rewards: example_loss(rewards, own, settings), settings, seed, folder, reporter)


def fit(
    model: RewardModel,
    examples: Sequence[E],
    loss_of: Callable[[E, Tensor], Tensor],
    settings: RewardTraining,
    seed: int,
    folder: Path,
    reporter: Reporter = SILENT,
) -> None:
    """Train in place, continuing from the checkpoint in `folder` if there is one."""
    hardware, centring = model.classifier.hardware, settings.centring * (settings.kind != "process")
    network, size = model.classifier.model, settings.batch_size_for(len(examples))
    learning_rate = settings.learning_rate or (1e-4 if network.num_parameters(only_trainable=True) < 50e6 else 2e-5)
    hardware.shard(network.base_model)
    optimiser = Optimiser("reward model", network.parameters(), hardware, learning_rate, eps=1e-8)
    orders = [generator(seed, "epoch", epoch).permutation(len(examples)) for epoch in range(settings.epochs)]
    batches = [order[start : start + size] for order in orders for start in range(0, len(order), size)]

    checkpoint, done, saved = folder / "training-1.safetensors", 0, time.monotonic()
    if hardware.group.agree(checkpoint.exists()):
        state = load_file(checkpoint)
        done = int(state.pop("step"))
        optimiser.restore(state)
        del state
        reporter.say(f"  Resuming after step {done}.")
    reporter.progress("Training", done, len(batches))
    for step in range(done + 1, len(batches) + 1):
        loss = accumulate_gradients(model, [examples[i] for i in batches[step - 1]], loss_of, optimiser, centring)
        norm = optimiser.step(_schedule(step, len(batches)))
        reporter.metrics({"reward_model/train_loss": loss, "reward_model/grad_norm": norm}, step)
        if hardware.group.agree(time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS):
            state = optimiser.state(weights=True) | {"step": torch.tensor(step)}
            if hardware.group.leads:
                with atomic_path(checkpoint) as draft:
                    save_file(state, draft)
            del state
            reporter.saved()
            saved = time.monotonic()
        reporter.progress("Training", step, len(batches), f"loss {loss:.3f}")


def _schedule(step: int, steps: int) -> float:
    """Linear warm-up, then linear decay."""
    warmup = max(1, round(WARMUP_SHARE * steps))
    return min(step / warmup, (steps - step + 1) / (steps - warmup + 1))

"""The disk that a round needs: what each stage stores for good, and what it holds while it runs."""

import math
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.models.settings import Lora
from rlhf_core.planning.sizing.shapes import RoundModels, Shape
from rlhf_core.recipe import Recipe

STATE_BYTES = 12  # a trained weight and Adam's two moments, in fp32
TOKENIZER_BYTES = 100  # for each token of the vocabulary
TABLE_BYTES = 60  # for each token of a rollout: its text and its log-probabilities
RECORDS_BYTES = 20e6  # of a round's databases, data sets and reports, and the workspace's reserve


@dataclass(frozen=True)
class StageDisk:
    stored: float  # stays until `rlhf gc`, or for good
    temporary: float  # the most that it holds besides


def stored_size(recipe: Recipe, shape: Shape, lora: Lora | None) -> float:
    """The bytes of one checkpoint or version: with `lora`, of the adapter alone."""
    weight_bytes = shape.stored_bytes if recipe.storage.dtype == "base" else 4
    return weight_bytes * trained_parameters(shape, lora) + TOKENIZER_BYTES * shape.vocabulary


def trained_parameters(shape: Shape, lora: Lora | None) -> int:
    return shape.adapter_parameters(lora) if lora else shape.parameters


def disk_by_stage(recipe: Recipe, models: RoundModels, demonstrations: int) -> dict[str, StageDisk]:
    """The stages in the order in which they run, for a round that takes all its steps."""
    policy = models.policy
    whole_policy = stored_size(recipe, policy, lora=None)
    stages = {"start": StageDisk(RECORDS_BYTES + (whole_policy if models.copies_policy else 0), 0)}
    merged = 0.0  # plain copies of adapters, which last until the round ends
    if recipe.sft and models.first_round:
        steps = recipe.sft.as_optimisation(max(1, demonstrations)).steps
        checkpoints = math.ceil(steps / recipe.sft.checkpoint_every)
        stages["sft"] = _training(recipe, policy, recipe.sft.lora, checkpoints, models_trained=1)
    if recipe.sft and recipe.sft.lora:
        merged += whole_policy
    if recipe.optimize.lora and not models.first_round:
        merged += whole_policy

    if models.trained_rewards:
        base = models.reward_base
        lora = recipe.reward.lora
        if recipe.reward.model:
            is_stored_merged = Path(recipe.reward.model).is_dir()
        else:
            is_stored_merged = bool(recipe.sft and recipe.sft.lora)
        versions = models.trained_rewards * stored_size(recipe, base, None if is_stored_merged else lora)
        if recipe.reward.is_ensemble:  # it holds a whole copy of each member
            versions += len(models.rewards) * stored_size(recipe, base, lora=None)
        stages["train-reward"] = StageDisk(versions, merged + 2 * STATE_BYTES * trained_parameters(base, lora))
        if lora:
            merged += models.trained_rewards * stored_size(recipe, base, lora=None)
    if recipe.reward.kind == "pairwise":
        return stages

    settings = recipe.optimize
    models_trained = 2 if settings.has_separate_critic else 1
    training = _training(recipe, policy, settings.lora, _checkpoints(recipe), models_trained)
    tokens_in_a_row = models.prompt_tokens / 10 + recipe.sampling.max_new_tokens
    tables = TABLE_BYTES * settings.steps * settings.batch_size * tokens_in_a_row
    stages["optimize"] = StageDisk(training.stored + tables, merged + training.temporary)
    stages["test"] = StageDisk(0, merged + (whole_policy if settings.lora else 0))
    return stages


def _training(recipe: Recipe, shape: Shape, lora: Lora | None, checkpoints: int, models_trained: int) -> StageDisk:
    """Every checkpoint is stored. The working folder is fullest as one is written beside the last and the best."""
    checkpoint = stored_size(recipe, shape, lora)
    state = models_trained * STATE_BYTES * trained_parameters(shape, lora)
    states = min(2, checkpoints - 1)  # the last checkpoint has none
    # By then the last two are still to be stored, and they take less room than the state that goes.
    working = states * state + min(3, checkpoints) * checkpoint - states * checkpoint
    return StageDisk(checkpoints * checkpoint, working)


def _checkpoints(recipe: Recipe) -> int:
    """A checkpoint is saved every `checkpoint_every` steps, at each evaluation, and at the last step."""
    before_last = recipe.optimize.steps - 1
    every = recipe.optimize.checkpoint_every
    count = 1 + before_last // every
    if recipe.gold_judge:
        count += before_last // recipe.gold.every - before_last // math.lcm(every, recipe.gold.every)
    return count


def peak_disk(stages: dict[str, StageDisk]) -> float:
    """The most that the round has on disk at any time."""
    stored = 0.0
    peak = 0.0
    for stage in stages.values():
        stored += stage.stored
        peak = max(peak, stored + stage.temporary)
    return peak

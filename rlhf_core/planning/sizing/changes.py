"""Finding the savings, and failing those the smallest change, with which a recipe fits in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from operator import attrgetter
from typing import Any

from rlhf_core.models.settings import Lora, is_quantised
from rlhf_core.recipe import Recipe

# How much a change costs the user. Several of one kind cost less than one of the next.
SAME_RESULT = 1
OTHER_TRAINING = 8
LAST_RESORT = 40
FLOORS = {"hardware.micro_batch_tokens": 128, "hardware.sampling_rows": 4}
# These cost only time, so a run takes them by itself, unless the recipe gives them a value.
SAVINGS = (*FLOORS, "hardware.gradient_checkpointing", "hardware.offload")


@dataclass(frozen=True)
class Override:
    key: str
    value: Any
    written: str  # the value as `--set` takes it
    cost: int

    def __str__(self) -> str:
        return f"{self.key}={self.written}"


def savings_that_fit(recipe: Recipe, fits: Callable[[Recipe], bool], *, gpu: bool) -> list[Override] | None:
    """The mildest savings with which the recipe `fits`, of those that a run takes by itself. None if none will do."""
    options = [change for change in _options(recipe, gpu=gpu) if _is_taken_unasked(change, recipe)]
    fitting = [_milder(recipe, list(chosen), fits) for chosen in _sets_of(options) if fits(changed(recipe, chosen))]
    return min(fitting, key=lambda changes: sum(_slowdown(change, recipe) for change in changes), default=None)


def smallest_changes(recipe: Recipe, fits: Callable[[Recipe], bool], *, gpu: bool) -> list[Override] | None:
    """The cheapest changes that the user must make, after which the recipe `fits` with savings. None if none do."""
    options = list(_options(recipe, gpu=gpu))
    savings = [change for change in options if _is_taken_unasked(change, recipe)]

    def fits_with_savings(other: Recipe) -> bool:
        return fits(other) or fits(changed(other, savings))

    sets = _sets_of([change for change in options if change not in savings])
    for chosen in sorted(sets, key=lambda changes: sum(change.cost for change in changes)):
        other = changed(recipe, chosen)
        is_possible = len({change.key for change in chosen}) == len(chosen)
        if is_possible and not (other.is_quantised and other.hardware.shards) and fits_with_savings(other):
            return _milder(recipe, list(chosen), fits_with_savings)
    return None


def changed(recipe: Recipe, changes: Sequence[Override]) -> Recipe:
    return reduce(lambda section, change: _with_value(section, change.key, change.value), changes, recipe)


def _is_taken_unasked(change: Override, recipe: Recipe) -> bool:
    return change.key in SAVINGS and not recipe.sets(change.key)


def _sets_of(options: Sequence[Override]) -> list[tuple[Override, ...]]:
    return [chosen for count in range(len(options) + 1) for chosen in combinations(options, count)]


def _slowdown(change: Override, recipe: Recipe) -> float:
    """A rough measure of the time that a saving costs: 1 for each halving of a size, and 1.5 for any other."""
    return math.log2(attrgetter(change.key)(recipe) / change.value) if change.key in FLOORS else 1.5


def _milder(recipe: Recipe, changes: list[Override], fits: Callable[[Recipe], bool]) -> list[Override]:
    """Double, in turns, each size that was set to its floor, for as long as the recipe still fits."""
    growing = [index for index, change in enumerate(changes) if change.key in FLOORS]
    while growing:
        index = growing.pop(0)
        size = 2 * changes[index].value
        milder = changes.copy()
        milder[index] = replace(changes[index], value=size, written=str(size))
        if size < attrgetter(changes[index].key)(recipe) and fits(changed(recipe, milder)):
            changes = milder
            growing.append(index)
    return changes


def _options(recipe: Recipe, *, gpu: bool) -> Iterator[Override]:
    hardware = recipe.hardware
    if not hardware.gradient_checkpointing:
        yield Override("hardware.gradient_checkpointing", True, "true", SAME_RESULT)
    for key, floor in FLOORS.items():
        if attrgetter(key)(recipe) > floor:
            yield Override(key, floor, str(floor), SAME_RESULT)
    if hardware.world_size > 1 and not hardware.shards:
        yield Override("hardware.strategy", "fsdp", "fsdp", SAME_RESULT)
    if gpu and not hardware.offload and not hardware.shards:
        yield Override("hardware.offload", True, "true", SAME_RESULT)
    if hardware.world_size > 1 and hardware.gather_to_sample:
        yield Override("hardware.gather_to_sample", False, "false", LAST_RESORT)
    if recipe.optimize.has_separate_critic:
        yield Override("optimize.critic.kind", "shared", "shared", OTHER_TRAINING)

    trained = {"optimize": recipe.optimize.lora}
    if recipe.reward.trains_a_model:
        trained["reward"] = recipe.reward.lora
    if recipe.sft:
        trained["sft"] = recipe.sft.lora
    for section, lora in trained.items():
        if lora is None:
            yield Override(f"{section}.lora", Lora(), "{}", OTHER_TRAINING)
        if not is_quantised(lora):
            quantised = (lora or Lora()).model_copy(update={"quantize": "nf4"})
            yield _Quantising(f"{section}.lora", quantised, "nf4", LAST_RESORT)


class _Quantising(Override):
    """It replaces the whole `lora` section here, and is one key of it for the user."""

    def __str__(self) -> str:
        return f"{self.key}.quantize={self.written}"


def _with_value(section: Any, key: str, value: Any) -> Any:
    """A copy of a section, with a new value at a dotted key."""
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with_value(getattr(section, name), rest, value) if rest else value})

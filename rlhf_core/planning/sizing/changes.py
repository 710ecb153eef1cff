"""Finding the smallest change to a recipe that makes it fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any

from rlhf_core.models.settings import Lora, is_quantised
from rlhf_core.recipe import Recipe

# How much a change costs the user. Several of one kind cost less than one of the next.
SAME_RESULT = 1
OTHER_TRAINING = 8
LAST_RESORT = 40
FLOORS = {"micro_batch_tokens": 512, "sampling_rows": 16}  # the lowest that is advised for these `hardware` keys


@dataclass(frozen=True)
class Change:
    key: str
    value: Any
    written: str  # the value as `--set` takes it
    cost: int

    def __str__(self) -> str:
        return f"{self.key}={self.written}"


def smallest_changes(recipe: Recipe, fits: Callable[[Recipe], bool], *, gpu: bool) -> list[Change] | None:
    """The cheapest set of changes with which the recipe `fits`. None if there is none."""
    options = list(_options(recipe, gpu=gpu))
    sets = [chosen for count in range(1, len(options) + 1) for chosen in combinations(options, count)]
    for chosen in sorted(sets, key=lambda changes: sum(change.cost for change in changes)):
        if len({change.key for change in chosen}) < len(chosen):
            continue
        changed = _changed(recipe, chosen)
        if not (changed.is_quantised and changed.hardware.shards) and fits(changed):
            return _milder(recipe, list(chosen), fits)
    return None


def _milder(recipe: Recipe, changes: list[Change], fits: Callable[[Recipe], bool]) -> list[Change]:
    """Double each size that was set to its floor, for as long as the recipe still fits."""
    for index in range(len(changes)):
        while changes[index].key.removeprefix("hardware.") in FLOORS:
            size = 2 * changes[index].value
            milder = changes.copy()
            milder[index] = replace(changes[index], value=size, written=str(size))
            present_size = getattr(recipe.hardware, changes[index].key.removeprefix("hardware."))
            if size >= present_size or not fits(_changed(recipe, milder)):
                break
            changes = milder
    return changes


def _changed(recipe: Recipe, changes: Sequence[Change]) -> Recipe:
    return reduce(lambda section, change: _with_value(section, change.key, change.value), changes, recipe)


def _options(recipe: Recipe, *, gpu: bool) -> Iterator[Change]:
    hardware = recipe.hardware
    if not hardware.gradient_checkpointing:
        yield Change("hardware.gradient_checkpointing", True, "true", SAME_RESULT)
    for name, floor in FLOORS.items():
        if getattr(hardware, name) > floor:
            yield Change(f"hardware.{name}", floor, str(floor), SAME_RESULT)
    if hardware.world_size > 1 and not hardware.shards:
        yield Change("hardware.strategy", "fsdp", "fsdp", SAME_RESULT)
    if gpu and not hardware.offload and not hardware.shards:
        yield Change("hardware.offload", True, "true", SAME_RESULT)
    if hardware.world_size > 1 and hardware.gather_to_sample:
        yield Change("hardware.gather_to_sample", False, "false", LAST_RESORT)
    if recipe.optimize.has_separate_critic:
        yield Change("optimize.critic.kind", "shared", "shared", OTHER_TRAINING)

    trained = {"optimize": recipe.optimize.lora}
    if recipe.reward.trains_a_model:
        trained["reward"] = recipe.reward.lora
    if recipe.sft:
        trained["sft"] = recipe.sft.lora
    for section, lora in trained.items():
        if lora is None:
            yield Change(f"{section}.lora", Lora(), "{}", OTHER_TRAINING)
        if not is_quantised(lora):
            quantised = (lora or Lora()).model_copy(update={"quantize": "nf4"})
            yield _Quantising(f"{section}.lora", quantised, "nf4", LAST_RESORT)


class _Quantising(Change):
    """It replaces the whole `lora` section here, and is one key of it for the user."""

    def __str__(self) -> str:
        return f"{self.key}.quantize={self.written}"


def _with_value(section: Any, key: str, value: Any) -> Any:
    """A copy of a section, with a new value at a dotted key."""
    name, _, rest = key.partition(".")
    return section.model_copy(update={name: _with_value(getattr(section, name), rest, value) if rest else value})

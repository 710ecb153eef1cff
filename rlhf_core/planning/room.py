"""Checking that a round fits its machine's memory and disk, from its models' configurations alone."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.workers.launch import require_devices
from rlhf_core.errors import InputError
from rlhf_core.judges.settings import JudgeSettings, ModelJudge
from rlhf_core.models.quantising import require_bitsandbytes
from rlhf_core.planning.sizing.changes import Override, changed, savings_that_fit, smallest_changes
from rlhf_core.planning.sizing.disk import StageDisk, disk_by_stage, peak_disk
from rlhf_core.planning.sizing.host import host_memory
from rlhf_core.planning.sizing.machine import Machine, this_machine
from rlhf_core.planning.sizing.memory import Sizer, Sizes
from rlhf_core.planning.sizing.shapes import RoundModels, Shape, shape_of
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.gold import trains_gold_judge
from rlhf_core.rounds.setup import Setup
from rlhf_core.rounds.texts import characters_in
from rlhf_core.runtime.console import say

CHARACTERS_IN_A_TOKEN = 4
# The factors by which the estimates may be too high. That of memory has been 1.37, with LoRA.
MEMORY_UNCERTAINTY = 1.4
DISK_UNCERTAINTY = 1.25


@dataclass(frozen=True)
class Memory:
    stages: dict[str, Sizes]  # for each stage, what one process holds on its device
    host: dict[str, float]  # for each stage, the bytes of a host's own memory
    available: float  # the bytes that one process may use
    host_available: float | None  # None if there is no GPU, or it is not known
    sharers: int  # how many processes divide one device's memory
    savings: Sequence[Override] = ()  # that the run takes by itself. The sizes above are with them
    changes: Sequence[str] = ()  # the smallest that would make it fit, as `--set` takes them

    @property
    def peak(self) -> float:
        return max(sum(parts.values()) for parts in self.stages.values())

    @property
    def load(self) -> float:
        """What is needed over what there is, for whichever memory is fuller."""
        host_load = max(self.host.values()) / self.host_available if self.host_available else 0.0
        return max(self.peak / self.available, host_load)

    @property
    def fits(self) -> bool:
        return self.load <= 1

    def __str__(self) -> str:
        shared = f" for each of {self.sharers} processes" if self.sharers > 1 else ""
        size = f"It needs about {self.peak / 1e9:.1f} GB, and there are {self.available / 1e9:.1f}{shared}."
        if self.host_available:
            size += f" Of the host's {self.host_available / 1e9:.0f} GB, it needs {max(self.host.values()) / 1e9:.0f}."
        if self.savings:
            host = f"The host needs {max(self.host.values()) / 1e9:.0f} GB."
            return f"{size} To fit, the run takes {', '.join(map(str, self.savings))}, which slow it down. {host}"
        if self.fits:
            return size
        if self.changes:
            return f"{size} It fits with `{' '.join(f'--set {change}' for change in self.changes)}`."
        more = "fewer `hardware.processes`" if self.sharers > 1 else "more or larger GPUs"
        advice = f"No setting saves enough, not even `optimize.lora`. Use {more}, or smaller models."
        advice += " The reward model is as large as the policy unless `reward.model` names another, and DPO needs none."
        return f"{size} {self._largest_holders()} {advice}"

    def _largest_holders(self) -> str:
        stage = max(self.stages, key=lambda name: sum(self.stages[name].values()))
        largest = sorted(self.stages[stage].items(), key=lambda item: item[1], reverse=True)[:3]
        holders = ", ".join(f"{holder} ({size / 1e9:.1f} GB)" for holder, size in largest)
        return f"The fullest stage is {stage}, with {holders}."


def typical_prompt_tokens(recipe: Recipe, prompts: Sequence[PromptRow]) -> float:
    characters = fmean(map(characters_in, prompts))
    return min(recipe.policy.max_prompt_tokens or math.inf, characters / CHARACTERS_IN_A_TOKEN)


def fit_to_machine(
    setup: Setup, policy: str, prompts: Sequence[PromptRow], folder: Path, *, first_round: bool
) -> Recipe:
    """The recipe, with any savings that it needs to fit this machine. It checkpoints in `folder`.

    A round that cannot fit is refused, and one that may not gets a warning.
    """
    models = round_models(setup, policy, prompts, first_round=first_round)
    memory = estimate_memory(setup.recipe, this_machine(setup.hardware), models)
    _warn_of_smaller_gpu(setup.hardware)
    if memory.load > MEMORY_UNCERTAINTY:
        raise InputError(f"The round will not fit. {memory} To try it all the same, raise `hardware.memory`.")
    if not memory.fits:
        say(f"Warning: the round may not fit. {memory}")
    if memory.savings:
        say(str(memory))
    _require_disk(disk_by_stage(setup.recipe, models, demonstrations=0), folder)
    return changed(setup.recipe, memory.savings)


def _warn_of_smaller_gpu(hardware: Hardware) -> None:
    stated = hardware.settings.memory
    if not (hardware.gpu and stated):
        return
    real = torch.cuda.get_device_properties(hardware.device).total_memory / 1e9
    if stated > real:
        say(f"Warning: the round is checked against a `hardware.memory` of {stated:g} GB, and this GPU has {real:.0f}.")


def _require_disk(stages: dict[str, StageDisk], folder: Path) -> None:
    """Training may stop early, so a round is refused only if there is no room for its working files."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    already_written = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    free = shutil.disk_usage(existing).free + already_written
    if peak_disk(stages) <= free:
        return
    problem = (
        f"It needs up to {peak_disk(stages) / 1e9:,.2f} GB of disk, and {existing} has {free / 1e9:,.2f} free. "
        "`rlhf gc` frees some. `optimize.lora`, or a higher `optimize.checkpoint_every` and `gold.every`, need less."
    )
    working = max(stage.temporary for name, stage in stages.items() if name != "train-reward")  # it may save none
    if working > DISK_UNCERTAINTY * free:
        raise InputError(f"The round will not fit. {problem}")
    say(f"Warning: the round may not fit. {problem}")


def estimate_memory(recipe: Recipe, machine: Machine, models: RoundModels) -> Memory:
    """The memory of each stage, with any savings that it needs. If it is still too much, the change that would do."""
    if machine.is_here:
        require_devices(recipe.hardware)
    if machine.is_here and recipe.is_quantised:
        require_bitsandbytes()
    memory = _memory(recipe, machine, models)
    if memory.fits:
        return memory

    def fits(other: Recipe) -> bool:
        return _memory(other, machine, models).fits

    if savings := savings_that_fit(recipe, fits, gpu=machine.gpu):
        return replace(_memory(changed(recipe, savings), machine, models), savings=savings)
    changes = smallest_changes(recipe, fits, gpu=machine.gpu)
    return replace(memory, changes=list(map(str, changes or ())))


def _memory(recipe: Recipe, machine: Machine, models: RoundModels) -> Memory:
    sizer = Sizer(recipe, machine, models)
    stages = sizer.stages()
    # Each GPU belongs to one process, and a host's memory is shared by all of its processes.
    sharers = 1 if machine.gpu else recipe.hardware.processes
    return Memory(stages, host_memory(sizer, stages), machine.memory / sharers, machine.host_memory, sharers)


def round_models(setup: Setup, policy: str, prompts: Sequence[PromptRow], *, first_round: bool) -> RoundModels:
    """Read the shapes of the models that a round loads, when `policy` is trained on these prompts."""
    recipe = setup.recipe
    reward = recipe.reward
    (shape,) = _shapes(setup, policy, is_policy=True)
    _require_settings_fit_policy(recipe, shape)
    reward_base = _shapes(setup, reward.model)[0] if reward.model else shape

    def shapes_of(judge: JudgeSettings | None) -> list[Shape]:
        if judge is None:
            return []
        if judge.is_trained_in_round:
            return _shapes(setup, judge.base_model)[:1] if judge.base_model else [reward_base]
        return [part for model in judge.local_models for part in _shapes(setup, model.name, model.is_policy)]

    members = 0
    if reward.trains_a_model and recipe.optimize.needs_reward:
        members = max(1, len(reward.criteria)) * (reward.ensemble if reward.members == "models" else 1)
    given_reward = ModelJudge(model=reward.existing) if reward.existing else reward.judge
    reviser = recipe.revise.model if recipe.revise and not recipe.revise.base_url else None
    return RoundModels(
        policy=shape,
        reward_base=reward_base,
        rewards=[reward_base] * members + shapes_of(given_reward),
        labellers=shapes_of(recipe.collect.judge if recipe.collect else None),
        revisers=_shapes(setup, reviser, is_policy=True) if reviser else [],
        gold=shapes_of(recipe.gold_judge),
        bonus=shapes_of(reward.bonus.judge if reward.bonus else None),
        suites=[part for suite in recipe.gold.suites.values() for part in shapes_of(suite.judge)],
        trained_rewards=members + trains_gold_judge(recipe),
        prompt_tokens=typical_prompt_tokens(recipe, prompts),
        first_round=first_round,
        copies_policy=first_round and Path(policy).is_dir(),
    )


def _shapes(setup: Setup, name: str, is_policy: bool = False) -> list[Shape]:
    """The model's shape, or that of each member of an ensemble."""
    return [shape_of(name, folder, policy=is_policy) for folder in setup.catalog.config_folders(name)]


def _require_settings_fit_policy(recipe: Recipe, policy: Shape) -> None:
    caps = {"optimize": recipe.optimize.max_new_tokens, "policy.serving": recipe.policy.serving.max_new_tokens}
    for section, cap in caps.items():
        if cap and cap >= policy.context:
            raise InputError(f"The policy reads {policy.context} tokens. Lower `{section}.max_new_tokens` below that.")
    frozen = recipe.optimize.frozen_layers or 0
    if frozen >= policy.layers:
        raise InputError(f"`optimize.frozen_layers` is {frozen}, and the model has {policy.layers} layers. Lower it.")

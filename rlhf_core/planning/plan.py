"""Checking, sizing and timing a recipe without loading any weights: the work of `rlhf plan`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from rlhf_core.checks.compatibility import require_checkable
from rlhf_core.checks.sides import shortages
from rlhf_core.data.preferences import read_preferences
from rlhf_core.data.prompts import read_prompts, read_texts
from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.splits.sides import Split, extend_split, side_sizes
from rlhf_core.judges.registry import check_judge
from rlhf_core.planning.countdown import time_stages, workload
from rlhf_core.planning.judge_calls import JudgeCalls, judge_calls
from rlhf_core.planning.room import Memory, estimate_memory, round_models
from rlhf_core.planning.rough_speed import card_like
from rlhf_core.planning.sizing.changes import changed
from rlhf_core.planning.sizing.disk import StageDisk, disk_by_stage, peak_disk
from rlhf_core.planning.sizing.machine import described_machine, this_machine
from rlhf_core.recipe import ONLY_COMPARES, Recipe
from rlhf_core.recipe.ignored_keys import ignored_key_notes
from rlhf_core.rounds.setup import Setup

TIMES_ASSUME = (
    "Answers are taken to reach their cap, and the test to take one look. Functions, language-model judges, people "
    "and offloading are left out."
)


@dataclass(frozen=True)
class Plan:
    comparisons: int  # how many exist before any are collected
    split: Split
    memory: Memory
    seconds: dict[str, float]  # of each stage. Empty if the recipe does not fit
    disk: dict[str, StageDisk]
    device: str
    judge_calls: dict[str, JudgeCalls]  # by what the judge is for
    notes: list[str]  # warnings and remarks for the user

    def as_json(self) -> dict[str, Any]:
        """What `rlhf plan --json` prints."""
        return {
            "comparisons": self.comparisons,
            "prompts": dict(side_sizes(self.split)),
            "memory": self.memory.stages,
            "peak": self.memory.peak,
            "available": self.memory.available,
            "fits": self.memory.fits,
            "changes": list(self.memory.changes),
            "savings": list(map(str, self.memory.savings)),
            "host_memory": self.memory.host,
            "disk": {stage: asdict(disk) for stage, disk in self.disk.items()},
            "disk_peak": peak_disk(self.disk),
            "seconds": self.seconds,
            "device": self.device,
            "verdict": str(self.memory),
            "judge_calls": {purpose: asdict(cost) for purpose, cost in self.judge_calls.items()},
            "notes": self.notes,
        }


def make_plan(
    setup: Setup,
    comparisons: Sequence[Comparison],
    demonstrations: Sequence[PromptRow],
    *,
    first_round_only: bool,
    elsewhere: bool,
) -> Plan:
    """Raises InputError for any file, model or judge that a run would refuse. It stores nothing.

    A first round holds and tests one policy fewer than later ones.
    With `elsewhere`, the plan is for the GPUs that the recipe describes, even if this machine has as many.
    """
    recipe = setup.recipe
    _try_files_and_judges(recipe)
    solutions = read_solutions(recipe.reward.steps).records if recipe.reward.steps else []
    others: list[PromptRow] = [*solutions, *demonstrations]
    voted_on = [PromptRow(comparison.prompt, comparison.extra) for comparison in comparisons]
    pool = read_prompts(recipe.prompts).records if recipe.prompts else voted_on
    require_checkable(recipe, pool)
    split = extend_split(Split(), pool, voted_on + others, recipe.split, recipe.split_seed)

    machine = described_machine(recipe.hardware, elsewhere=elsewhere) or this_machine(setup.hardware)
    models = round_models(setup, recipe.policy.model, pool, first_round=first_round_only)
    memory = estimate_memory(recipe, machine, models)
    work = workload(
        recipe,
        split,
        comparisons=comparisons,
        demonstrations=len(demonstrations),
        opponents=1 if first_round_only else 2,
    )
    notes = [*_notes(recipe), *shortages(recipe, split)]
    if first_round_only:
        notes.append("This is a first round. Later ones may hold one more policy: `--set rounds=2` sizes those.")
    seconds = {}
    if memory.fits:
        fitted = replace(setup, recipe=changed(recipe, memory.savings))
        seconds = time_stages(fitted, recipe.policy.model, work, None if machine.is_here else machine)
        rough = f"are rough: they follow from the models' sizes, for GPUs like {card_like(machine).name}"
        notes.append(f"Times {'are from a short probe on this machine' if machine.is_here else rough}. {TIMES_ASSUME}")
    return Plan(
        comparisons=len(comparisons),
        split=split,
        memory=memory,
        seconds=seconds,
        disk=disk_by_stage(recipe, models, len(demonstrations)),
        device=machine.description,
        judge_calls=judge_calls(recipe, work),
        notes=notes,
    )


def _try_files_and_judges(recipe: Recipe) -> None:
    """Read the files and import the code that the plan itself does not need, to find their faults."""
    for benchmark in recipe.reward.gate.benchmarks.values():
        read_preferences(benchmark)
    for suite in recipe.gold.suites.values():
        read_prompts(suite)
    for text in (recipe.gold.retention, recipe.optimize.ptx):
        if text:
            read_texts(text)
    for judge in recipe.judges.values():
        if not judge.reads_rows:  # checkers are tried on their prompts
            check_judge(judge, [])


def _notes(recipe: Recipe) -> Iterator[str]:
    if recipe.reward.kind == "pairwise":
        yield f"This recipe is for `rlhf train-reward` alone: `rlhf run` refuses it. {ONLY_COMPARES}"
    elif recipe.gold_judge is None:
        yield "There is no `gold.judge`, so nothing will be promoted."
    yield from ignored_key_notes(recipe)

"""Giving every prompt a side, which is what it is used for: `train`, `heldout`, `validation` or `test`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rlhf_core.data.parquet import SPLIT_FILE, write_split
from rlhf_core.data.records import PromptRow
from rlhf_core.data.solutions import read_solutions
from rlhf_core.data.splits.sides import Split, distinct_rows, extend_split
from rlhf_core.data.system_prompts import rows_with_default_system
from rlhf_core.environments.environment import rows_to_play
from rlhf_core.recipe import Recipe


@dataclass(frozen=True)
class PromptsToSplit:
    pool: Sequence[PromptRow]  # the prompts that policies will answer
    others: Sequence[PromptRow]  # those of votes and demonstrations, which need a side too

    def are_all_in(self, split: Split) -> bool:
        has_the_pool = sum(row.in_pool for row in split.prompts) == len(distinct_rows(self.pool))
        return has_the_pool and all(row.prompt in split for row in self.others)


def prompts_to_split(
    recipe: Recipe, listed: Sequence[PromptRow] | None, voted_on: Sequence[PromptRow], others: Sequence[PromptRow]
) -> PromptsToSplit:
    """The pool is the prompts `listed` in the recipe's `prompts`, or else those that imported votes are on."""
    unanswered = [*voted_on, *others]
    if recipe.reward.steps:
        unanswered += [PromptRow(row.prompt, row.extra) for row in read_solutions(recipe.reward.steps).records]
    if listed is None:  # the other columns of votes are about each vote, so one row stands for its prompt
        listed = list({row.prompt: row for row in reversed(voted_on)}.values())
    return PromptsToSplit(as_pool(recipe, listed), unanswered)


def as_pool(recipe: Recipe, rows: Sequence[PromptRow]) -> list[PromptRow]:
    """The rows as policies and judges will read them: with the recipe's system prompt and tools."""
    return rows_to_play(rows_with_default_system(rows, recipe.policy.system), recipe.environment)


def split_prompts(recipe: Recipe, earlier: Split, prompts: PromptsToSplit, output: Path) -> Split:
    """Give every new prompt a side, and write the split into `output`. The `earlier` prompts keep theirs."""
    split = extend_split(earlier, prompts.pool, prompts.others, recipe.split, recipe.split_seed)
    write_split(output / SPLIT_FILE, split)
    return split

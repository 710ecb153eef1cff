"""Checking that each side of the split is large enough for its purpose.

A side is what a prompt is used for: `train`, `heldout`, `validation` or `test`. A family is a group of near-duplicate
prompts, which stay on one side and count as one piece of evidence.
"""

from collections.abc import Iterator

from rlhf_core.checks.compatibility import require_checkable
from rlhf_core.data.splits.sides import Side, Split, side_sizes
from rlhf_core.environments.settings import ReplayedUser
from rlhf_core.environments.users import LOGGED_COLUMN
from rlhf_core.errors import InputError
from rlhf_core.evaluation.statistics.intervals import FEW_FAMILIES
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.console import say

_PURPOSES = {"heldout": "measure the reward model", "validation": "pick a checkpoint", "test": "decide a promotion"}


def describe_split(recipe: Recipe, split: Split, name: str) -> None:
    """Print the size of every side, and warn of those that are too small."""
    sizes = side_sizes(split)
    aside = f", {sizes['aside']:,} set aside" if sizes["aside"] else ""
    say(
        f"Prompts in {name}: {sizes['train']:,} to train on, {sizes['heldout']:,} held out, "
        f"{sizes['validation']:,} for validation, {sizes['test']:,} for the test{aside}."
    )
    for warning in shortages(recipe, split):
        say(f"  {warning}")


def shortages(recipe: Recipe, split: Split) -> Iterator[str]:
    """A warning for each side that the recipe uses and that is too small for its purpose."""
    has_gold = recipe.gold_judge is not None
    measures_a_reward = recipe.has_votes or recipe.reward.steps is not None
    for side, purpose in _PURPOSES.items():
        is_used = measures_a_reward if side == "heldout" else has_gold
        families = len({row.family for row in split.prompts if row.side == side})
        if is_used and families < FEW_FAMILIES:
            yield f"Warning: too few prompt families ({families}) to {purpose}. Add prompts, or raise `split.{side}`."
    tests = side_sizes(split)["test"]
    if has_gold and tests < recipe.gold.prompts:
        yield f"Warning: `gold.prompts` is {recipe.gold.prompts}, and only {tests} test prompts exist."


def require_prompts_for_training(recipe: Recipe, split: Split) -> None:
    """Refuse a split with an empty side that the round needs, or with prompts that a checker cannot use."""
    pool = [row for row in split.prompts if row.in_pool]
    require_checkable(recipe, pool)
    is_replayed = recipe.environment and isinstance(recipe.environment.user, ReplayedUser)
    if is_replayed and not any(LOGGED_COLUMN in row.extra for row in pool):
        raise InputError("`environment.user` replays logs, and in no prompt does a user speak again after a reply.")
    needed: list[Side] = ["train", "validation", "test"] if recipe.gold_judge else ["train"]
    for side in needed:
        if not split.pool(side):
            families = len({row.family for row in pool})
            noun = "family" if families == 1 else "families"
            if len({row.prompt for row in pool}) < len(needed) < len(pool):
                raise InputError(
                    f"No prompt is on the {side} side: rows with the same prompt stay on one side, whatever their "
                    "other columns. Put something of each row's own into its prompt, and set `split.similarity` to 1."
                )
            raise InputError(
                f"No prompt is on the {side} side: the prompts form {families} {noun}. "
                "Add different prompts or change the shares in `split`. If a shared template makes them "
                "near-duplicates, set `split.similarity` to 1."
            )

"""Reading a recipe's further texts: suites, the retention text and the corpus for `ptx`.

A suite is a set of prompts on which the policy's score must not drop, and the retention text is one on which its
perplexity must not rise. `ptx` is plain text whose language-modelling loss is mixed into training.
"""

from itertools import accumulate

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.prompts import read_prompts, read_texts
from rlhf_core.data.records import PromptRow, as_messages
from rlhf_core.data.rows import Reading
from rlhf_core.data.splits.sides import Split, held_back, trained_on
from rlhf_core.data.system_prompts import rows_with_default_system
from rlhf_core.environments.environment import rows_to_play
from rlhf_core.errors import InputError
from rlhf_core.evaluation.settings import Suite
from rlhf_core.evaluation.suites import must_pass
from rlhf_core.generation.policy import MOST_CHARACTERS_IN_A_TOKEN
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.console import say


def suite_prompts(recipe: Recipe, name: str, split: Split) -> list[PromptRow]:
    """The prompts of one of `gold.suites`, without those that are trained on."""
    suite = recipe.gold.suites[name]
    rows = rows_to_play(_rows(read_prompts(suite)), recipe.gold_environment if suite.environment else None)
    is_trained_on = trained_on(split, rows, recipe.split.similarity)
    unseen = [row for row, seen in zip(rows, is_trained_on, strict=True) if not seen]
    if not unseen:
        raise InputError(f"Every prompt of the suite {name} is a training prompt. Give it prompts of its own.")
    if len(unseen) < len(rows):
        say(f"  The suite {name} leaves out {len(rows) - len(unseen):,} prompt(s) that are trained on.")
    _require_must_pass_rows(name, suite, rows, used=unseen[: suite.prompts])
    return rows_with_default_system(unseen[: suite.prompts], recipe.policy.system)


def _require_must_pass_rows(name: str, suite: Suite, rows: list[PromptRow], used: list[PromptRow]) -> None:
    """Raise InputError if `must_pass` marks no row, or one that would not be tested."""
    marked = sum(must_pass(row, suite) for row in rows)
    if suite.must_pass and not marked:
        raise InputError(f"No row of the suite {name} says true or yes in a column `{suite.must_pass}`.")
    untested = marked - sum(must_pass(row, suite) for row in used)
    if untested:
        raise InputError(
            f"{untested:,} must-pass row(s) of the suite {name} would not be tested: they are past its `prompts`, or "
            "resemble a training prompt. Raise `prompts`, or reword them."
        )


def ptx_corpus(recipe: Recipe, split: Split) -> list[PromptRow]:
    """The text that `optimize.ptx` mixes into training, without rows that resemble a held-back prompt."""
    corpus = recipe.optimize.ptx
    if corpus is None:
        return []
    if recipe.gold.retention and reading_identity(corpus) == reading_identity(recipe.gold.retention):
        raise InputError("`optimize.ptx` trains on the text that `gold.retention` tests. Give one of them another.")
    rows = _rows(read_texts(corpus))
    # Only the rows that `max_tokens` can reach are compared with the split, which takes time.
    most_characters = MOST_CHARACTERS_IN_A_TOKEN * corpus.max_tokens
    whole_rows = sum(end < most_characters for end in accumulate(map(characters_in, rows)))
    rows = rows[: whole_rows + 1]
    is_held_back = held_back(split, rows, recipe.split.similarity)
    return [row for row, held in zip(rows, is_held_back, strict=True) if not held]


def retention_text(recipe: Recipe) -> list[PromptRow]:
    """The text on which `gold.retention` measures perplexity. Empty if the recipe has none."""
    if recipe.gold.retention is None:
        return []
    return _rows(read_texts(recipe.gold.retention))


def characters_in(row: PromptRow) -> int:
    return sum(len(message.content) for message in as_messages(row.prompt))


def _rows(reading: Reading[PromptRow]) -> list[PromptRow]:
    """The rows that were read, after printing the reader's remarks."""
    for remark in reading.remarks():
        say(f"  {reading.source}: {remark}")
    return reading.records

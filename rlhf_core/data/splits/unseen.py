"""Keeping what a model was trained on out of the evidence about it.

A split gives each prompt a side, which is what it is used for: `train`, `heldout`, `validation` or `test`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits.sides import Side, Split, SplitPrompt, trained_on
from rlhf_core.errors import InputError


@dataclass(frozen=True)
class TrainingPrompts:
    """The split with which a model was trained."""

    model: str  # its name
    split: Split
    similarity: float  # the threshold at which that split counted two prompts as near-duplicates

    def has_seen(self, rows: Sequence[PromptRow]) -> list[bool]:
        """For each row, whether it or a near-duplicate was on the training side."""
        return trained_on(self.split, rows, self.similarity)

    def unseen(self, rows: Sequence[SplitPrompt]) -> list[SplitPrompt]:
        return [row for row, seen in zip(rows, self.has_seen(rows), strict=True) if not seen]


@dataclass(frozen=True)
class UnseenPool:
    """The prompts of one side that are new to every model that has shaped the round's policies."""

    prompts: list[SplitPrompt]
    ruled_out: Mapping[str, int] = field(default_factory=dict)  # by model name, how many prompts it had seen


@dataclass(frozen=True)
class UnseenVotes:
    comparisons: list[Comparison]
    note: str  # a sentence on those that were left out. Empty if none were


def unseen_pool(split: Split, side: Side, models: Sequence[TrainingPrompts]) -> UnseenPool:
    """The prompts of a side that none of the models was trained on. Raises InputError if they have seen all."""
    rows = split.pool(side)
    ruled_out = {}
    for training in models:
        unseen = training.unseen(rows)
        if len(unseen) < len(rows):
            ruled_out[training.model] = len(rows) - len(unseen)
        rows = unseen
    if ruled_out and not rows:
        raise InputError(
            f"Every {side} prompt has been trained on, by {' or '.join(ruled_out)}. Add new prompts, or give this "
            "recipe the same prompts, `split` and `split_seed` as the one that made that model."
        )
    return UnseenPool(rows, ruled_out)


def unseen_votes(comparisons: Sequence[Comparison], training: TrainingPrompts | None) -> UnseenVotes:
    """The comparisons whose prompts the model was not trained on. All of them, if its training is not known."""
    if training is None:
        return UnseenVotes(list(comparisons), "")
    seen = training.has_seen([PromptRow(comparison.prompt) for comparison in comparisons])
    kept = [comparison for comparison, was_seen in zip(comparisons, seen, strict=True) if not was_seen]
    note = (
        f"{sum(seen):,} of {len(seen):,} comparisons are left out: "
        f"{training.model} has their prompts on its training side."
    )
    return UnseenVotes(kept, note if any(seen) else "")

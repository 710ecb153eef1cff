"""Keeping what a stored model was trained on out of its own evidence."""

from collections.abc import Sequence

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits import trained_on
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Origin, Registry
from rlhf_pipeline.tasks.prompts import load_split


def training_of(registry: Registry, model: str | None) -> Origin | None:
    """Of the version that was trained, behind any adoptions. None if that was done elsewhere."""
    while model and is_reference(model):
        origin = registry.get(model).origin
        if not (model := origin.inputs.get("adopted")):
            return origin if "prompts" in origin.inputs else None
    return None


def seen_by(registry: Registry, model: str | None, rows: Sequence[PromptRow]) -> list[bool]:
    """All false for a model whose training is not known."""
    if (origin := training_of(registry, model)) is None:
        return [False] * len(rows)
    prompts = origin.inputs["prompts"]
    similarity = registry.get(prompts).origin.settings["split"]["similarity"]
    return trained_on(load_split(registry, prompts), rows, similarity)


def unseen_votes(registry: Registry, model: str | None, votes: Sequence[Comparison]) -> tuple[list[Comparison], str]:
    """With a note on any that were left out."""
    seen = seen_by(registry, model, [PromptRow(comparison.prompt) for comparison in votes])
    note = f"{sum(seen):,} of {len(seen):,} comparisons are left out: {model} has their prompts on its training side."
    return [comparison for comparison, own in zip(votes, seen, strict=True) if not own], note * any(seen)

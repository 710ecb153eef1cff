"""Keeping what a stored model was trained on out of its own evidence."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlhf_core.data.records import Comparison, PromptRow
from rlhf_core.data.splits import Side, SplitPrompt, trained_on
from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Origin, Registry
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.prompts import load_split

# The inputs of a version that its weights learned from. Gold only watches.
SHAPING_ROLES = frozenset({"model", "base", "start", "original", "reward", "bonus", "adopted", "member_1"})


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


@dataclass(frozen=True)
class UnseenPool:
    """The prompts of one side that are new to every model that has shaped the round's policies."""

    prompts: list[SplitPrompt]
    seen_by: dict[str, int]  # how many each model rules out, for those that rule out any

    @property
    def inputs(self) -> dict[str, str]:
        """For the key of a stage that uses the prompts."""
        return {f"unseen_by_{number}": model for number, model in enumerate(self.seen_by, 1)}


def borrowed_models(job: Job, models: Sequence[str | None]) -> list[str]:
    """The stored models of other recipes that have shaped these, or that the recipe names. Each has its own split."""
    recipe, registry = job.recipe, job.registry
    teachers = [recipe.reward.judge, recipe.reward.bonus and recipe.reward.bonus.judge]
    named = [recipe.policy.model, recipe.reward.model, recipe.reward.existing]
    named += [getattr(judge, "model", None) for judge in teachers]
    waiting, found = [*models, *named], set()
    while waiting:
        # A judge's identity is its reference, and then any options in brackets.
        model = (waiting.pop() or "").partition(" (")[0]
        if not is_reference(model) or model in found:
            continue
        version = registry.get(model)
        found.add(version.ref)
        waiting += [source for role, source in version.origin.inputs.items() if role in SHAPING_ROLES]
    return sorted(ref for ref in found if Reference.parse(ref).name.partition("+")[0] != job.name)


def unseen_pool(job: Job, basis: Basis, side: Side, reward: str | None = None) -> UnseenPool:
    """`reward` is the round's reward model, once there is one."""
    rows = load_split(job.registry, basis.prompts).pool(side)
    ruled_out = {}
    for model in borrowed_models(job, [basis.start, basis.champion, reward]):
        seen = seen_by(job.registry, model, rows)
        if any(seen):
            ruled_out[model] = sum(seen)
            rows = [row for row, was_seen in zip(rows, seen, strict=True) if not was_seen]
    if ruled_out and not rows:
        raise InputError(
            f"Every {side} prompt has been trained on, by {' or '.join(ruled_out)}. Add new prompts, or give this "
            "recipe the same prompts, `split` and `split_seed` as the one that made that model."
        )
    return UnseenPool(rows, ruled_out)


def unseen_votes(registry: Registry, model: str | None, votes: Sequence[Comparison]) -> tuple[list[Comparison], str]:
    """With a note on any that were left out."""
    seen = seen_by(registry, model, [PromptRow(comparison.prompt) for comparison in votes])
    note = f"{sum(seen):,} of {len(seen):,} comparisons are left out: {model} has their prompts on its training side."
    return [comparison for comparison, own in zip(votes, seen, strict=True) if not own], note * any(seen)

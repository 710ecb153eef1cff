"""What a recipe and its data amount to. Taking it finds every missing file, model and reference."""

from pathlib import Path

from rlhf_core.data.sources import reading_identity, source_identity
from rlhf_core.defaults import asks_for_pacing
from rlhf_core.hashing import digest
from rlhf_core.judges.settings import HoldoutJudge
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.references import Reference, is_reference
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.cache_keys import essentials
from rlhf_pipeline.tasks.contest import guard_inputs
from rlhf_pipeline.tasks.judges import identify
from rlhf_pipeline.tasks.preferences import imported_by_hand
from rlhf_pipeline.tasks.prompts import prompts_identity

# `sft` has none because only a first round fine-tunes.
_NO_BEARING = {"rounds", "experiment", "hardware", "schedule", "trust_remote_code", "sft"}


def fingerprint(registry: Registry, recipe: Recipe) -> str:
    """Equal fingerprints and no collection mean that another round has nothing new to learn from."""
    parts = set(imported_by_hand(registry, recipe.name))
    for source in recipe.preferences.sources:
        if not is_reference(source.source):
            parts.add(digest(source_identity(source), source.options))
        elif (ref := registry.get(source.source, "preferences").ref) and Reference.parse(ref).name != recipe.name:
            parts.add(ref)
    identities = [sorted(parts), recipe.prompts and prompts_identity(recipe.prompts)]
    # The original policy is pinned in round one, so a Hub name or an alias that moves on changes nothing.
    policy = recipe.policy.model
    identities.append(resolve_model(registry, policy).identity if Path(policy).is_dir() else policy)
    models = [recipe.reward.model, recipe.reward.existing]
    for judge in (recipe.collect and recipe.collect.judge, recipe.reward.judge, recipe.gold.judge):
        if isinstance(judge, HoldoutJudge):
            models.append(judge.model)
        else:
            identities.append(identify(registry, judge).identity if judge else None)
    identities += [model and resolve_model(registry, model).identity for model in models]
    identities += [
        *guard_inputs(registry, recipe).values(),
        *map(reading_identity, recipe.reward.gate.benchmarks.values()),
    ]
    extras = [recipe.reward.steps, recipe.optimize.ptx]
    identities += [reading_identity(source) for source in extras if source]
    identities += [identify(registry, recipe.reward.bonus.judge).identity] if recipe.reward.bonus else []
    # Defaults are left out, so that a release that adds a key does not make every recipe look changed.
    settings = recipe.model_dump(mode="json", exclude=_NO_BEARING, exclude_defaults=True, exclude_unset=True)
    if asks_for_pacing(recipe):  # it is the default now, and a change from a round that had the first edition's
        identities.append("paced")
    return digest(essentials(settings, implied={}), identities)

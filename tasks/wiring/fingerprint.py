"""What a recipe and its data amount to, as one hash. Taking it finds every missing file, model and reference."""

from pathlib import Path

from rlhf_core.data.formats.sources import reading_identity, source_identity
from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.settings import PromptSettings
from rlhf_core.errors import InputError
from rlhf_core.judges.registry import identify_judge
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.store.references import Reference, is_reference
from rlhf_pipeline.artifacts.versions.data import imported_by_hand
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.tasks.wiring.cache_keys import (
    environment_settings,
    essentials,
    generator_settings,
    guard_inputs,
    rival_inputs,
    rows_identity,
)

# `sft` is among these because only a first round fine-tunes, and `environment` since its identity counts.
_NO_BEARING = {
    "rounds",
    "experiment",
    "hardware",
    "storage",
    "schedule",
    "trust_remote_code",
    "sft",
    "approval",
    "environment",
}


def fingerprint(registry: Registry, recipe: Recipe) -> str:
    """Equal fingerprints and no collection mean that another round has nothing new to learn from.

    Finished rounds store theirs, so the order of the identities here must not change.
    """
    catalog = WorkspaceCatalog(registry)
    identities: list[object] = [_preference_identities(registry, recipe)]
    identities.append(_prompts_identity(recipe.prompts) if recipe.prompts else None)
    # The original policy is pinned in round one, so a Hub name or an alias that moves on changes nothing.
    policy = recipe.policy.model
    identities.append(catalog.resolve(policy).identity if Path(policy).is_dir() else policy)

    models = [recipe.reward.model, recipe.reward.existing]
    labeller = recipe.collect.judge if recipe.collect else None
    for judge in (labeller, recipe.reward.judge, recipe.gold.judge):
        if judge is None:
            identities.append(None)
        elif judge.is_trained_in_round:
            models.append(judge.base_model)
        else:
            identities.append(identify_judge(judge, catalog).identity)
    identities += [catalog.resolve(model).identity if model else None for model in models]
    identities += guard_inputs(catalog, recipe).values()
    identities += rival_inputs(catalog, recipe.gold.rivals).values()
    if recipe.gold.confirm:
        identities.append(identify_judge(recipe.gold.confirm.judge, catalog).identity)
    files = [*recipe.reward.gate.benchmarks.values(), recipe.reward.steps, recipe.optimize.ptx]
    identities += [reading_identity(source) for source in files if source]
    if recipe.reward.bonus:
        identities.append(identify_judge(recipe.reward.bonus.judge, catalog).identity)
    if recipe.optimize.plugin_identity:
        identities.append(recipe.optimize.plugin_identity)
    identities += generator_settings(recipe).values()
    identities += environment_settings(catalog, recipe).values()
    if registry.workspace.labels.exists():
        identities += LabelQueue(registry.workspace.labels).excluded_by_a_lead(recipe.name)

    # Defaults are left out, so that a release that adds a key does not make every recipe look changed.
    settings = recipe.model_dump(mode="json", exclude=_NO_BEARING, exclude_defaults=True, exclude_unset=True)
    return digest(essentials(settings), identities)


def _preference_identities(registry: Registry, recipe: Recipe) -> list[str]:
    """One for each source of votes. The recipe's own versions are left out, since every round adds one."""
    identities = set(imported_by_hand(registry, recipe.name))
    for source in recipe.preferences.sources:
        if not is_reference(source.source):
            identities.add(digest(source_identity(source), source.options))
            continue
        ref = registry.get(source.source, "preferences").ref
        if Reference.parse(ref).name != recipe.name:
            identities.add(ref)
    return sorted(identities)


def _prompts_identity(settings: PromptSettings) -> str:
    if is_reference(settings.source):
        raise InputError(f"`prompts.source` is {settings.source}. Give a file or a Hub data set.")
    return rows_identity(read_prompts(settings).records)

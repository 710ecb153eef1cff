"""Following stored models back to the prompts that they were trained on."""

from collections.abc import Sequence

from rlhf_core.data.splits.unseen import TrainingPrompts
from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.store.references import Reference, is_reference
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.artifacts.versions.registry import Origin, Registry

# The inputs of a version that its weights learned from. Gold only watches.
SHAPING_ROLES = frozenset({"model", "base", "start", "original", "reward", "bonus", "adopted", "member_1"})


def training_origin(registry: Registry, model: str | None) -> Origin | None:
    """How a model was trained, looking behind any adoptions of it. None if it was trained outside this workspace."""
    while model and is_reference(model):
        origin = registry.get(model).origin
        if "adopted" not in origin.inputs:
            return origin if "prompts" in origin.inputs else None
        model = origin.inputs["adopted"]
    return None


def training_prompts(registry: Registry, model: str | None) -> TrainingPrompts | None:
    """The split with which a model was trained. None if that is not known."""
    origin = training_origin(registry, model)
    if model is None or origin is None:
        return None
    prompts = origin.inputs["prompts"]
    similarity = registry.get(prompts).origin.settings["split"]["similarity"]
    return TrainingPrompts(model, load_split(registry, prompts), similarity)


def known_trainings(registry: Registry, models: Sequence[str]) -> list[TrainingPrompts]:
    """`training_prompts` of those models that have any."""
    trainings = [training_prompts(registry, model) for model in models]
    return [training for training in trainings if training]


def borrowed_models(registry: Registry, name: str, models: Sequence[str | None]) -> list[str]:
    """Among these models and all that shaped them, those stored under another `name`. Each has its own split."""
    waiting = list(models)
    ancestors = set()
    while waiting:
        # A judge is stored as its identity: a reference, and then any options in brackets.
        model = (waiting.pop() or "").partition(" (")[0]
        if not is_reference(model) or model in ancestors or not registry.exists(model):
            continue
        version = registry.get(model)
        ancestors.add(version.ref)
        waiting += [source for role, source in version.origin.inputs.items() if role in SHAPING_ROLES]
    return sorted(ref for ref in ancestors if Reference.parse(ref).name.partition("+")[0] != name)


def require_same_sides(registry: Registry, reward: str, prompts: str) -> None:
    """Refuse a reward model from before the split was redrawn, which has seen what are now gold's prompts."""
    trained_on = load_split(registry, registry.get(reward).origin.inputs["prompts"])
    if load_split(registry, prompts).holds_back_training_of(trained_on):
        raise InputError(f"{reward} was trained on prompts that {prompts} holds back. Run `rlhf train-reward` again.")

"""The recipe defaults of earlier releases. A round that began under one of them keeps its defaults when it resumes.

An edition is one set of defaults. When a release changes a default, it raises `EDITION` and lists the old value here.
"""

from typing import Any, TypeVar

from rlhf_core.recipe import Recipe
from rlhf_core.settings import Section

S = TypeVar("S", bound=Section)
EDITION = 2
FIRST_EDITION: dict[str, Any] = {
    "storage": {"dtype": "fp32"},
    "sft": {"adam_eps": 1e-5},
    "reward": {"batch_size": 16, "harden": False},
    "optimize": {
        "learning_rate": 1e-5,
        "adam_eps": 1e-5,
        "epochs": 2,
        "gae_lambda": 0.95,
        "max_unfinished": 0.5,
        "critic": {"kind": "separate"},
    },
}
# Keys that the first edition lacked, each with the value that does what it did. At that value a key is left out of a
# stage's cache key, so that an open round still finds the work and the checkpoints that it has.
ADDED_KEYS: dict[str, Any] = {"harden": False, "adam_eps": 1e-5, "kl_per_step": None, "options": {}, "extra_body": {}}


def with_defaults_of(edition: int, recipe: Recipe) -> Recipe:
    """The recipe with that edition's value for every key that it does not set itself."""
    if edition >= EDITION:
        return recipe
    defaults = FIRST_EDITION | {"gold": {"max_prompts": recipe.gold.prompts}}
    if recipe.optimize.kl_per_step or asks_for_pacing(recipe):
        del defaults["optimize"]  # they were chosen for a fixed learning rate
    return _with_defaults(recipe, defaults)


def asks_for_pacing(recipe: Recipe) -> bool:
    """Whether the recipe itself says `optimize.learning_rate: null`, as opposed to leaving the key out."""
    return "learning_rate" in recipe.optimize.model_fields_set and recipe.optimize.learning_rate is None


def _with_defaults(section: S, defaults: dict[str, Any]) -> S:
    """A copy of the section in which each key that the user did not set takes its value from `defaults`."""
    changes = {}
    for key, value in defaults.items():
        if isinstance(value, dict):
            subsection = getattr(section, key)
            changes[key] = None if subsection is None else _with_defaults(subsection, value)
        elif key not in section.model_fields_set:
            changes[key] = value
    return section.model_copy(update=changes)

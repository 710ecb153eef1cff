"""Refusing combinations that cannot work, and that only a model's folder or the prompts reveal. No weights load.

A checker is a judge that tests an answer against columns of its prompt's row, such as the expected result.
"""

from collections.abc import Sequence

from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import PromptRow
from rlhf_core.environments.code import UsersCode
from rlhf_core.errors import InputError
from rlhf_core.judges.registry import check_judge
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.recipe import ONLY_COMPARES, Recipe
from rlhf_core.reward.ensemble import kind_of


def require_workable(catalog: ModelCatalog, recipe: Recipe) -> None:
    """Refuse a recipe that would train a policy against a model that only compares answers."""
    recipe.require_a_reward()
    require_own_reward(recipe)
    models = {key: judge.classifier for key, judge in recipe.scorers.items()}
    models["reward.from"] = recipe.reward.existing
    for key, model in models.items():
        if model:
            require_scalar(catalog, model, f"`{key}`")


def require_own_reward(recipe: Recipe) -> None:
    """Refuse a judge that reads the environment's reward, if that has none."""
    keys = [key for key, judge in recipe.judges.items() if judge.reads_own_reward]
    if keys and recipe.environment and not UsersCode(recipe.environment).has_reward:
        raise InputError(f"The class in `environment.factory` has no `get_reward`. Add one, or give `{keys[0]}`.")


def require_scalar(catalog: ModelCatalog, model: str, role: str) -> None:
    """Refuse a pairwise model in a `role` that needs a score for each answer."""
    if kind_of(catalog.config_folder(model)) == "pairwise":
        raise InputError(f"{model} cannot be {role}. {ONLY_COMPARES}")


def require_checkable(recipe: Recipe, rows: Sequence[PromptRow]) -> None:
    """Refuse prompts that lack what a checker reads from them. A suite's checker reads the suite's own prompts."""
    suites = {f"gold.suites.{name}.judge": suite for name, suite in recipe.gold.suites.items()}
    for key, judge in recipe.judges.items():
        if judge.reads_rows:
            check_judge(judge, read_prompts(suites[key]).records if key in suites else rows)

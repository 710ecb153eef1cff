"""Combinations that cannot work, and that only the models' folders or the prompts reveal. No weights are loaded."""

from collections.abc import Sequence

from rlhf_core.data.prompts import read_prompts
from rlhf_core.data.records import PromptRow
from rlhf_core.errors import InputError
from rlhf_core.judges.checkers import Checker
from rlhf_core.judges.settings import CheckerSettings, ModelJudge
from rlhf_core.models.source import find_config
from rlhf_core.recipe import ONLY_COMPARES, Recipe
from rlhf_core.reward.ensemble import kind_of
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.registry import Registry


def require_workable(registry: Registry, recipe: Recipe) -> None:
    """For a recipe whose policy is to be trained."""
    recipe.require_a_reward()
    models = {key: judge.model for key, judge in recipe.scorers.items() if isinstance(judge, ModelJudge)}
    for key, model in (models | {"reward.from": recipe.reward.existing}).items():
        if model:
            require_scalar(registry, model, f"`{key}`")


def require_scalar(registry: Registry, model: str, role: str) -> None:
    if kind_of(resolve_model(registry, model).folder if is_reference(model) else find_config(model)) == "pairwise":
        raise InputError(f"{model} cannot be {role}. {ONLY_COMPARES}")


def require_checkable(recipe: Recipe, rows: Sequence[PromptRow]) -> None:
    """Every prompt must have what the recipe's checkers read from it."""
    for key, judge in recipe.judges.items():
        if isinstance(judge, CheckerSettings):
            suite = recipe.gold.suites.get(key.removeprefix("gold.suites.").removesuffix(".judge"))
            Checker(judge).require_rows(read_prompts(suite).records if suite else rows)

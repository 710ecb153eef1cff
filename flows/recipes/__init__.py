"""Recipes that ship with the package, and finding a recipe by its name or path."""

from collections.abc import Sequence
from pathlib import Path

from rlhf_core.data.sources import require_source
from rlhf_core.errors import InputError
from rlhf_core.recipe import Recipe, load_recipe
from rlhf_pipeline.artifacts.references import is_reference

BUNDLED = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}


def find_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Also refuses missing data files, which takes no time, before anything slow starts."""
    path = Path(name).expanduser()
    if not path.is_file():
        if str(name) not in BUNDLED:
            raise InputError(
                f"There is no recipe at {name}. Give a YAML file, or one of: {', '.join(sorted(BUNDLED))}."
            )
        path = BUNDLED[str(name)]
    recipe = load_recipe(path, overrides)
    for source in recipe.sources:
        if not is_reference(source.source):
            require_source(source)
    return recipe

"""Recipes that ship with the package, and finding a recipe or a judge by its name or path."""

from collections.abc import Sequence
from pathlib import Path

from rlhf_core.data.formats.sources import is_data_file, require_source
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.errors import InputError
from rlhf_core.judges.settings import FUNCTION, Automatic, FunctionJudge, ImplicitJudge, ModelJudge
from rlhf_core.recipe import Recipe, load_recipe
from rlhf_core.recipe.files import load_judge_file
from rlhf_pipeline.artifacts.store.references import Reference, is_reference

BUNDLED = {path.stem: path for path in Path(__file__).parent.glob("*.yaml")}


def find_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Load the recipe at a path, or the bundled one of that name, with `--set` overrides.

    It also refuses missing data files, which takes no time, before anything slow starts.
    """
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


def find_judge(model: str, label: str | None) -> Automatic:
    """The settings of the judge that a command-line argument names.

    That is a model, `FILE.py:FUNCTION`, or a YAML file with a judge's keys. A stored policy gives its implicit reward.
    `label` is the class to reward, for a classifier with several.
    """
    if model.endswith((".yaml", ".yml")):
        return load_judge_file(Path(model))
    if model.endswith(".py") or not model:
        raise InputError(f"'{model}' names no judge. Give a model, or FILE.py:FUNCTION.")
    if is_reference(model) and Reference.parse(model).kind == "policy":
        return ImplicitJudge(model=model)
    if FUNCTION.fullmatch(model):
        return FunctionJudge(function=model)
    return ModelJudge(model=model, label=label)


def find_judge_or_votes(model: str, label: str | None) -> Automatic | PreferenceSource:
    """As `find_judge`, where the argument may also be a file of the votes that a judge has given."""
    if not is_data_file(model):
        return find_judge(model, label)
    votes = PreferenceSource(source=str(Path(model).expanduser().absolute()), voters="model")
    require_source(votes)
    return votes

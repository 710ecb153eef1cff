"""Finding, before a recipe's work starts, what people have changed in MLflow behind the ledger's back."""

from pathlib import Path

from rlhf_core.console import say
from rlhf_core.errors import InputError
from rlhf_core.hashing import hash_file
from rlhf_core.models.source import model_files
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.alias import aliased_policy
from rlhf_pipeline.artifacts.flavours import upgrade_to_flavours
from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.registry import Registry, Version
from rlhf_pipeline.artifacts.runs import runs_of
from rlhf_pipeline.artifacts.workspace import Workspace


def check_store(workspace: Workspace, name: str) -> None:
    """Raise if the ledger is gone, and put the alias back on the champion. The caller holds the recipe's lock."""
    require_ledger(workspace, name)
    ledger = Ledger(workspace, name)
    champion = ledger.champion()
    if champion is None:
        return
    aliased = aliased_policy(workspace, name)
    ledger.sync_alias()
    if aliased and aliased != champion:
        say(
            f"Warning: MLflow's `champion` alias was on {aliased}, and is back on the ledger's champion, {champion}. "
            f"To change the champion, use `rlhf promote {aliased}`."
        )
    upgrade_to_flavours(Registry(workspace), champion)


def store_warnings(workspace: Workspace, name: str) -> list[str]:
    """What `check_store` would find, for a command that changes nothing."""
    try:
        require_ledger(workspace, name)
        champion = Ledger(workspace, name).champion()
        if champion:
            Registry(workspace).get(f"{name}/policy@champion")
    except InputError as error:
        return [str(error)]
    aliased = aliased_policy(workspace, name)
    if champion and aliased != champion:
        return [
            f"MLflow's `champion` alias is on {aliased}, and not on the champion. `rlhf promote {champion}` moves it."
        ]
    return []


def require_ledger(workspace: Workspace, name: str) -> None:
    """Raise if the recipe has finished rounds in MLflow, and none in its ledger."""
    if Ledger(workspace, name).rounds():
        return
    ended = runs_of(workspace, name, "tags.`rlhf.outcome` LIKE '%'")
    if any(run.data.tags["rlhf.name"] == name for run in ended) and Registry(workspace).versions(name, "policy"):
        raise InputError(
            f"'{name}' has finished rounds, but its ledger, the registered model {name}.ledger, has been deleted. "
            "Without it, test prompts would be used twice. Restore the store from a backup, or go on with "
            f"`--set name=NEW --set policy.model={name}/policy:NUMBER`."
        )


def first_rounds_base(workspace: Workspace, name: str) -> Version | None:
    """The original policy or, if that was fine-tuned, its base. None until a round has finished."""
    finished = Ledger(workspace, name).finished()
    if not finished or not finished[0].original:
        return None
    registry = Registry(workspace)
    original = registry.get(finished[0].original)
    return registry.get(original.origin.inputs.get("base", original.ref))


def with_stored_base(workspace: Workspace, recipe: Recipe) -> Recipe:
    """The recipe with the stored copy as `policy.model`, if that model's folder has gone or has only gained files."""
    base = first_rounds_base(workspace, recipe.name)
    folder = Path(recipe.policy.model)
    if base is None or not Path(base.origin.settings["model"]).is_absolute():
        return recipe
    if folder.is_dir():
        stands_in = _has_only_gained_files(folder, Registry(workspace).fetch(base))
    else:
        # A relative path is made absolute only while something is there, so only its end can be compared.
        ending = tuple(part for part in folder.parts if part != "..")
        stands_in = Path(base.origin.settings["model"]).parts[-len(ending) :] == ending
    if not stands_in:
        return recipe
    say(f"{folder} has gone, or has new files. Its stored copy, {base.ref}, is used.")
    return recipe.model_copy(update={"policy": recipe.policy.model_copy(update={"model": base.ref})})


def _has_only_gained_files(folder: Path, stored: Path) -> bool:
    names = {path.name for path in model_files(folder)}
    stored_names = {path.name for path in model_files(stored)}
    return names > stored_names and all(hash_file(folder / name) == hash_file(stored / name) for name in stored_names)

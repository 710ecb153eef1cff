"""Finding, before a recipe's work starts, what people have changed in MLflow behind the ledger's back."""

from pathlib import Path

from rlhf_core.errors import InputError
from rlhf_core.models.storage.files import model_files
from rlhf_core.models.storage.source import local_identity
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import hash_file
from rlhf_pipeline.artifacts.ledger.alias import aliased_policy
from rlhf_pipeline.artifacts.ledger.events import LedgerStore
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.migrations import upgrade_to_flavours
from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.bases import earlier_bases
from rlhf_pipeline.artifacts.versions.registry import Registry, Version


def check_store(workspace: Workspace, name: str) -> None:
    """Rebuild the ledger if it is gone, and put the alias back on the champion. The caller holds the recipe's lock."""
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
    if _can_be_rebuilt(workspace, name):
        return [
            f"The ledger of '{name}' has been deleted in MLflow. The next run rebuilds it from the workspace's copy."
        ]
    try:
        _require_rounds(workspace, name)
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
    """Rebuild what has been deleted of the ledger, or raise if that cannot be. The caller holds the recipe's lock."""
    store = LedgerStore(workspace, name)
    if _can_be_rebuilt(workspace, name):
        store.restore()
        say(f"The ledger of '{name}' had been deleted in MLflow, and is rebuilt from the workspace's copy.")
    _require_rounds(workspace, name)
    store.save_copy()


def _can_be_rebuilt(workspace: Workspace, name: str) -> bool:
    """Whether the workspace's copy has events that the store lacks, and tells of the rounds that are there.

    It knows too much after a store is emptied or restored from a backup, and too little after another worker's round.
    """
    store = LedgerStore(workspace, name)
    events = store.copied_events()
    if not events or not Registry(workspace).versions(name, "policy"):
        return False
    last_copied = max((event.get("round", 0) for event in events), default=0)
    last_in_mlflow = _last_ended_round(workspace, name)
    return last_copied == last_in_mlflow if store.events() else last_copied >= last_in_mlflow


def _last_ended_round(workspace: Workspace, name: str) -> int:
    """The number of the newest round whose MLflow run has an outcome, or 0."""
    ended = [run.data.tags for run in runs_of(workspace, name, "tags.`rlhf.outcome` LIKE '%'")]
    return max((int(tags["rlhf.round"]) for tags in ended if tags["rlhf.name"] == name), default=0)


def _require_rounds(workspace: Workspace, name: str) -> None:
    """Raise if the recipe has finished rounds in MLflow, and none in its ledger."""
    if Ledger(workspace, name).rounds():
        return
    if _last_ended_round(workspace, name) and Registry(workspace).versions(name, "policy"):
        raise InputError(
            f"'{name}' has finished rounds, but its ledger, the registered model {name}.ledger, has been deleted. "
            "This workspace has no whole copy, and without it test prompts would be used twice. Run in the workspace "
            "that played the last round, restore the store from a backup, or go on with "
            f"`--set name=NEW --set policy.model={name}/policy:NUMBER`."
        )


def with_stored_base(workspace: Workspace, recipe: Recipe) -> Recipe:
    """The recipe with the stored copy as `policy.model`, if that model's folder has gone or has only gained files."""
    for base in earlier_bases(workspace, recipe.name):
        if _stands_in(workspace, base, Path(recipe.policy.model)):
            say(f"{recipe.policy.model} has gone, or has new files. Its stored copy, {base.ref}, is used.")
            return recipe.model_copy(update={"policy": recipe.policy.model_copy(update={"model": base.ref})})
    return recipe


def _stands_in(workspace: Workspace, base: Version, folder: Path) -> bool:
    if not Path(base.origin.settings["model"]).is_absolute():
        return False
    if folder.is_dir():
        is_unchanged = base.origin.inputs["model"] == local_identity(folder)
        return not is_unchanged and _holds_all_of(folder, Registry(workspace).fetch(base))
    # A relative path is made absolute only while something is there, so only its end can be compared.
    ending = tuple(part for part in folder.parts if part != "..")
    return Path(base.origin.settings["model"]).parts[-len(ending) :] == ending


def _holds_all_of(folder: Path, stored: Path) -> bool:
    """Whether the folder has every file of the stored model, unchanged."""
    pairs = [(folder / path.name, path) for path in model_files(stored)]
    return bool(pairs) and all(own.is_file() and hash_file(own) == hash_file(path) for own, path in pairs)

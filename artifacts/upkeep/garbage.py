"""Finding the files that `rlhf gc` may delete: those that no version, report or resumable stage needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run as MlflowRun
from mlflow.store.artifact.artifact_repo import ArtifactRepository

from rlhf_core.runtime.atomic import remove
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.runs import mirror
from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.store.connection import connect, every_page, files_at
from rlhf_pipeline.artifacts.store.references import SWEEP
from rlhf_pipeline.artifacts.store.workspace import Workspace, clear_work, stage_folders
from rlhf_pipeline.artifacts.upkeep.spare_candidates import remove_weights, spare_candidates, weight_files
from rlhf_pipeline.artifacts.versions.merged_copies import abandoned_copies
from rlhf_pipeline.artifacts.versions.registry import Registry


@dataclass(frozen=True)
class Garbage:
    """One thing that can be deleted."""

    what: str  # a description for the user
    size: int  # in bytes
    delete: Callable[[], None]


def find_garbage(workspace: Workspace, name: str) -> list[Garbage]:
    """Return what can be deleted for one recipe name. The caller must hold `lease.exclusive` for that name."""
    runs = {run.info.run_id: run for run in runs_of(workspace, name)}
    return [
        *_old_work_folders(workspace, name),
        *_unregistered_checkpoints(workspace, runs),
        *_spare_weights(workspace, name),
        *_old_mirrors(workspace, name, runs),
    ]


def downloads(workspace: Workspace) -> list[Garbage]:
    """Return the workspace's local copies of versions: downloads from a remote store, and merged adapters."""
    downloaded = {workspace.root / "cache" / version.files.sha256 for version in Registry(workspace).all_versions()}
    unused = [*sorted(filter(Path.is_dir, downloaded)), *abandoned_copies(workspace)]
    what = "A copy of what the store still has"
    return [Garbage(f"{what}: {path}", _size([path]), partial(remove, path)) for path in unused]


def _old_work_folders(workspace: Workspace, name: str) -> Iterator[Garbage]:
    """Yield the local folders of optimiser state that belong to finished rounds, or to sweeps of those rounds.

    An open round keeps every attempt, because a command with the same settings would continue any of them.
    """
    rounds = Ledger(workspace, name).rounds()
    if not rounds:
        return
    work = workspace.work(name)
    if rounds[-1].finished:
        yield from _work_folder("Optimiser state of a finished round", work)

    finished_rounds = sum(entry.finished for entry in rounds)
    for number in range(1, finished_rounds + 1):
        for sweep_folder in work.parent.glob(f"{name}+{SWEEP}-{number}-*"):
            yield from _work_folder("Optimiser state of a sweep before the last round", sweep_folder)


def _work_folder(what: str, work: Path) -> Iterator[Garbage]:
    if folders := stage_folders(work):
        yield Garbage(f"{what}: {work}", _size(folders), partial(clear_work, work))


def _size(folders: list[Path]) -> int:
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file())


def _unregistered_checkpoints(workspace: Workspace, runs: dict[str, MlflowRun]) -> Iterator[Garbage]:
    """Yield the models that these runs logged and no registered version names, not even one that the user made."""
    experiment_ids = sorted({run.info.experiment_id for run in runs.values()})
    if not experiment_ids:
        return
    client = connect(workspace)
    # A version can name its logged model in three places, and in its source the id is part of a longer address.
    mentions = " ".join(
        f"{version.source} {version.model_id} {version.tags.get('rlhf.model_id')}"
        for version in every_page(client.search_model_versions)
    )
    for model in every_page(partial(client.search_logged_models, experiment_ids)):
        if model.source_run_id not in runs or model.model_id in mentions:
            continue
        files = files_at(workspace, model.artifact_location)
        tags = runs[model.source_run_id].data.tags
        what = f"The checkpoint {model.name} of {tags['rlhf.name']}, round {tags['rlhf.round']}"
        yield Garbage(what, _stored_size(files, ""), partial(_delete_model, client, model.model_id, files))


def _delete_model(client: MlflowClient, model_id: str, files: ArtifactRepository) -> None:
    # Runs find a model to reuse by this tag. Changing it first means that a half-deleted model is never reused.
    client.set_logged_model_tags(model_id, {"sha256": "removed"})
    files.delete_artifacts()
    client.delete_logged_model(model_id)


def _spare_weights(workspace: Workspace, name: str) -> Iterator[Garbage]:
    for version in spare_candidates(workspace, name):
        sizes = weight_files(workspace, version)
        if sizes:
            what = f"The weights of {version.ref}, which was never promoted"
            yield Garbage(what, sum(sizes.values()), partial(remove_weights, workspace, version))


def _old_mirrors(workspace: Workspace, name: str, runs: dict[str, MlflowRun]) -> Iterator[Garbage]:
    """Yield the optimiser state that stages of finished rounds uploaded to a shared store."""
    finished_rounds = len(Ledger(workspace, name).finished())
    for run_id, run in runs.items():
        tags = run.data.tags
        if tags.get(mirror.TAG) and int(tags["rlhf.round"]) <= finished_rounds:
            size = _stored_size(files_at(workspace, run.info.artifact_uri), mirror.FOLDER)
            yield Garbage(f"Optimiser state of run {run_id}", size, mirror.Mirror(workspace, run_id).clear)


def _stored_size(files: ArtifactRepository, folder: str) -> int:
    """Return the bytes in a stored folder and its subfolders."""
    size = 0
    for entry in files.list_artifacts(folder):
        if entry.is_dir:
            size += _stored_size(files, entry.path)
        else:
            size += entry.file_size or 0
    return size

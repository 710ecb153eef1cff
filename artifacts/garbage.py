"""What can be deleted with no loss to any version, report or resumable stage."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from mlflow.store.artifact.artifact_repo import ArtifactRepository

from rlhf_core.atomic import remove
from rlhf_pipeline.artifacts import mirror
from rlhf_pipeline.artifacts.connection import connect, every_page, files_at
from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.references import SWEEP
from rlhf_pipeline.artifacts.runs import runs_of
from rlhf_pipeline.artifacts.workspace import Workspace


@dataclass(frozen=True)
class Garbage:
    what: str
    size: int
    delete: Callable[[], None]


def find_garbage(workspace: Workspace, name: str) -> list[Garbage]:
    """For the holder of `exclusive`."""
    return [*_old_attempts(workspace, name), *_in_the_store(workspace, name)]


def downloads(workspace: Workspace) -> list[Garbage]:
    return [_folder("A download, which the store still has", path) for path in workspace.root.glob("cache/*")]


def _old_attempts(workspace: Workspace, name: str) -> Iterator[Garbage]:
    """An open round's all stay: with the settings that it had, a command continues any of them."""
    rounds, work = Ledger(workspace, name).rounds(), workspace.work(name)
    if work.exists() and rounds and rounds[-1].finished:
        yield _folder("Optimiser state of a finished round", work)
    for trial in work.parent.glob(f"{name}+{SWEEP}-*"):
        if rounds and int(trial.name.split("-")[-2]) <= sum(entry.finished for entry in rounds):
            yield _folder("Optimiser state of a sweep before the last round", trial)


def _folder(what: str, path: Path) -> Garbage:
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    return Garbage(f"{what}: {path}", size, partial(remove, path))


def _in_the_store(workspace: Workspace, name: str) -> Iterator[Garbage]:
    """A checkpoint stays if any registered version names it, the user's own included."""
    client, finished = connect(workspace), len(Ledger(workspace, name).finished())
    runs = {run.info.run_id: run for run in runs_of(workspace, name)}
    versions = every_page(client.search_model_versions)
    needed = " ".join(
        f"{version.source} {version.model_id} {version.tags.get('rlhf.model_id')}" for version in versions
    )

    def delete_model(model_id: str, store: ArtifactRepository) -> None:
        client.set_logged_model_tags(model_id, {"sha256": "removed"})  # if this is cut short, nothing reuses it
        store.delete_artifacts()
        client.delete_logged_model(model_id)

    used = sorted({run.info.experiment_id for run in runs.values()})
    for model in every_page(partial(client.search_logged_models, used)) if used else ():
        if model.source_run_id in runs and model.model_id not in needed:
            store, tags = files_at(workspace, model.artifact_location), runs[model.source_run_id].data.tags
            what = f"The checkpoint {model.name} of {tags['rlhf.name']}, round {tags['rlhf.round']}"
            yield Garbage(what, _size(store, ""), partial(delete_model, model.model_id, store))
    for run_id, run in runs.items():
        if run.data.tags.get(mirror.TAG) and int(run.data.tags["rlhf.round"]) <= finished:
            size = _size(files_at(workspace, run.info.artifact_uri), mirror.FOLDER)
            yield Garbage(f"Optimiser state of run {run_id}", size, mirror.Mirror(workspace, run_id).clear)


def _size(store: ArtifactRepository, path: str) -> int:
    return sum(_size(store, file.path) if file.is_dir else file.file_size or 0 for file in store.list_artifacts(path))

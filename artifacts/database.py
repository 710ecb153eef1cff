"""The workspace's own MLflow database: made whole, upgraded with a backup, and kept right when the folder moves."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import mlflow
from packaging.version import Version

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.console import say
from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_pipeline.artifacts.workspace import Workspace, sqlite_uri

# Where MLflow records absolute locations.
_LOCATIONS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
    "datasets": ["dataset_source"],
}


def prepare_database(workspace: Workspace) -> None:
    marker = workspace.root / "mlflow.version"
    with workspace.lock("mlflow"):
        last = marker.read_text().strip() if marker.exists() else None
        try:
            if not workspace.database.exists():
                _create(workspace)
            elif last is None or Version(last) < Version(mlflow.__version__):
                _upgrade(workspace)
            elif Version(last).release[:2] > Version(mlflow.__version__).release[:2]:
                raise InputError(
                    f"{workspace.root} was written by MLflow {last}, and this is {mlflow.__version__}. Upgrade MLflow."
                )
            _relocate(workspace)
        except sqlite3.DatabaseError as error:
            raise RlhfError(f"{workspace.database} could not be used ({brief(error)}).") from error
        if last is None or Version(last) < Version(mlflow.__version__):
            with atomic_path(marker) as draft:
                draft.write_text(f"{mlflow.__version__}\n")


def _create(workspace: Workspace) -> None:
    """A half-made database cannot be repaired, so it gets its name only when it is whole."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with atomic_path(workspace.database) as draft:
        remove(draft.with_name(f"{draft.name}-journal"))
        SqlAlchemyStore(sqlite_uri(draft), workspace.artifacts.as_uri()).engine.dispose()
        with closing(sqlite3.connect(draft)) as database:
            database.execute("PRAGMA journal_mode=WAL")  # readers such as `status` then never block a run


def _upgrade(workspace: Workspace) -> None:
    """A copy is upgraded, and then written back in one transaction."""
    backup, copy = (workspace.root / name for name in (f"mlflow.db.before-{mlflow.__version__}", ".upgrading.db"))
    say(f"Bringing the workspace up to MLflow {mlflow.__version__}. Its database is kept as {backup.name}.")
    if not backup.exists():
        with atomic_path(backup) as draft:
            _copy(workspace.database, draft)
    for left in workspace.root.glob(f"{copy.name}*"):
        remove(left)
    _copy(workspace.database, copy)
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", sqlite_uri(copy)]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise RlhfError(f"MLflow could not upgrade {workspace.database}, which is unchanged ({cause}).")
    _copy(copy, workspace.database)
    remove(copy)


def _copy(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as read, closing(sqlite3.connect(target)) as written:
        read.backup(written)


def _relocate(workspace: Workspace) -> None:
    """The default experiment's location says where the workspace was."""
    with closing(sqlite3.connect(workspace.database, timeout=60)) as database, database:
        (default,) = database.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        old, new = default.removesuffix("/0"), workspace.artifacts.as_uri()
        if old != new:
            for table, columns in _LOCATIONS.items():
                changes = ", ".join(f"{column} = replace({column}, :old, :new)" for column in columns)
                database.execute(f"UPDATE {table} SET {changes}", {"old": old, "new": new})


if __name__ == "__main__":
    try:
        prepare_database(Workspace(Path(sys.argv[1])))
    except RlhfError as failure:
        sys.exit(str(failure))

"""Creating the workspace's MLflow database, upgrading it, and correcting its paths when the folder has moved."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import mlflow
from mlflow.utils.file_utils import local_file_uri_to_path
from packaging.version import Version

from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_core.runtime.atomic import atomic_path, remove
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.workspace import Workspace, sqlite_uri

# The tables and columns in which MLflow records absolute paths.
_PATH_COLUMNS = {
    "experiments": ["artifact_location"],
    "runs": ["artifact_uri"],
    "logged_models": ["artifact_location"],
    "model_versions": ["source", "storage_location"],
    "datasets": ["dataset_source"],
}
_LOADING_CODE_COLUMNS = {
    "registered_models": "description",
    "model_versions": "description",
    "logged_model_tags": "tag_value",
}


def prepare_database(workspace: Workspace) -> None:
    """Make the workspace's database usable by the installed MLflow, at the workspace's present path."""
    version_file = workspace.root / "mlflow.version"  # names the newest MLflow that has opened the database
    installed = Version(mlflow.__version__)
    with workspace.lock("mlflow"):
        recorded = Version(version_file.read_text().strip()) if version_file.exists() else None
        is_outdated = recorded is None or recorded < installed
        try:
            if not workspace.database.exists():
                _create(workspace)
            elif is_outdated:
                _upgrade(workspace)
            elif recorded is not None and recorded.release[:2] > installed.release[:2]:
                raise InputError(
                    f"{workspace.root} was written by MLflow {recorded}, and this is {installed}. Upgrade MLflow."
                )
            _relocate(workspace)
        except sqlite3.DatabaseError as error:
            raise RlhfError(f"{workspace.database} could not be used ({brief(error)}).") from error
        if is_outdated:
            with atomic_path(version_file) as draft:
                draft.write_text(f"{mlflow.__version__}\n")


def _create(workspace: Workspace) -> None:
    """Create the database under a temporary name and then rename it, because a half-made one cannot be repaired."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with atomic_path(workspace.database) as draft:
        remove(draft.with_name(f"{draft.name}-journal"))
        draft.touch(mode=0o600)
        SqlAlchemyStore(sqlite_uri(draft), workspace.artifacts.as_uri()).engine.dispose()
        with closing(sqlite3.connect(draft)) as database:
            database.execute("PRAGMA journal_mode=WAL")  # readers such as `status` then never block a run


def _upgrade(workspace: Workspace) -> None:
    """Back the database up, and migrate it to the installed MLflow's schema.

    The migration runs on a copy, which is written back in one transaction, so an interruption damages nothing.
    """
    backup = workspace.root / f"mlflow.db.before-{mlflow.__version__}"
    say(f"Bringing the workspace up to MLflow {mlflow.__version__}. Its database is kept as {backup.name}.")
    if not backup.exists():
        with atomic_path(backup) as draft:
            _copy_database(workspace.database, draft)

    working_copy = workspace.root / ".upgrading.db"
    for leftover in workspace.root.glob(f"{working_copy.name}*"):
        remove(leftover)
    _copy_database(workspace.database, working_copy)
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", sqlite_uri(working_copy)]
    migration = subprocess.run(command, capture_output=True, text=True)
    if migration.returncode:
        last_line = migration.stderr.strip().rpartition("\n")[2]
        raise RlhfError(f"MLflow could not upgrade {workspace.database}, which is unchanged ({last_line}).")
    _copy_database(working_copy, workspace.database)
    remove(working_copy)


def _copy_database(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as source_database, closing(sqlite3.connect(target)) as target_database:
        source_database.backup(target_database)


def _relocate(workspace: Workspace) -> None:
    """Rewrite the absolute paths in the database, if the workspace has been moved or copied."""
    with closing(sqlite3.connect(workspace.database, timeout=60)) as database, database:
        # MLflow's default experiment, number 0, has its files in ARTIFACTS/0. That shows where the workspace was.
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        (default_location,) = database.execute(query).fetchone()
        old = default_location.removesuffix("/0")
        new = workspace.artifacts.as_uri()
        if old == new:
            return
        for table, columns in _PATH_COLUMNS.items():
            changes = ", ".join(f"{column} = replace({column}, :old, :new)" for column in columns)
            database.execute(f"UPDATE {table} SET {changes}", {"old": old, "new": new})
        # The code that loads a model names the database.
        moved = {"old": sqlite_uri(Path(local_file_uri_to_path(old)).with_name(workspace.database.name))}
        for table, column in _LOADING_CODE_COLUMNS.items():
            query = f"UPDATE {table} SET {column} = replace({column}, :old, :new) WHERE instr({column}, 'load_model')"
            database.execute(query, moved | {"new": workspace.database_uri})


if __name__ == "__main__":
    try:
        prepare_database(Workspace(Path(sys.argv[1])))
    except RlhfError as failure:
        sys.exit(str(failure))

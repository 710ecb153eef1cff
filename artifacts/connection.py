"""MLflow: the server in `MLFLOW_TRACKING_URI`, or SQLite and files in the workspace."""

import os
import shlex
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path
from urllib.parse import quote

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_pipeline.artifacts.workspace import Workspace

MISSING = "RESOURCE_DOES_NOT_EXIST"


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or _sqlite(workspace.database)


def is_empty(workspace: Workspace) -> bool:
    return not os.environ.get("MLFLOW_TRACKING_URI") and not workspace.database.exists()


def connect(workspace: Workspace) -> MlflowClient:
    return _connect(workspace, tracking_uri(workspace))


@cache
def _connect(workspace: Workspace, uri: str) -> MlflowClient:
    workspace.prepare()
    with workspace.lock("mlflow"):
        if is_empty(workspace):
            _create_database(workspace)
    try:
        client = MlflowClient(uri, uri)
        client.search_experiments(max_results=1)
    except MlflowException as error:
        where = "MLFLOW_TRACKING_URI" if os.environ.get("MLFLOW_TRACKING_URI") else workspace.database
        raise RlhfError(f"The MLflow store in {where} did not open ({brief(error)}).") from error
    return client


def _sqlite(path: Path) -> str:
    return f"sqlite:///{quote(path.as_posix(), safe='/:')}"


def _create_database(workspace: Workspace) -> None:
    """A half-made database cannot be repaired, so it gets its name only when it is whole."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with atomic_path(workspace.database) as draft:
        remove(draft.with_name(f"{draft.name}-journal"))
        SqlAlchemyStore(_sqlite(draft), (workspace.root / "artifacts").as_uri()).engine.dispose()
        with closing(sqlite3.connect(draft)) as database:
            database.execute("PRAGMA journal_mode=WAL")  # readers such as `status` then never block a run


def experiment_id(workspace: Workspace, name: str) -> str:
    client = connect(workspace)
    with workspace.lock("mlflow"):
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            served = tracking_uri(workspace).startswith(("http", "databricks"))
            location = None if served else (workspace.root / "artifacts").as_uri()
            return client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it, or set another `experiment`.")
    return experiment.experiment_id


def ensure_registered(client: MlflowClient, name: str) -> None:
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise


def browse_hint(workspace: Workspace) -> str:
    if os.environ.get("MLFLOW_TRACKING_URI"):
        return "in the MLflow UI of MLFLOW_TRACKING_URI"
    return shlex.join(["mlflow", "server", "--workers", "1", "--backend-store-uri", tracking_uri(workspace)])

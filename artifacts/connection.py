"""MLflow: the server in `MLFLOW_TRACKING_URI`, or SQLite and files in the workspace."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_pipeline.artifacts.database import prepare_database
from rlhf_pipeline.artifacts.outages import PatientClient, patiently
from rlhf_pipeline.artifacts.workspace import Workspace

MISSING = "RESOURCE_DOES_NOT_EXIST"
SECONDS_TO_CONNECT = 90


def is_shared() -> bool:
    """Whether other workspaces may be using the same store."""
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or workspace.database_uri


def is_empty(workspace: Workspace) -> bool:
    return not is_shared() and not workspace.database.exists()


def connect(workspace: Workspace) -> MlflowClient:
    return _connect(workspace, tracking_uri(workspace))


@cache
def _connect(workspace: Workspace, uri: str) -> MlflowClient:
    workspace.prepare()
    if not is_shared():
        prepare_database(workspace)
    try:
        client = MlflowClient(uri, uri)
        patiently(lambda: client.search_experiments(max_results=1), SECONDS_TO_CONNECT)
    except MlflowException as error:
        where = "MLFLOW_TRACKING_URI" if is_shared() else workspace.database
        raise RlhfError(f"The MLflow store in {where} did not open ({brief(error)}).") from error
    return cast(MlflowClient, PatientClient(client))


def files_at(workspace: Workspace, location: str) -> ArtifactRepository:
    return get_artifact_repository(location, tracking_uri(workspace))


def every_page(search: Callable[..., Any]) -> list[Any]:
    found = list(page := search())
    while page.token:
        found += (page := search(page_token=page.token))
    return found


def experiment_id(workspace: Workspace, name: str) -> str:
    client = connect(workspace)
    while (experiment := client.get_experiment_by_name(name)) is None:
        location = None if tracking_uri(workspace).startswith(("http", "databricks")) else workspace.artifacts.as_uri()
        tags = {"mlflow.experimentKind": "custom_model_development"}
        _unless_it_exists(client.create_experiment, name, location, tags)
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it, or set another `experiment`.")
    return experiment.experiment_id


def ensure_registered(client: MlflowClient, name: str) -> None:
    _unless_it_exists(client.create_registered_model, name)


def _unless_it_exists(create: Callable[..., object], *arguments: object) -> None:
    try:
        patiently(lambda: create(*arguments))
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise

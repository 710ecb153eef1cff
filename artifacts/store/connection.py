"""Opening the MLflow store: the server in `MLFLOW_TRACKING_URI`, or else SQLite and files in the workspace."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from rlhf_core.errors import InputError, RlhfError, brief
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.database import prepare_database
from rlhf_pipeline.artifacts.store.outages import PatientClient, patiently
from rlhf_pipeline.artifacts.store.workspace import Workspace

MISSING = "RESOURCE_DOES_NOT_EXIST"  # MLflow's error code
SECONDS_TO_CONNECT = 90


def is_shared() -> bool:
    """Return whether the store is outside the workspace, so that other workspaces may be using it too."""
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or workspace.database_uri


def is_empty(workspace: Workspace) -> bool:
    """Return whether the workspace has no store yet. Readers ask first, because connecting would create one."""
    return not is_shared() and not workspace.database.exists()


def connect(workspace: Workspace) -> MlflowClient:
    """Return a client that waits out server outages. The first call creates or upgrades a local database."""
    uri = tracking_uri(workspace)
    return _connect(workspace, uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


@cache
def _connect(workspace: Workspace, uri: str, registry_uri: str) -> MlflowClient:
    if uri.startswith("databricks") or registry_uri.startswith("databricks"):
        raise InputError(
            "Databricks is not supported, since its registry does not take names such as `demo.policy`. Point "
            "MLFLOW_TRACKING_URI and MLFLOW_REGISTRY_URI at an MLflow server, or unset them."
        )
    if uri.startswith(("postgresql", "mysql", "mssql")):
        say(
            f"Warning: MLFLOW_TRACKING_URI is a database, so models and data stay in {workspace.artifacts}, where "
            "other machines may not reach them. To share them, point it at an `mlflow server` with an artifact store."
        )
    workspace.prepare()
    if not is_shared():
        prepare_database(workspace)
    try:
        client = MlflowClient(uri, registry_uri)
        patiently(lambda: client.search_experiments(max_results=1), SECONDS_TO_CONNECT)
    except MlflowException as error:
        where = "MLFLOW_TRACKING_URI" if is_shared() else workspace.database
        raise RlhfError(f"The MLflow store in {where} did not open ({brief(error)}).") from error
    return cast(MlflowClient, PatientClient(client))


def files_at(workspace: Workspace, location: str) -> ArtifactRepository:
    """Return MLflow's interface for listing, downloading and deleting the files under a storage location."""
    return get_artifact_repository(location, tracking_uri(workspace))


def overwrite(workspace: Workspace, location: str, path: str, content: bytes) -> None:
    """Replace one stored file under a storage location. A kill leaves the old file or the new."""
    if is_local_uri(location, is_tracking_or_registry_uri=False):
        with atomic_path(Path(local_file_uri_to_path(location), path)) as draft:
            draft.write_bytes(content)
        return
    folder, _, name = path.rpartition("/")
    with TemporaryDirectory() as temporary:
        Path(temporary, name).write_bytes(content)
        patiently(lambda: files_at(workspace, location).log_artifact(str(Path(temporary, name)), folder or None))


def every_page(search: Callable[..., Any]) -> list[Any]:
    """Call one of MLflow's paginated search functions until it has no more pages, and return all the results."""
    page = search()
    results = list(page)
    while page.token:
        page = search(page_token=page.token)
        results += page
    return results


def experiment_id(workspace: Workspace, name: str) -> str:
    """Return the id of the experiment with this name, creating the experiment if there is none."""
    client = connect(workspace)
    experiment = client.get_experiment_by_name(name)
    while experiment is None:
        has_server = tracking_uri(workspace).startswith("http")
        artifact_location = None if has_server else workspace.artifacts.as_uri()
        tags = {"mlflow.experimentKind": "custom_model_development"}
        _create_unless_it_exists(client.create_experiment, name, artifact_location, tags)
        experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it, or set another `experiment`.")
    return experiment.experiment_id


def ensure_registered(client: MlflowClient, name: str) -> None:
    """Create the registered model with this name, if there is none."""
    _create_unless_it_exists(client.create_registered_model, name)


def _create_unless_it_exists(create: Callable[..., object], *arguments: object) -> None:
    try:
        patiently(lambda: create(*arguments))
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise

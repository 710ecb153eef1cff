"""Immutable versions in the MLflow registry."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from rlhf_core.atomic import atomic_path
from rlhf_core.errors import InputError, RlhfError, require_format
from rlhf_core.hashing import hash_folder
from rlhf_pipeline.artifacts.connection import MISSING, connect, ensure_registered, is_empty, tracking_uri
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 1
_JSON_TAGS = ("settings", "inputs", "details")


@dataclass(frozen=True)
class Origin:
    """How a version was made."""

    key: str  # equal keys make equal versions, so a stage with this key need not run again
    settings: dict[str, Any]
    inputs: dict[str, str]  # for each role, a reference or the identity of something outside
    details: dict[str, Any]
    run_id: str


@dataclass(frozen=True)
class Files:
    location: str
    sha256: str
    model_id: str | None = None


@dataclass(frozen=True)
class Version:
    ref: str
    origin: Origin
    files: Files


class Registry:
    """`NAME/KIND` is the registered model `NAME.KIND`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def publish(self, name: str, kind: str, files: Files, origin: Origin) -> Version:
        """The files are already stored, so the version appears complete or not at all."""
        client = connect(self._workspace)
        tags = {f"rlhf.{tag}": json.dumps(getattr(origin, tag)) for tag in _JSON_TAGS}
        tags |= {"rlhf.format": str(FORMAT), "rlhf.key": origin.key, "rlhf.sha256": files.sha256}
        tags |= {"rlhf.model_id": files.model_id} if files.model_id else {}
        ensure_registered(client, f"{name}.{kind}")
        inputs = "\n".join(f"- {role}: `{source}`" for role, source in origin.inputs.items())
        made = client.create_model_version(
            f"{name}.{kind}",
            files.location,
            origin.run_id,
            tags,
            description=f"Made from:\n\n{inputs}"[:5000],
            model_id=files.model_id,
        )
        return Version(str(Reference(name, kind, int(made.version))), origin, files)

    def versions(self, name: str, kind: str) -> list[Version]:
        """Oldest first."""
        if is_empty(self._workspace):
            return []
        client, found, token = connect(self._workspace), [], None
        while token != "":
            page = client.search_model_versions(f"name = '{name}.{kind}'", 1000, page_token=token)
            found += [version for version in page if "rlhf.format" in version.tags]
            token = page.token or ""
        return [_version(version) for version in sorted(found, key=lambda version: int(version.version))]

    def find(self, name: str, kind: str, key: str) -> Version | None:
        return next((version for version in self.versions(name, kind) if version.origin.key == key), None)

    def get(self, text: str, kind: str | None = None) -> Version:
        ref = Reference.parse(text)
        if kind is not None and ref.kind != kind:
            raise InputError(f"{ref} is a {ref.kind} version, and a {kind} version is needed here.")
        if found := self._look_up(ref):
            return _version(found)
        known = self.versions(ref.name, ref.kind)
        hint = f"The newest is {known[-1].ref}." if known else "Check `--workspace`; `rlhf status` lists what it holds."
        raise InputError(f"There is no {ref} in {self._workspace.root}. {hint}")

    def _look_up(self, ref: Reference) -> ModelVersion | None:
        if is_empty(self._workspace):
            return None
        client, name = connect(self._workspace), f"{ref.name}.{ref.kind}"
        try:
            if ref.alias is None:
                return client.get_model_version(name, str(ref.number))
            return client.get_model_version_by_alias(name, ref.alias)
        except MlflowException as error:
            if error.error_code not in (MISSING, "INVALID_PARAMETER_VALUE"):
                raise
            return None

    def set_alias(self, text: str, alias: str) -> None:
        ref = Reference.parse(text)
        connect(self._workspace).set_registered_model_alias(f"{ref.name}.{ref.kind}", alias, str(ref.number))

    def names(self) -> list[str]:
        """The names that have a version of any kind, without by-products."""
        if is_empty(self._workspace):
            return []
        client, names, token = connect(self._workspace), set(), None
        while token != "":
            page = client.search_model_versions(f"tags.`rlhf.format` = '{FORMAT}'", 1000, page_token=token)
            names |= {version.name.rpartition(".")[0] for version in page}
            token = page.token or ""
        return sorted(name for name in names if "+" not in name)

    def fetch(self, version: Version) -> Path:
        """The version's folder, checked against its hash. It may be the store's own: never write there."""
        files = version.files
        if is_local_uri(files.location, is_tracking_or_registry_uri=False):
            folder = Path(local_file_uri_to_path(files.location))
        elif not (folder := self._workspace.root / "cache" / files.sha256).exists():
            with self._workspace.lock("cache"), atomic_path(folder) as draft:
                draft.mkdir()
                get_artifact_repository(files.location, tracking_uri(self._workspace)).download_artifacts(
                    "", str(draft)
                )
        if not folder.is_dir() or hash_folder(folder) != files.sha256:
            raise RlhfError(f"{version.ref} is damaged: the files in {folder} are missing or do not match its SHA-256.")
        return folder


def _version(stored: ModelVersion) -> Version:
    name, _, kind = stored.name.rpartition(".")
    ref, tags = str(Reference(name, kind, int(stored.version))), stored.tags
    if "rlhf.format" not in tags:
        raise InputError(f"{ref} was not made by rlhf-pipeline. Give its folder instead.")
    require_format(int(tags["rlhf.format"]), FORMAT, ref)
    parts = {tag: json.loads(tags[f"rlhf.{tag}"]) for tag in _JSON_TAGS}
    origin = Origin(key=tags["rlhf.key"], run_id=stored.run_id or "", **parts)
    return Version(ref, origin, Files(stored.source or "", tags["rlhf.sha256"], tags.get("rlhf.model_id")))

"""Immutable versions in the MLflow registry."""

import json
import time
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.errors import InputError, RlhfError, require_format
from rlhf_core.hashing import hash_folder
from rlhf_core.reports.page import plain
from rlhf_pipeline.artifacts.connection import MISSING, connect, ensure_registered, every_page, files_at, is_empty
from rlhf_pipeline.artifacts.lease import require_lease, while_leased
from rlhf_pipeline.artifacts.outages import patiently
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 1
SECONDS_TO_SETTLE = 2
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
        self.workspace = workspace

    def publish(self, name: str, kind: str, files: Files, origin: Origin) -> Version:
        """The files are already stored, so the version appears complete or not at all."""
        client = connect(self.workspace)
        tags = {f"rlhf.{tag}": json.dumps(getattr(origin, tag)) for tag in _JSON_TAGS}
        tags |= {"rlhf.format": str(FORMAT), "rlhf.key": origin.key, "rlhf.sha256": files.sha256}
        tags |= {"rlhf.model_id": files.model_id} if files.model_id else {}
        ensure_registered(client, f"{name}.{kind}")
        inputs = "\n".join(f"- {role}: `{source}`" for role, source in origin.inputs.items())
        description, known = f"Made from:\n\n{inputs}"[:5000], len(self.versions(name, kind))

        def create() -> Version:
            require_lease(self.workspace, name)
            if made := self.versions(name, kind)[known:]:
                return made[0]  # by a request whose answer was lost
            options: dict[str, Any] = {"description": description, "model_id": files.model_id}
            number = client.create_model_version(
                f"{name}.{kind}", files.location, origin.run_id, tags, **options
            ).version
            return Version(str(Reference(name, kind, int(number))), origin, files)

        return patiently(create)

    def versions(self, name: str, kind: str) -> list[Version]:
        """Oldest first."""
        found = [version for version in self._search(f"name = '{name}.{kind}'") if "rlhf.format" in version.tags]
        return [_version(version) for version in sorted(found, key=lambda version: int(version.version))]

    def _search(self, condition: str) -> list[ModelVersion]:
        if is_empty(self.workspace):
            return []
        return every_page(partial(connect(self.workspace).search_model_versions, condition, 1000))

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
        raise InputError(f"There is no {ref} in {self.workspace.root}. {hint}")

    def _look_up(self, ref: Reference) -> ModelVersion | None:
        if is_empty(self.workspace):
            return None
        client, name = connect(self.workspace), f"{ref.name}.{ref.kind}"
        try:
            if ref.alias is None:
                return client.get_model_version(name, str(ref.number))
            return client.get_model_version_by_alias(name, ref.alias)
        except MlflowException as error:
            if error.error_code not in (MISSING, "INVALID_PARAMETER_VALUE"):
                raise
            return None

    def set_champion(self, text: str, story: str) -> None:
        ref = Reference.parse(text)
        model, description = f"{ref.name}.policy", f"The champion is version {ref.number}. {plain(story)}"

        def write(client: MlflowClient) -> None:
            client.set_registered_model_alias(model, "champion", str(ref.number))
            client.update_registered_model(model, description)

        while_leased(self.workspace, ref.name, write)

    def names(self) -> list[str]:
        """The names that have a version of any kind, or a by-product."""
        found = self._search(f"tags.`rlhf.format` = '{FORMAT}'")
        return sorted({version.name.rpartition(".")[0].partition("+")[0] for version in found})

    def require_names(self, name: str | None) -> list[str]:
        """This one, or all."""
        names = self.names()
        if name is not None and name not in names:
            holds = ", ".join(names) or "nothing"
            raise InputError(f"Nothing is stored as '{name}' in {self.workspace.root}. It holds: {holds}.")
        return [name] if name else names

    def fetch(self, version: Version) -> Path:
        """The version's folder, checked against its hash. It may be the store's own: never write there."""
        files = version.files
        if is_local_uri(files.location, is_tracking_or_registry_uri=False):
            folder = Path(local_file_uri_to_path(files.location))
            _require_whole(version, folder, folder)
            return folder
        folder, store = self.workspace.root / "cache" / files.sha256, files_at(self.workspace, files.location)
        with self.workspace.lock("cache"):
            if _hash(folder) != files.sha256:
                remove(folder)
                with atomic_path(folder) as draft:
                    draft.mkdir()
                    patiently(lambda: store.download_artifacts("", str(draft)))
                    _require_whole(version, draft, files.location)
        return folder


def _hash(folder: Path) -> str:
    """Read once in a process, and again if any file has been touched. A clock may miss a very quick change."""
    files = [(path, path.stat()) for path in sorted(folder.rglob("*"))]
    if any(time.time() - own.st_ctime < SECONDS_TO_SETTLE for _, own in files):
        return hash_folder(folder)
    return _hash_as_it_was(folder, tuple((path, own.st_ino, own.st_size, own.st_ctime_ns) for path, own in files))


@cache
def _hash_as_it_was(folder: Path, files: object) -> str:
    return hash_folder(folder)


def _require_whole(version: Version, folder: Path, place: object) -> None:
    if _hash(folder) != version.files.sha256:
        raise RlhfError(
            f"{version.ref} is damaged: the files in {place} are missing or do not match its SHA-256. "
            "Restore them from a backup."
        )


def _version(stored: ModelVersion) -> Version:
    name, _, kind = stored.name.rpartition(".")
    ref, tags = str(Reference(name, kind, int(stored.version))), stored.tags
    if "rlhf.format" not in tags:
        raise InputError(f"{ref} was not made by rlhf-pipeline. Give its folder instead.")
    require_format(int(tags["rlhf.format"]), FORMAT, ref)
    parts = {tag: json.loads(tags[f"rlhf.{tag}"]) for tag in _JSON_TAGS}
    origin = Origin(key=tags["rlhf.key"], run_id=stored.run_id or "", **parts)
    return Version(ref, origin, Files(stored.source or "", tags["rlhf.sha256"], tags.get("rlhf.model_id")))

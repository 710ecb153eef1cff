"""Publishing and finding versions of models and data sets in the MLflow registry. A version never changes."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path
from mlflow.utils.uri import is_local_uri

from rlhf_core.credentials import hide_secrets, without_secrets
from rlhf_core.errors import InputError, RlhfError, require_format
from rlhf_core.runtime.atomic import atomic_path, remove
from rlhf_pipeline.artifacts.ledger.alias import ALIAS, LONGEST_DESCRIPTION, deleted_champion
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.connection import (
    MISSING,
    connect,
    ensure_registered,
    every_page,
    files_at,
    is_empty,
    overwrite,
)
from rlhf_pipeline.artifacts.store.lease import require_lease
from rlhf_pipeline.artifacts.store.links import mlflow_link
from rlhf_pipeline.artifacts.store.loading_code import loading_code
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.references import Reference, is_reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.hashing import cached_version_hash

FORMAT = 3
EXPORTED_TAG = "rlhf.exported"
REMOVED_TAG = "rlhf.weights_removed"
FORMER_HASH_TAG = "rlhf.former_sha256"
REGISTERED_TAG = "mlflow.modelVersions"  # on a logged model: where MLflow's page reads what it is registered as
_JSON_TAGS = ("settings", "inputs", "details")  # the fields of `Origin` that are stored as JSON in a tag each


@dataclass(frozen=True)
class Origin:
    """How a version was made."""

    key: str  # equal keys make equal versions, so a stage with this key need not run again
    settings: dict[str, Any]
    inputs: dict[str, str]  # for each role, a reference or the identity of something outside
    details: dict[str, Any]  # facts about the result, such as its round or its number of votes
    run_id: str  # the MLflow run that made it


@dataclass(frozen=True)
class Files:
    """A folder in the MLflow store."""

    location: str  # its URI
    sha256: str
    model_id: str | None = None  # of its MLflow logged model, if it is a model
    former_sha256: str | None = None  # while an erasure is replacing its file


@dataclass(frozen=True)
class Version:
    """One stored model or data set: its reference, how it was made, and its files."""

    ref: str
    origin: Origin
    files: Files
    format: int = FORMAT
    has_weights: bool = True  # False once `rlhf gc` has removed them


class Registry:
    """The versions in a workspace's store. Those of `NAME/KIND` are the versions of MLflow's model `NAME.KIND`."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace

    def publish(self, name: str, kind: str, files: Files, origin: Origin) -> Version:
        """Register stored files as the next version of `NAME/KIND`. It appears complete or not at all."""
        client = connect(self.workspace)
        model = f"{name}.{kind}"
        ensure_registered(client, model)
        tags = _version_tags(files, origin)
        inputs = "\n".join(f"- {role}: {self._linked(source)}" for role, source in origin.inputs.items())
        description = hide_secrets(f"Made from:\n\n{inputs}")[:LONGEST_DESCRIPTION]
        count_before = len(self.versions(name, kind))

        def create() -> Version:
            require_lease(self.workspace, name)
            # During an outage, an earlier try may have made the version although its answer was lost.
            already_made = self.versions(name, kind)[count_before:]
            if already_made:
                return already_made[0]
            created = client.create_model_version(
                model, files.location, origin.run_id, tags, description=description, model_id=files.model_id
            )
            return Version(str(Reference(name, kind, int(created.version))), origin, files)

        version = patiently(create)
        self.show_how_to_load(version)
        return version

    def show_how_to_load(self, version: Version) -> None:
        """Put the code that loads a model on its version's page and on its logged model's, and link the two."""
        model_id = version.files.model_id
        if model_id is None:
            return
        client = connect(self.workspace)
        ref = Reference.parse(version.ref)
        model, number = f"{ref.name}.{ref.kind}", str(ref.number)
        code = loading_code(self.workspace, f"models:/{model}/{number}", ref.kind)
        description = client.get_model_version(model, number).description or ""
        if code not in description:
            client.update_model_version(model, number, f"{code}\n\n{description}"[:LONGEST_DESCRIPTION])
        tags = client.get_logged_model(model_id).tags
        registered = json.loads(tags.get(REGISTERED_TAG, "[]"))
        if (entry := {"name": model, "version": ref.number}) not in registered:
            registered.append(entry)
        note = tags.get("mlflow.note.content", code)
        client.set_logged_model_tags(model_id, {REGISTERED_TAG: json.dumps(registered), "mlflow.note.content": note})

    def _linked(self, source: str) -> str:
        """Return an input in Markdown, as a link if it is a stored version."""
        if not is_reference(source):
            return f"`{source}`"
        ref = Reference.parse(source)
        return f"[{source}]({mlflow_link(self.workspace, f'models/{ref.name}.{ref.kind}/versions/{ref.number}')})"

    def versions(self, name: str, kind: str) -> list[Version]:
        """Return the versions of `NAME/KIND`, oldest first, without any that other tools registered."""
        stored = [version for version in self._search(f"name = '{name}.{kind}'") if "rlhf.format" in version.tags]
        stored.sort(key=lambda version: int(version.version))
        return [_from_mlflow(version) for version in stored]

    def all_versions(self) -> list[Version]:
        """Return the versions of every name and kind, without the copies of them that people have registered."""
        tagged = self._search("tags.`rlhf.format` LIKE '%'")
        return [_from_mlflow(version) for version in tagged if not (version.source or "").startswith("models:/")]

    def _search(self, condition: str) -> list[ModelVersion]:
        if is_empty(self.workspace):
            return []
        return every_page(partial(connect(self.workspace).search_model_versions, condition, 1000))

    def find(self, name: str, kind: str, key: str) -> Version | None:
        """Return the version of `NAME/KIND` whose `Origin` has this key, if there is one."""
        return next((version for version in self.versions(name, kind) if version.origin.key == key), None)

    def get(self, text: str, kind: str | None = None) -> Version:
        """Return the version that a reference names. Raise `InputError` if there is none, or it is not of `kind`."""
        ref = Reference.parse(text)
        if kind is not None and ref.kind != kind:
            raise InputError(f"{ref} is a {ref.kind} version, and a {kind} version is needed here.")
        stored = self._look_up(ref)
        if stored:
            return _from_mlflow(stored)
        if (ref.kind, ref.alias) == ("policy", ALIAS) and (champion := Ledger(self.workspace, ref.name).champion()):
            raise deleted_champion(champion)
        known = self.versions(ref.name, ref.kind)
        if known and ref.number and ref.number < (Reference.parse(known[-1].ref).number or 0):
            raise InputError(
                f"{ref} has been deleted in MLflow, and is needed here. Restore the store from a backup, or go on "
                f"under a new `name` with `policy.model: {ref.name.partition('+')[0]}/policy@champion`."
            )
        hint = f"The newest is {known[-1].ref}." if known else "Check `--workspace`; `rlhf status` lists what it holds."
        raise InputError(f"There is no {ref} in {self.workspace.root}. {hint}")

    def _look_up(self, ref: Reference) -> ModelVersion | None:
        if is_empty(self.workspace):
            return None
        if (ref.kind, ref.alias) == ("policy", ALIAS):
            champion = Ledger(self.workspace, ref.name).champion()  # someone may have moved the alias
            ref = Reference.parse(champion) if champion else ref
        client = connect(self.workspace)
        name = f"{ref.name}.{ref.kind}"
        try:
            if ref.alias is None:
                return client.get_model_version(name, str(ref.number))
            return client.get_model_version_by_alias(name, ref.alias)
        except MlflowException as error:
            # MLflow reports an unknown alias as an invalid parameter.
            if error.error_code not in (MISSING, "INVALID_PARAMETER_VALUE"):
                raise
            return None

    def exists(self, text: str) -> bool:
        """Return whether a version is there. Anyone may have deleted it in MLflow."""
        return self._look_up(Reference.parse(text)) is not None

    def note_upgrade(self, text: str) -> None:
        """Record that a version's files are now in the current format."""
        ref = Reference.parse(text)
        connect(self.workspace).set_model_version_tag(f"{ref.name}.{ref.kind}", str(ref.number), "rlhf.format", FORMAT)

    def replace_files(self, version: Version, folder: Path) -> None:
        """Overwrite a data set's one file with the one in `folder`. Only erasing a user may change a version.

        The new hash is noted first, so that the version is whole whichever file a kill leaves.
        """
        ref = Reference.parse(version.ref)
        tag = partial(connect(self.workspace).set_model_version_tag, f"{ref.name}.{ref.kind}", str(ref.number))
        sha256 = cached_version_hash(folder)
        tag(FORMER_HASH_TAG, cached_version_hash(self.fetch(version)))
        tag("rlhf.sha256", sha256)
        (file,) = folder.iterdir()
        overwrite(self.workspace, version.files.location, file.name, file.read_bytes())
        tag(FORMER_HASH_TAG, "")

    def note_export(self, text: str) -> None:
        """Record that a version has been written to a file, from which its contents may come back."""
        ref = Reference.parse(text)
        recipe_name = ref.name.partition("+")[0]
        client = connect(self.workspace)
        ensure_registered(client, f"{recipe_name}.{ref.kind}")
        client.set_registered_model_tag(f"{recipe_name}.{ref.kind}", EXPORTED_TAG, str(ref))

    def has_exported(self, name: str, kind: str) -> bool:
        """Return whether `note_export` has been called for any version of `NAME/KIND`."""
        if not self.versions(name, kind):
            return False
        return EXPORTED_TAG in connect(self.workspace).get_registered_model(f"{name}.{kind}").tags

    def names(self) -> list[str]:
        """Return, sorted, the recipe names that have a version of any kind, or a by-product such as `NAME+sweep`."""
        names = set()
        for version in self._search("tags.`rlhf.format` LIKE '%'"):
            without_kind = version.name.rpartition(".")[0]
            names.add(without_kind.partition("+")[0])
        return sorted(names)

    def require_names(self, name: str | None) -> list[str]:
        """Return `[name]`, or every recipe name if `name` is None. Raise `InputError` if nothing has that name."""
        names = self.names()
        if name is not None and name not in names:
            holds = ", ".join(names) or "nothing"
            raise InputError(f"Nothing is stored as '{name}' in {self.workspace.root}. It holds: {holds}.")
        return [name] if name else names

    def fetch(self, version: Version) -> Path:
        """Return a local folder with the version's files, checked against its hash.

        On a local store this is the store's own folder, so never write to it.
        """
        if not version.has_weights:
            raise InputError(
                f"{version.ref} was never promoted, and `rlhf gc` has removed its weights. Its records remain. To keep "
                "more candidates, raise `storage.keep_candidates`."
            )
        files = version.files
        if is_local_uri(files.location, is_tracking_or_registry_uri=False):
            folder = Path(local_file_uri_to_path(files.location))
            _require_undamaged(version, folder, folder)
            return folder

        folder = self.workspace.root / "cache" / files.sha256
        store = files_at(self.workspace, files.location)
        with self.workspace.lock("cache"):
            if cached_version_hash(folder) != files.sha256:
                remove(folder)
                with atomic_path(folder) as draft:
                    draft.mkdir()
                    patiently(lambda: store.download_artifacts("", str(draft)))
                    _require_undamaged(version, draft, files.location)
        return folder


def _require_undamaged(version: Version, folder: Path, stored_at: Path | str) -> None:
    if cached_version_hash(folder) not in (version.files.sha256, version.files.former_sha256):
        raise RlhfError(
            f"{version.ref} is damaged: the files in {stored_at} are missing or do not match its SHA-256. "
            "Restore them from a backup."
        )


def _version_tags(files: Files, origin: Origin) -> dict[str, str]:
    """Return the MLflow tags that hold a version's origin and hash. `_from_mlflow` reads them back."""
    tags = {f"rlhf.{field}": json.dumps(without_secrets(getattr(origin, field))) for field in _JSON_TAGS}
    tags |= {"rlhf.format": str(FORMAT), "rlhf.key": origin.key, "rlhf.sha256": files.sha256}
    if files.model_id:
        tags["rlhf.model_id"] = files.model_id
    return tags


def _from_mlflow(stored: ModelVersion) -> Version:
    """Turn MLflow's record of a model version into a `Version`."""
    name, _, kind = stored.name.rpartition(".")
    ref = str(Reference(name, kind, int(stored.version)))
    tags = stored.tags
    if "rlhf.format" not in tags:
        raise InputError(f"{ref} was not made by rlhf-pipeline. Give its folder instead.")
    require_format(int(tags["rlhf.format"]), FORMAT, ref)
    fields = {field: json.loads(tags[f"rlhf.{field}"]) for field in _JSON_TAGS}
    origin = Origin(key=tags["rlhf.key"], run_id=stored.run_id or "", **fields)
    files = Files(stored.source or "", tags["rlhf.sha256"], tags.get("rlhf.model_id"), tags.get(FORMER_HASH_TAG))
    return Version(ref, origin, files, int(tags["rlhf.format"]), has_weights=REMOVED_TAG not in tags)

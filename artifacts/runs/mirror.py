"""A stage's checkpoints, kept with its run on a shared store, so that another worker can continue from them."""

import json
from pathlib import Path

from rlhf_core.errors import RlhfError, require_format
from rlhf_core.runtime.atomic import atomic_path, remove
from rlhf_core.runtime.hashing import digest, hash_file
from rlhf_pipeline.artifacts.store.connection import connect, files_at
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.workspace import Workspace

FORMAT = 1
FOLDER = "resume"  # among the run's artifacts
TAG = "rlhf.resume"  # holds the hash of the current manifest, or nothing


class Mirror:
    """A copy of a local checkpoint folder among an MLflow run's artifacts.

    Each file is stored as `resume/HASH/NAME`, so an unchanged file is uploaded once. A manifest, `files.json`, maps the
    folder's paths to those hashes. The run's tag names the manifest, and changes only when every file is there.
    """

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._client = connect(workspace)
        self._run_id = run_id
        run = self._client.get_run(run_id)
        self._store = files_at(workspace, run.info.artifact_uri)
        self._manifest_hash = run.data.tags.get(TAG)
        self._uploaded_hashes: set[str] = set()

    def pull(self, folder: Path) -> None:
        """Replace the contents of `folder` with what was last pushed. If nothing was, leave it alone."""
        if not self._manifest_hash:
            return
        manifest_path = folder / ".files.json"
        self._download(f"{self._manifest_hash}/files.json", manifest_path)
        manifest = json.loads(manifest_path.read_text())
        require_format(manifest["format"], FORMAT, f"The checkpoint of run {self._run_id}")
        hashes = manifest["files"]
        self._uploaded_hashes = {self._manifest_hash, *hashes.values()}
        if hashes == _hash_files(folder):
            return

        for path in list(folder.iterdir()):
            remove(path)
        for name, file_hash in hashes.items():
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise RlhfError(f"The checkpoint of run {self._run_id} is damaged: it lists {name}.")
            self._download(f"{file_hash}/{path.name}", path)
            if _hash_name_and_content(path) != file_hash:
                raise RlhfError(
                    f"The checkpoint of run {self._run_id} is damaged: {name} does not match its SHA-256. "
                    f"Delete the run's tag {TAG} and {folder} to start the stage afresh."
                )

    def push(self, folder: Path) -> None:
        """Upload what is new in `folder`, switch to its manifest, and then delete what only the old one named."""
        hashes = _hash_files(folder)
        for name, file_hash in hashes.items():
            if file_hash not in self._uploaded_hashes:
                self._client.log_artifact(self._run_id, str(folder / name), f"{FOLDER}/{file_hash}")

        manifest_hash = digest(hashes)
        manifest = json.dumps({"format": FORMAT, "files": hashes})
        self._client.log_text(self._run_id, manifest, f"{FOLDER}/{manifest_hash}/files.json")
        self._client.set_tag(self._run_id, TAG, manifest_hash)
        self._manifest_hash = manifest_hash

        previous_hashes = self._uploaded_hashes
        self._uploaded_hashes = {manifest_hash, *hashes.values()}
        for obsolete_hash in previous_hashes - self._uploaded_hashes:
            self._delete(f"{FOLDER}/{obsolete_hash}")

    def clear(self) -> None:
        """Delete everything that was pushed."""
        if self._manifest_hash:
            self._client.set_tag(self._run_id, TAG, "")
            self._delete(FOLDER)

    def _download(self, name: str, path: Path) -> None:
        """Download one stored file to `path`, where it appears whole or not at all."""
        with atomic_path(path) as draft:
            scratch = draft.with_name(".download")
            scratch.mkdir(exist_ok=True)
            downloaded = patiently(lambda: self._store.download_artifacts(f"{FOLDER}/{name}", str(scratch)))
            Path(downloaded).replace(draft)
            remove(scratch)

    def _delete(self, path: str) -> None:
        patiently(lambda: self._store.delete_artifacts(path))


def _hash_files(folder: Path) -> dict[str, str]:
    """Return each file's hash by its path within `folder`. Names that start with a dot are drafts, and left out."""
    hashes = {}
    for path in folder.rglob("*"):
        relative = path.relative_to(folder)
        is_draft = any(part.startswith(".") for part in relative.parts)
        if path.is_file() and not is_draft:
            hashes[relative.as_posix()] = _hash_name_and_content(path)
    return hashes


def _hash_name_and_content(path: Path) -> str:
    # A file is uploaded under its name, so equal contents with different names must get different hashes.
    return digest(path.name, hash_file(path))

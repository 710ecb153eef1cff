"""A stage's checkpoints, kept with its run on a shared store, so that another worker can continue from them."""

import json
from pathlib import Path

from rlhf_core.atomic import atomic_path, remove
from rlhf_core.errors import RlhfError, require_format
from rlhf_core.hashing import digest, hash_file
from rlhf_pipeline.artifacts.connection import connect, files_at
from rlhf_pipeline.artifacts.outages import patiently
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 1
FOLDER, TAG = "resume", "rlhf.resume"


class Mirror:
    """Each file is stored under its hash, and a tag names the list of them: it changes only once all are there."""

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._client, self._run_id = connect(workspace), run_id
        run = self._client.get_run(run_id)
        self._store, self._listing = files_at(workspace, run.info.artifact_uri), run.data.tags.get(TAG)
        self._stored: set[str] = set()

    def pull(self, folder: Path) -> None:
        """Make `folder` what was last pushed, if anything was."""
        if not self._listing:
            return
        self._download(f"{self._listing}/files.json", listing := folder / ".files.json")
        stored = json.loads(listing.read_text())
        require_format(stored["format"], FORMAT, f"The checkpoint of run {self._run_id}")
        self._stored = {self._listing, *stored["files"].values()}
        if stored["files"] == _hashes(folder):
            return
        for path in list(folder.iterdir()):
            remove(path)
        for name, sha256 in stored["files"].items():
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise RlhfError(f"The checkpoint of run {self._run_id} is damaged: it lists {name}.")
            self._download(f"{sha256}/{path.name}", path)
            if _address(path) != sha256:
                raise RlhfError(
                    f"The checkpoint of run {self._run_id} is damaged: {name} does not match its SHA-256. "
                    f"Delete the run's tag {TAG} and {folder} to start the stage afresh."
                )

    def push(self, folder: Path) -> None:
        files = _hashes(folder)
        listing = digest(files)
        for name, sha256 in files.items():
            if sha256 not in self._stored:
                self._client.log_artifact(self._run_id, str(folder / name), f"{FOLDER}/{sha256}")
        content = json.dumps({"format": FORMAT, "files": files})
        self._client.log_text(self._run_id, content, f"{FOLDER}/{listing}/files.json")
        self._client.set_tag(self._run_id, TAG, listing)
        before, self._stored, self._listing = self._stored, {listing, *files.values()}, listing
        for sha256 in before - self._stored:
            self._delete(f"{FOLDER}/{sha256}")

    def clear(self) -> None:
        if self._listing:
            self._client.set_tag(self._run_id, TAG, "")
            self._delete(FOLDER)

    def _download(self, name: str, path: Path) -> None:
        with atomic_path(path) as draft:
            (scratch := draft.with_name(".download")).mkdir(exist_ok=True)
            Path(patiently(lambda: self._store.download_artifacts(f"{FOLDER}/{name}", str(scratch)))).replace(draft)
            remove(scratch)

    def _delete(self, path: str) -> None:
        patiently(lambda: self._store.delete_artifacts(path))


def _hashes(folder: Path) -> dict[str, str]:
    """Without drafts, whose names start with a dot."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name: _address(folder / name) for name in names if "/." not in f"/{name}"}


def _address(path: Path) -> str:
    """A file is uploaded under its own name, so that is part of what identifies it."""
    return digest(path.name, hash_file(path))

"""One writer for each recipe name, among workspaces that share nothing but an MLflow store.

A workspace raises a flag (a tag of the ledger), and goes on only if it then sees no other. It keeps changing the
flag's value. One that is watched for half a minute and does not change is dead, so no two clocks need agree.
Whoever got through last is named in another tag, which settles it if one that was taken for dead comes back.
"""

import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast
from uuid import uuid4

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from rlhf_core.atomic import atomic_path
from rlhf_core.console import say
from rlhf_core.errors import Busy, RlhfError
from rlhf_core.hashing import digest
from rlhf_pipeline.artifacts.connection import connect, ensure_registered
from rlhf_pipeline.artifacts.outages import PatientClient, patiently
from rlhf_pipeline.artifacts.workspace import Workspace

HOLDER = "holder"
LEASES = "leases"  # how many have been taken
SECONDS_BETWEEN_BEATS = 3
LOOKS_UNTIL_DEAD = 30  # a second apart. Looks are counted and not seconds, so that an outage kills nobody

_held: dict[tuple[Workspace, str], "_Lease"] = {}


@contextmanager
def exclusive(workspace: Workspace, name: str) -> Iterator[None]:
    """Raises `Busy` if another command is changing this name's versions and ledger. It may be taken again."""
    with workspace.exclusive(name):
        if (workspace, name) in _held:
            yield
            return
        lease = _Lease(workspace, name)
        lease.acquire()
        _held[workspace, name] = lease
        try:
            yield
        finally:
            _held.pop((workspace, name)).release()


def lease_number(workspace: Workspace, name: str) -> int:
    """Each holder's is higher than that of the one before. It is 0 when this process holds no lease."""
    lease = _held.get((workspace, name))
    return lease.number if lease else 0


def while_leased(workspace: Workspace, name: str, write: Callable[[MlflowClient], object]) -> None:
    """Make one write, through any outage. The lease may be lost during the wait, so each try checks it first."""

    def attempt() -> None:
        require_lease(workspace, name)
        write(cast(PatientClient, connect(workspace)).impatient)

    patiently(attempt)


def require_lease(workspace: Workspace, name: str) -> None:
    """Before a write: a process that was frozen or cut off may have been taken for dead."""
    if lease := _held.get((workspace, name.partition("+")[0])):
        lease.require()


class _Lease:
    def __init__(self, workspace: Workspace, name: str) -> None:
        self._client, self._name, self._model = connect(workspace), name, f"{name}.ledger"
        # The file lock is held, so a flag with this workspace's own key was left by a killed process.
        self._key = f"lease.{digest(socket.gethostname(), str(workspace.root), _identity(workspace))[:16]}"
        self._token = uuid4().hex
        self.number = 0
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def acquire(self) -> None:
        ensure_registered(self._client, self._model)
        while True:
            self._outlive_others()
            self._beat()
            if self._flags().keys() == {self._key}:
                self.number = 1 + int(self._client.get_registered_model(self._model).tags.get(LEASES, 0))
                self._client.set_registered_model_tag(self._model, LEASES, str(self.number))
                self._client.set_registered_model_tag(self._model, HOLDER, self._token)
                return self._heart.start()
            self._lower(self._key)
            time.sleep(random.uniform(0, 1))

    def release(self) -> None:
        self._ended.set()
        self._heart.join(SECONDS_BETWEEN_BEATS)
        with suppress(RlhfError, MlflowException):
            self._lower(self._key)

    def require(self) -> None:
        if not self._holds():
            raise RlhfError(f"Another worker took over '{self._name}' while this one was out of reach, so it stops.")

    def _holds(self) -> bool:
        tags = self._client.get_registered_model(self._model).tags
        return tags.get(HOLDER) == self._token and self._key in tags

    def _flags(self) -> dict[str, str]:
        tags = self._client.get_registered_model(self._model).tags
        return {key: value for key, value in tags.items() if key.startswith("lease.")}

    def _outlive_others(self) -> None:
        if not (first := {key: value for key, value in self._flags().items() if key != self._key}):
            return
        say(f"Another worker had '{self._name}'. Watching for up to {LOOKS_UNTIL_DEAD} seconds whether it still does.")
        for _ in range(LOOKS_UNTIL_DEAD):
            time.sleep(1)
            if not (now := {key: value for key, value in self._flags().items() if key in first}):
                return
            if any(first[key] != value for key, value in now.items()):
                raise Busy(f"Another command is working on '{self._name}', on another worker. Wait for it to end.")
        for key in first:
            self._lower(key)

    def _beat(self) -> None:
        self._client.set_registered_model_tag(self._model, self._key, uuid4().hex)

    def _keep_beating(self) -> None:
        while not self._ended.wait(SECONDS_BETWEEN_BEATS):
            with suppress(RlhfError, MlflowException):
                if not self._holds() or self._ended.is_set():
                    return
                self._beat()

    def _lower(self, key: str) -> None:
        self._client.delete_registered_model_tag(self._model, key)


def _identity(workspace: Workspace) -> str:
    """Containers of one image can have the same host name and the same paths."""
    path = workspace.root / "locks" / "identity"
    with workspace.lock("workspace"):
        if not path.exists():
            with atomic_path(path) as draft:
                draft.write_text(uuid4().hex)
    return path.read_text()

"""A lock that allows one writer for each recipe name, among workers that share nothing but an MLflow store.

MLflow has no locks, so this one is made of tags on the registered model `NAME.ledger`:

- A worker claims the name by setting a tag `lease.ID`, and goes on only if it then sees no other worker's claim.
- While it works, a heartbeat keeps changing that tag's value. A claim that another worker watches for half a minute
  without a change is dead, and is removed. So no two clocks need to agree.
- The tag `holder` names whoever took the lease last. If a worker that was taken for dead comes back, that tells it to
  stop.
"""

import operator
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast
from uuid import uuid4

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from tenacity import retry, retry_if_result, wait_random

from rlhf_core.errors import Busy, RlhfError
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.store.connection import connect, ensure_registered
from rlhf_pipeline.artifacts.store.outages import PatientClient, patiently
from rlhf_pipeline.artifacts.store.workspace import Workspace

HOLDER_TAG = "holder"
COUNT_TAG = "leases"  # how many leases have been taken so far
CLAIM_PREFIX = "lease."
SECONDS_BETWEEN_BEATS = 3
# Looks are a second apart. They are counted, and not timed, so that a server outage makes nobody seem dead.
LOOKS_UNTIL_DEAD = 30

_held: dict[tuple[Workspace, str], "_Lease"] = {}  # this process's leases, by workspace and recipe name


@contextmanager
def exclusive(workspace: Workspace, name: str) -> Iterator[None]:
    """Hold the right to change a recipe name's versions and ledger, against all workers that share the store.

    Raises `Busy` if another command holds it. A process that already holds it may enter again.
    """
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
    """Return the serial number of this process's lease, or 0 if it has none. Each lease's is higher than the last."""
    lease = _held.get((workspace, name))
    return lease.number if lease else 0


def while_leased(workspace: Workspace, name: str, write: Callable[[MlflowClient], object]) -> None:
    """Call `write` with a client, retrying through outages. Each try first checks that the lease was not lost."""

    def attempt() -> None:
        require_lease(workspace, name)
        write(cast(PatientClient, connect(workspace)).impatient)

    patiently(attempt)


def require_lease(workspace: Workspace, name: str) -> None:
    """Raise if this process took the lease and has since lost it, because it was frozen or cut off for too long."""
    recipe_name = name.partition("+")[0]  # by-products such as `NAME+sweep` are under their recipe's lease
    lease = _held.get((workspace, recipe_name))
    if lease:
        lease.require()


class _Lease:
    """One worker's claim on a recipe name, and the thread that keeps the claim alive."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._client = connect(workspace)
        self._name = name
        self._model = f"{name}.ledger"
        # A workspace always claims with the same tag. Its file lock is held by now, so if that tag is already there,
        # a killed process left it, and there is no need to wait for it to die.
        worker_id = digest(socket.gethostname(), str(workspace.root), _workspace_id(workspace))[:16]
        self._claim_tag = f"{CLAIM_PREFIX}{worker_id}"
        self._token = uuid4().hex
        self.number = 0
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        """Take the lease and start the heartbeat, or raise `Busy` if a living worker has it."""
        ensure_registered(self._client, self._model)
        self._claim()
        self.number = 1 + int(self._tags().get(COUNT_TAG, 0))
        self._client.set_registered_model_tag(self._model, COUNT_TAG, str(self.number))
        self._client.set_registered_model_tag(self._model, HOLDER_TAG, self._token)
        self._heartbeat.start()

    def release(self) -> None:
        """Stop the heartbeat and withdraw the claim. If the store is out of reach, the claim is left to die."""
        self._released.set()
        self._heartbeat.join(SECONDS_BETWEEN_BEATS)
        with suppress(RlhfError, MlflowException):
            self._remove_claim(self._claim_tag)

    def require(self) -> None:
        """Raise if another worker has taken the lease over."""
        if not self._is_held():
            raise RlhfError(f"Another worker took over '{self._name}' while this one was out of reach, so it stops.")

    @retry(retry=retry_if_result(operator.not_), wait=wait_random(0, 1))
    def _claim(self) -> bool:
        """Claim the name. Workers that do so at the same moment all withdraw, and random waits let one go first."""
        self._wait_for_other_claims()
        self._renew_claim()
        is_alone = self._claims().keys() == {self._claim_tag}
        if not is_alone:
            self._remove_claim(self._claim_tag)
        return is_alone

    def _tags(self) -> dict[str, str]:
        return self._client.get_registered_model(self._model).tags

    def _is_held(self) -> bool:
        tags = self._tags()
        return tags.get(HOLDER_TAG) == self._token and self._claim_tag in tags

    def _claims(self) -> dict[str, str]:
        """Return every worker's claim tag, with the value that its last heartbeat wrote."""
        return {tag: value for tag, value in self._tags().items() if tag.startswith(CLAIM_PREFIX)}

    def _wait_for_other_claims(self) -> None:
        """Watch other workers' claims until they are withdrawn or prove dead. Raise `Busy` if one is renewed."""
        first_seen = {tag: value for tag, value in self._claims().items() if tag != self._claim_tag}
        if not first_seen:
            return
        say(f"Another worker had '{self._name}'. Watching for up to {LOOKS_UNTIL_DEAD} seconds whether it still does.")
        for _ in range(LOOKS_UNTIL_DEAD):
            time.sleep(1)
            remaining = {tag: value for tag, value in self._claims().items() if tag in first_seen}
            if not remaining:
                return
            if any(value != first_seen[tag] for tag, value in remaining.items()):
                raise Busy(f"Another command is working on '{self._name}', on another worker. Wait for it to end.")
        for tag in first_seen:
            self._remove_claim(tag)

    def _renew_claim(self) -> None:
        self._client.set_registered_model_tag(self._model, self._claim_tag, uuid4().hex)

    def _keep_renewing(self) -> None:
        """Renew the claim every few seconds, until the lease is released or lost."""
        while not self._released.wait(SECONDS_BETWEEN_BEATS):
            with suppress(RlhfError, MlflowException):
                if not self._is_held() or self._released.is_set():
                    return
                self._renew_claim()

    def _remove_claim(self, tag: str) -> None:
        self._client.delete_registered_model_tag(self._model, tag)


def _workspace_id(workspace: Workspace) -> str:
    """Return a random id that is kept in the workspace. Containers of one image can share a host name and paths."""
    path = workspace.root / "locks" / "identity"
    with workspace.lock("workspace"):
        if not path.exists():
            with atomic_path(path) as draft:
                draft.write_text(uuid4().hex)
    return path.read_text()

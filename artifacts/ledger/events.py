"""Keeping a ledger's events in MLflow, with a copy in the workspace from which a deleted ledger is rebuilt.

Each event is a tag `event.INDEX.LEASE` of the registered model `NAME.ledger`. One that is too long for a tag is
written first as the tags `part.INDEX.LEASE.NUMBER`, and its own tag then says only how many those are.
"""

import json
import os
from datetime import UTC, datetime
from typing import Any

from mlflow.exceptions import MlflowException

from rlhf_core.credentials import without_secrets
from rlhf_core.errors import require_format
from rlhf_core.runtime.atomic import atomic_path
from rlhf_pipeline.artifacts.store.connection import MISSING, connect, ensure_registered, is_empty
from rlhf_pipeline.artifacts.store.lease import lease_number, while_leased
from rlhf_pipeline.artifacts.store.workspace import Workspace

FORMAT = 5
LONGEST_EXPERIMENT_TAG = 5000  # characters, in PostgreSQL and MySQL

# One stored JSON object. Besides "format" and "time", it is one of:
#   {"round": NUMBER, "set": {FIELD: VALUE}}   sets some fields of a `Round`
#   {"promotion": {FIELD: VALUE}}              records a `Promotion`
#   {"sweep": [POSITION, REUSES]}              records the `PromptUsage` that a sweep reached
#   {"compare": POSITION}                      records the position that `rlhf compare` reached
Event = dict[str, Any]
Tags = dict[str, str]


class LedgerStore:
    """The events of one recipe name. Anyone may read them. A writer must hold `lease.exclusive`."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace = workspace
        self._name = name
        self._model = f"{name}.ledger"
        # A workspace may be used with several stores, and its own store moves with it.
        copy_name = workspace.tag(name) if os.environ.get("MLFLOW_TRACKING_URI", "").startswith("http") else name
        self._copy = workspace.root / "ledgers" / f"{copy_name}.ledger.json"

    def events(self) -> list[Event]:
        """Read every event from the store, oldest first."""
        return self._decoded(self._stored_tags())

    def append(self, event: Event) -> None:
        """Store one more event."""
        content = json.dumps({"format": FORMAT, "time": datetime.now(UTC).isoformat(), **without_secrets(event)})
        # A request may be retried, or arrive late, after another worker has taken over. With the lease's number in
        # the key it then overwrites nothing.
        place = f"{len(self.events()) + 1:08d}.{lease_number(self._workspace, self._name):08d}"
        tags = {}
        if len(content) > LONGEST_EXPERIMENT_TAG:
            for number, start in enumerate(range(0, len(content), LONGEST_EXPERIMENT_TAG)):
                tags[f"part.{place}.{number}"] = content[start : start + LONGEST_EXPERIMENT_TAG]
            content = json.dumps({"format": FORMAT, "parts": len(tags)})
        self._write(tags | {f"event.{place}": content})
        self.save_copy()

    def save_copy(self) -> None:
        """Bring the workspace's copy up to date with the store. An empty ledger never replaces it."""
        tags = self._stored_tags()
        if tags and tags != self._copied_tags():
            with atomic_path(self._copy) as draft:
                draft.write_text(json.dumps(tags, indent=1, sort_keys=True))

    def copied_events(self) -> list[Event]:
        """The events of the workspace's copy if the store lacks some of them, and otherwise none."""
        copied = self._copied_tags()
        stored = self._stored_tags()
        return self._decoded(copied | stored) if copied.keys() - stored.keys() else []

    def restore(self) -> None:
        """Write back whatever the copy has and the store lacks."""
        stored = self._stored_tags()
        copied = self._copied_tags()
        parts_first = sorted(copied.keys() - stored.keys(), key=lambda key: (key.startswith("event."), key))
        self._write({key: copied[key] for key in parts_first})

    def _write(self, tags: Tags) -> None:
        ensure_registered(connect(self._workspace), self._model)

        def write(client: Any) -> None:
            for key, value in tags.items():
                client.set_registered_model_tag(self._model, key, value)

        while_leased(self._workspace, self._name, write)

    def _copied_tags(self) -> Tags:
        return json.loads(self._copy.read_text()) if self._copy.exists() else {}

    def _stored_tags(self) -> Tags:
        if is_empty(self._workspace):
            return {}
        try:
            tags = connect(self._workspace).get_registered_model(self._model).tags
        except MlflowException as error:
            if error.error_code != MISSING:
                raise
            return {}
        return {key: value for key, value in tags.items() if key.startswith(("event.", "part."))}

    def _decoded(self, tags: Tags) -> list[Event]:
        # Where two writers took one index, the later lease sorts last and is kept.
        key_by_index = {key.split(".")[1]: key for key in sorted(tags) if key.startswith("event.")}
        events = []
        for key in key_by_index.values():
            event = json.loads(tags[key])
            require_format(event["format"], FORMAT, f"The ledger of '{self._name}'")
            if "parts" in event:
                place = key.removeprefix("event.")
                event = json.loads("".join(tags[f"part.{place}.{number}"] for number in range(event["parts"])))
            events.append(event)
        return events

"""The append-only record of a recipe name's rounds."""

import json
from datetime import UTC, datetime
from typing import Any

from mlflow.exceptions import MlflowException
from pydantic import BaseModel

from rlhf_core.errors import RlhfError, require_format
from rlhf_pipeline.artifacts.connection import MISSING, connect, ensure_registered, is_empty
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 1
WAITING = "waiting_for_labels"


class Round(BaseModel):
    round: int
    finished: bool = False
    outcome: str = "open"
    reason: str | None = None
    promoted: bool = False
    original: str | None = None
    prompts: str | None = None
    preferences: str | None = None
    reward: str | None = None
    policy: str | None = None
    reward_accuracy: float | None = None
    win_rate: float | None = None  # over the original policy, on test prompts
    win_rate_interval: tuple[float, float] | None = None
    length_controlled_win_rate: float | None = None
    champion_win_rate: float | None = None
    test_prompts: int | None = None
    kl: float | None = None  # to the original policy
    gold: str | None = None  # who judged, and what that judge shares with the labels
    alarms: list[str] = []  # raised in training or in the test
    run_id: str | None = None
    reward_run_id: str | None = None
    test_run_id: str | None = None
    fingerprint: str | None = None  # of the recipe and its data
    test_position: int = 0
    test_reuses: int = 0


class Ledger:
    """Each event is one tag of the registered model `NAME.ledger`, and sets some fields of one round.

    It is the authority on the champion; the alias follows it. Writers hold `Workspace.exclusive`.
    """

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name

    def _events(self) -> list[dict[str, Any]]:
        if is_empty(self._workspace):
            return []
        try:
            tags = connect(self._workspace).get_registered_model(f"{self._name}.ledger").tags
        except MlflowException as error:
            if error.error_code != MISSING:
                raise
            return []
        events = [json.loads(tags[key]) for key in sorted(tags) if key.startswith("event.")]
        for event in events:
            require_format(event["format"], FORMAT, f"The ledger of '{self._name}'")
        return events

    def rounds(self) -> list[Round]:
        fields: dict[int, dict[str, Any]] = {}
        for event in self._events():
            fields.setdefault(event["round"], {"round": event["round"]}).update(event["set"])
        return [Round(**fields[number]) for number in sorted(fields)]

    def finished(self) -> list[Round]:
        return [entry for entry in self.rounds() if entry.finished]

    def champion(self) -> str | None:
        """The last promoted policy or, before any, the original."""
        rounds = self.rounds()[::-1]
        promoted = next((entry.policy for entry in rounds if entry.promoted), None)
        return promoted or next((entry.original for entry in rounds if entry.original), None)

    def record(self, number: int, **fields: Any) -> Round:
        before = next((entry for entry in self.rounds() if entry.round == number), Round(round=number))
        if before.finished:
            raise RlhfError(f"Round {number} of '{self._name}' is finished and cannot change.")
        after = Round(**before.model_dump() | fields)
        if after != before:
            client = connect(self._workspace)
            ensure_registered(client, f"{self._name}.ledger")
            event = {"format": FORMAT, "time": datetime.now(UTC).isoformat(), "round": number, "set": fields}
            key = f"event.{len(self._events()) + 1:08d}"
            client.set_registered_model_tag(f"{self._name}.ledger", key, json.dumps(event))
            self.sync_alias()
        return after

    def sync_alias(self) -> None:
        if champion := self.champion():
            Registry(self._workspace).set_alias(champion, "champion")

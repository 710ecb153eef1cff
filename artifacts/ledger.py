"""The append-only record of a recipe name's rounds and promotions."""

import json
from datetime import UTC, datetime
from typing import Any

from mlflow.exceptions import MlflowException
from pydantic import BaseModel

from rlhf_core.errors import RlhfError, require_format
from rlhf_pipeline.artifacts.connection import MISSING, connect, ensure_registered, is_empty
from rlhf_pipeline.artifacts.lease import require_lease
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 1
WAITING = "waiting_for_labels"
Event = dict[str, Any]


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


class Promotion(BaseModel):
    """Made by hand, with no test."""

    policy: str
    previous: str | None
    by: str
    reason: str | None
    time: str = ""


class Ledger:
    """Each event is one tag of the registered model `NAME.ledger`. It sets some fields of one round, or records a
    promotion by hand, or how many test prompts a sweep has seen.

    It is the authority on the champion; the alias follows it. Writers hold `exclusive`.
    """

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name

    def _events(self) -> list[Event]:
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

    def _append(self, event: Event) -> None:
        client, before = connect(self._workspace), self.champion()
        ensure_registered(client, f"{self._name}.ledger")
        require_lease(self._workspace, self._name)
        content = json.dumps({"format": FORMAT, "time": datetime.now(UTC).isoformat(), **event})
        client.set_registered_model_tag(f"{self._name}.ledger", f"event.{len(self._events()) + 1:08d}", content)
        if self.champion() != before:
            self.sync_alias()

    def rounds(self) -> list[Round]:
        fields: dict[int, dict[str, Any]] = {}
        for event in self._events():
            if "round" in event:
                fields.setdefault(event["round"], {"round": event["round"]}).update(event["set"])
        return [Round(**fields[number]) for number in sorted(fields)]

    def finished(self) -> list[Round]:
        return [entry for entry in self.rounds() if entry.finished]

    def promotions(self) -> list[Promotion]:
        return [Promotion(**event["promotion"], time=event["time"]) for event in self._events() if "promotion" in event]

    def champion(self) -> str | None:
        """The last promoted policy or, before any, the original."""
        return self._reign()[0]

    def _reign(self) -> tuple[str | None, str]:
        """The champion, and how it became that."""
        rounds = {entry.round: entry for entry in self.rounds()}
        for event in reversed(self._events()):
            if own := event.get("promotion"):
                why = f" {own['reason']}" if own["reason"] else ""
                return own["policy"], f"{own['by']} promoted it by hand, over {own['previous']}.{why}"
            if event.get("set", {}).get("promoted"):
                entry = rounds[event["round"]]
                return entry.policy, f"Round {entry.round} promoted it. {entry.reason}"
        original = next((entry.original for entry in reversed(rounds.values()) if entry.original), None)
        return original, "It is the original policy."

    def test_prompts_used(self) -> tuple[int, int]:
        """Position and reuses. A sweep's count too: the settings of the next round may have been picked on them."""
        used = [(entry.test_position, entry.test_reuses) for entry in self.finished()]
        used += [tuple(event["sweep"]) for event in self._events() if "sweep" in event]
        return max((own[0] for own in used), default=0), max((own[1] for own in used), default=0)

    def record(self, number: int, **fields: Any) -> Round:
        before = next((entry for entry in self.rounds() if entry.round == number), Round(round=number))
        if before.finished:
            raise RlhfError(f"Round {number} of '{self._name}' is finished and cannot change.")
        after = Round(**before.model_dump() | fields)
        if after != before:
            self._append({"round": number, "set": fields})
        return after

    def record_promotion(self, promotion: Promotion) -> None:
        self._append({"promotion": promotion.model_dump(exclude={"time"})})

    def record_sweep(self, entry: Round) -> None:
        position, reuses = self.test_prompts_used()
        if entry.test_position > position or entry.test_reuses > reuses:
            self._append({"sweep": [entry.test_position, entry.test_reuses]})

    def sync_alias(self) -> None:
        champion, story = self._reign()
        if champion:
            Registry(self._workspace).set_champion(champion, story)


class Trial(Ledger):
    """A sweep's view: the finished rounds, and a next one that exists only in memory."""

    def __init__(self, workspace: Workspace, name: str, label: str) -> None:
        super().__init__(workspace, name)
        self.label = label
        self.collected: list[str] = []
        stored = super()._events()
        ends = {event["round"]: at for at, event in enumerate(stored) if event.get("set", {}).get("finished")}
        # Sweeps between the same two rounds share their test prompts, and so can be compared.
        self._own = [
            event
            for at, event in enumerate(stored)
            if event.get("round") in ends
            or "promotion" in event
            or ("sweep" in event and at < max([0, *ends.values()]))
        ]

    def _events(self) -> list[Event]:
        return self._own

    def _append(self, event: Event) -> None:
        self._own.append(event)

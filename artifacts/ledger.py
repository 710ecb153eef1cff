"""The append-only record of a recipe name's rounds and promotions."""

import json
from datetime import UTC, datetime
from typing import Any

from mlflow.exceptions import MlflowException
from pydantic import BaseModel

from rlhf_core.advice import Diagnosis
from rlhf_core.errors import InputError, RlhfError, require_format
from rlhf_pipeline.artifacts.connection import MISSING, connect, ensure_registered, is_empty
from rlhf_pipeline.artifacts.lease import lease_number, while_leased
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 2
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
    reward_weaknesses: dict[str, float] = {}  # the probes that usually raise its score, and how often
    win_rate: float | None = None  # over the original policy, on test prompts
    win_rate_interval: tuple[float, float] | None = None
    length_controlled_win_rate: float | None = None
    champion_win_rate: float | None = None
    alpha: float | None = None  # the one-sided error level that its test spent
    test_prompts: int | None = None
    diagnosis: Diagnosis | None = None  # if it promoted nothing
    kl: float | None = None  # to the original policy
    gold: str | None = None  # who judged, and what that judge shares with the labels
    alarms: list[str] = []  # raised in training or in the test
    run_id: str | None = None
    reward_run_id: str | None = None
    test_run_id: str | None = None
    fingerprint: str | None = None  # of the recipe and its data
    defaults: int = 1  # the edition of the defaults with which it began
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
    promotion by hand, or how many test prompts a sweep or a comparison has seen.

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
        # A key is `event.PLACE.LEASE`. Where two writers took one place, the later lease sorts last and is kept.
        by_place = {key.split(".")[1]: tags[key] for key in sorted(tags) if key.startswith("event.")}
        events = [json.loads(content) for content in by_place.values()]
        for event in events:
            require_format(event["format"], FORMAT, f"The ledger of '{self._name}'")
        return events

    def _append(self, event: Event) -> None:
        model = f"{self._name}.ledger"
        before = self.champion()
        ensure_registered(connect(self._workspace), model)
        content = json.dumps({"format": FORMAT, "time": datetime.now(UTC).isoformat(), **event})
        # A request may be retried, or arrive late, after another worker has taken over. With the lease's number in
        # the key it then overwrites nothing.
        key = f"event.{len(self._events()) + 1:08d}.{lease_number(self._workspace, self._name):08d}"
        while_leased(
            self._workspace,
            self._name,
            lambda client: client.set_registered_model_tag(model, key, content),
        )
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
        """Position and reuses. Sweeps and comparisons count too: the next candidate may be picked by what they show."""
        used = [(entry.test_position, entry.test_reuses) for entry in self.finished()]
        used += [tuple(event["sweep"]) for event in self._events() if "sweep" in event]
        used += [(event["compare"], 0) for event in self._events() if "compare" in event]
        return max((own[0] for own in used), default=0), max((own[1] for own in used), default=0)

    def attempts_on(self, champion: str) -> int:
        """The finished rounds that tested a candidate against this policy, in any of its times as the champion."""
        rounds = {entry.round: entry for entry in self.rounds()}
        reigning, attempts = None, 0
        for event in self._events():
            if "promotion" in event:
                reigning = event["promotion"]["policy"]
            elif event.get("set", {}).get("finished"):
                entry = rounds[event["round"]]
                attempts += bool(entry.test_prompts) and (reigning or entry.original) == champion
                reigning = entry.policy if entry.promoted else reigning
        return attempts

    def require_no_test_under_way(self, intruder: str) -> None:
        if any(entry.outcome == WAITING and entry.policy for entry in self.rounds()):
            raise InputError(
                f"People are judging the open round's test, whose prompts {intruder} would use up. Finish it first."
            )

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

    def record_comparison(self, position: int) -> None:
        if position > self.test_prompts_used()[0]:
            self._append({"compare": position})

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
            or "compare" in event
            or ("sweep" in event and at < max([0, *ends.values()]))
        ]

    def _events(self) -> list[Event]:
        return self._own

    def _append(self, event: Event) -> None:
        self._own.append(event)

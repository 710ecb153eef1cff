"""The append-only record of a recipe name's rounds and promotions."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from rlhf_core.errors import InputError, RlhfError
from rlhf_core.evaluation.advice import Diagnosis
from rlhf_core.evaluation.authority import Authority
from rlhf_core.evaluation.rewards.audit import JudgeAudit
from rlhf_core.evaluation.statistics.intervals import Estimate
from rlhf_core.recipe.round_settings import RoundSettings
from rlhf_pipeline.artifacts.ledger.alias import move_alias
from rlhf_pipeline.artifacts.ledger.events import Event, LedgerStore
from rlhf_pipeline.artifacts.store.workspace import Workspace

WAITING = "waiting_for_labels"  # the outcome of an open round that needs people's votes
AWAITING_APPROVAL = "awaiting_approval"  # that of a finished round whose candidate a person has yet to approve


class Review(BaseModel):
    """A person's decision on a candidate that passed its test."""

    approved: bool
    by: str
    reason: str
    time: str


class Round(BaseModel):
    """What is known of one round so far. A field is None until the round reaches it, or if it does not apply."""

    round: int
    finished: bool = False
    outcome: str = "open"
    reason: str | None = None
    promoted: bool = False
    # The next five are references to the versions that the round used or made.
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
    suites: dict[str, dict[str, float]] = {}  # each suite's score, of the original, the champion and the candidate
    benchmarks: dict[str, dict[str, float]] = {}  # the same, of each task of `gold.benchmarks`
    rivals: dict[str, float] = {}  # the candidate's win rate over each of `gold.rivals`
    confirm_win_rate: float | None = None  # over the champion, by the judge of `gold.confirm`, if it was asked
    confirm_prompts: int | None = None
    judge_audit: JudgeAudit | None = None  # how gold's verdicts on those prompts compare with people's
    rests_on: Authority | None = None  # on whose word the verdict rests
    agreement_with_people: Estimate | None = None  # of that model, if it was checked
    approval: bool | tuple[str, ...] = False  # as the recipe had it
    review: Review | None = None
    run_id: str | None = None
    reward_run_id: str | None = None
    test_run_id: str | None = None
    fingerprint: str | None = None  # of the recipe and its data
    settings: RoundSettings | None = None  # as it opened. None if it finished in format 1 or 2
    test_position: int = 0  # with `test_reuses`, the `PromptUsage` after its test
    test_reuses: int = 0

    def explanation(self) -> list[str]:
        """Why it stands as it does, in paragraphs: a person's decision, the test's figures, and what to try."""
        paragraphs = [self.reason or "", str(self.diagnosis or "")]
        if self.review:
            verb = "approved" if self.review.approved else "rejected"
            paragraphs.insert(0, f"{self.review.by} {verb} {self.policy}: {self.review.reason}")
        return [paragraph for paragraph in paragraphs if paragraph]


class Promotion(BaseModel):
    """A change of champion that a person made by hand, with no test."""

    policy: str
    previous: str | None
    by: str
    reason: str | None
    time: str = ""


class PromptUsage(NamedTuple):
    """How much of a recipe's list of test prompts has been used."""

    position: int  # how far into the list the tests have got
    reuses: int  # how often a test has had to take prompts that were used before


class Ledger:
    """The history of one recipe name, as a list of events.

    The ledger decides who the champion is, and MLflow's `champion` alias follows it. Anyone may read it. A writer must
    hold `lease.exclusive`.
    """

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace = workspace
        self._name = name

    def rounds(self) -> list[Round]:
        """Return every round, oldest first. The last may still be open."""
        fields_by_round: dict[int, dict[str, Any]] = {}
        for event in self._events():
            if "round" in event:
                fields = fields_by_round.setdefault(event["round"], {"round": event["round"]})
                fields.update(event["set"])
        return [Round(**fields_by_round[number]) for number in sorted(fields_by_round)]

    def finished(self) -> list[Round]:
        """Return the finished rounds, oldest first."""
        return [entry for entry in self.rounds() if entry.finished]

    def first_format(self, number: int) -> int | None:
        """Return the format of the first event of that round, if it has any."""
        return next((event["format"] for event in self._events() if event.get("round") == number), None)

    def promotions(self) -> list[Promotion]:
        """Return the promotions that were made by hand, oldest first."""
        return [Promotion(**event["promotion"], time=event["time"]) for event in self._events() if "promotion" in event]

    def champion(self) -> str | None:
        """Return the reference of the policy that was promoted last or, before any was, of the original policy."""
        champion, _ = self._champion_and_explanation()
        return champion

    def why_champion(self) -> str:
        """Return a sentence or two on how the champion became it."""
        _, explanation = self._champion_and_explanation()
        return explanation

    def test_prompts_used(self) -> PromptUsage:
        """Return how far the test prompts have been used.

        Sweeps and comparisons count as well as rounds, since the next candidate may be picked by what they showed.
        """
        usages = [PromptUsage(0, 0)]
        usages += [PromptUsage(entry.test_position, entry.test_reuses) for entry in self.finished()]
        for event in self._events():
            if "sweep" in event:
                usages.append(PromptUsage(*event["sweep"]))
            if "compare" in event:
                usages.append(PromptUsage(event["compare"], 0))
        return PromptUsage(max(usage.position for usage in usages), max(usage.reuses for usage in usages))

    def attempts_on(self, champion: str) -> int:
        """Count the finished rounds that tested a candidate against this policy, whenever it was the champion."""
        return sum(bool(entry.test_prompts) for entry in self._challenges_to(champion))

    def confirmations_on(self, champion: str) -> int:
        """Count those of them that also asked the judge of `gold.confirm`."""
        return sum(bool(entry.confirm_prompts) for entry in self._challenges_to(champion))

    def _challenges_to(self, champion: str) -> list[Round]:
        """Return the rounds that finished while this policy was the champion."""
        rounds = {entry.round: entry for entry in self.rounds()}
        reigning = self._first_original()
        challenges = []
        for event in self._events():
            if "promotion" in event:
                reigning = event["promotion"]["policy"]
            elif _sets(event, "finished"):
                entry = rounds[event["round"]]
                if reigning == champion:
                    challenges.append(entry)
                if entry.promoted:
                    reigning = entry.policy
        return challenges

    def require_no_test_under_way(self, intruder: str) -> None:
        """Raise if people are judging a round's test. `intruder` names what wants test prompts, for the message."""
        if any(entry.outcome == WAITING and entry.policy for entry in self.rounds()):
            raise InputError(
                f"People are judging the open round's test, whose prompts {intruder} would use up. Finish it first."
            )

    def record(self, number: int, **fields: Any) -> Round:
        """Set some fields of an open or new round, and return the round. Nothing is written if nothing changes."""
        before = next((entry for entry in self.rounds() if entry.round == number), Round(round=number))
        if before.finished:
            raise RlhfError(f"Round {number} of '{self._name}' is finished and cannot change.")
        after = Round(**before.model_dump() | fields)
        if after != before:
            self._append({"round": number, "set": fields})
        return after

    def awaiting_approval(self) -> Round | None:
        """Return the round whose candidate a person has yet to approve or reject, if there is one."""
        return next((entry for entry in self.finished() if entry.outcome == AWAITING_APPROVAL), None)

    def record_review(self, number: int, review: Review) -> None:
        """Record the decision on a round that awaits approval. It is the only change that a finished round takes."""
        outcome = "promoted" if review.approved else "rejected"
        fields = {"outcome": outcome, "promoted": review.approved, "review": review.model_dump()}
        self._append({"round": number, "set": fields})

    def former_champions(self) -> set[str | None]:
        """Return every policy that has been the champion."""
        by_rounds = {self._first_original(), *(entry.policy for entry in self.rounds() if entry.promoted)}
        return by_rounds | {promotion.policy for promotion in self.promotions()}

    def record_promotion(self, promotion: Promotion) -> None:
        """Record a promotion by hand, which makes its policy the champion."""
        self._append({"promotion": promotion.model_dump(exclude={"time"})})

    def record_sweep(self, entry: Round) -> None:
        """Record that the test prompts of a sweep's round have been seen, if they had not been already."""
        used = self.test_prompts_used()
        if entry.test_position > used.position or entry.test_reuses > used.reuses:
            self._append({"sweep": [entry.test_position, entry.test_reuses]})

    def record_comparison(self, position: int) -> None:
        """Record that `rlhf compare` has seen the test prompts up to `position`, if they had not been already."""
        if position > self.test_prompts_used().position:
            self._append({"compare": position})

    def sync_alias(self) -> None:
        """Point MLflow's `champion` alias at the ledger's champion."""
        champion, explanation = self._champion_and_explanation()
        if champion:
            move_alias(self._workspace, champion, explanation)

    def _champion_and_explanation(self) -> tuple[str | None, str]:
        """Return the champion's reference, and a sentence on how it became the champion."""
        rounds = {entry.round: entry for entry in self.rounds()}
        for event in reversed(self._events()):
            if "promotion" in event:
                promotion = Promotion(**event["promotion"])
                explanation = f"{promotion.by} promoted it by hand, over {promotion.previous}."
                if promotion.reason:
                    explanation += f" {promotion.reason}"
                return promotion.policy, explanation
            if _sets(event, "promoted"):
                entry = rounds[event["round"]]
                approved = f", and {entry.review.by} approved" if entry.review else ""
                return entry.policy, f"Round {entry.round} promoted it{approved}. {entry.reason}"
        return self._first_original(), "It is the original policy."

    def _first_original(self) -> str | None:
        """Return the first champion. The original of a later base model is none until it is promoted."""
        return next((entry.original for entry in self.rounds() if entry.original), None)

    def _events(self) -> list[Event]:
        """Read every event from the store, oldest first."""
        return LedgerStore(self._workspace, self._name).events()

    def _append(self, event: Event) -> None:
        """Store one more event, and move the `champion` alias if the event changes the champion."""
        champion_before = self.champion()
        LedgerStore(self._workspace, self._name).append(event)
        if self.champion() != champion_before:
            self.sync_alias()


class Trial(Ledger):
    """The ledger as one run of a sweep sees it: the recipe's finished rounds, and a next round kept only in memory."""

    def __init__(self, workspace: Workspace, name: str, label: str) -> None:
        super().__init__(workspace, name)
        self.label = label  # names the combination of settings that is being tried
        self._memory = _events_seen_by_a_sweep(super()._events())

    def _events(self) -> list[Event]:
        return self._memory

    def _append(self, event: Event) -> None:
        self._memory.append(event)


def _sets(event: Event, field: str) -> bool:
    """Return whether an event sets a round's field to a true value."""
    return bool(event.get("set", {}).get(field))


def _events_seen_by_a_sweep(events: list[Event]) -> list[Event]:
    """Return the events without those of the open round, and without the sweeps since the last finished round.

    So sweeps between the same two rounds take the same test prompts, and can be compared.
    """
    finished_rounds = set()
    last_finish = 0
    for index, event in enumerate(events):
        if _sets(event, "finished"):
            finished_rounds.add(event["round"])
            last_finish = index

    seen = []
    for index, event in enumerate(events):
        is_of_finished_round = event.get("round") in finished_rounds
        is_earlier_sweep = "sweep" in event and index < last_finish
        if is_of_finished_round or is_earlier_sweep or "promotion" in event or "compare" in event:
            seen.append(event)
    return seen

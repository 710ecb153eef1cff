"""What a task is given: plain data and references, and never a loaded model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlhf_core.data.splits.sides import Side, Split
from rlhf_core.data.splits.unseen import UnseenPool, unseen_pool
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.rubrics import same_words
from rlhf_core.models.settings import Sampling
from rlhf_core.recipe import Recipe
from rlhf_core.recipe.round_settings import RoundSettings
from rlhf_core.rounds.decision import Decision
from rlhf_core.rounds.gold import models_that_teach
from rlhf_core.rounds.setup import RoundPolicies, Setup
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Round, Trial
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.references import SWEEP
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.data import load_split
from rlhf_pipeline.artifacts.versions.lineage import borrowed_models, known_trainings
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry, Version

COLLECTED = "collected"  # votes that a round collects are stored as `NAME+collected`
PEOPLE = "people"  # their identity as a judge


def rubric_of_batch(batch: Version) -> str | None:
    """The rubric in force when a batch of people's votes was stored."""
    return batch.origin.settings["collect"]["judge"].get("rubric")


@dataclass(frozen=True)
class Destination:
    """Where a stage's versions, runs and working files go."""

    workspace: Workspace
    name: str
    experiment: str
    round: int = 0  # 0 for work outside any round
    run_id: str | None = None  # the round's MLflow run
    settings: RoundSettings | None = None  # that the round stored as it opened

    @property
    def storage_name(self) -> str:
        """The name under which new versions and runs are stored."""
        return self.name

    @property
    def folder_name(self) -> str:
        """The name of its folders of working files and of reports."""
        return self.name

    @property
    def work_folder(self) -> Path:
        return self.workspace.work(self.folder_name)

    @property
    def registry(self) -> Registry:
        return Registry(self.workspace)


@dataclass(frozen=True, kw_only=True)
class RoundRefs(RoundPolicies):
    """The stored versions on which a round's stages build: its policies, and its split of the prompts."""

    prompts: str


@dataclass(frozen=True, kw_only=True)
class RoundContext(Destination):
    """One round of a recipe, in a workspace."""

    recipe: Recipe
    # These two are known once the task `settle_lengths` has run.
    sampling: Sampling | None = None
    split: Split | None = None  # with its pool as the policy reads it

    @property
    def setup(self) -> Setup:
        """The round as the core's stages see it."""
        return Setup(
            self.recipe,
            self.round,
            WorkspaceCatalog(self.registry),
            call_log=self.workspace.judge_calls,
            labels=self.workspace.labels,
            account_name=self.folder_name,
            settled=self.sampling,
        )

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.workspace, self.name)

    @property
    def run(self) -> Run:
        assert self.run_id is not None
        return Run(self.workspace, self.run_id)

    def report_path(self, kind: str) -> Path:
        return self.workspace.report(self.folder_name, self.round, kind)

    def load_split(self, refs: RoundRefs) -> Split:
        return self.split or load_split(self.registry, refs.prompts)

    def borrowed_models(self, models: Sequence[str | None]) -> list[str]:
        """The stored models of other recipes that have shaped these, or that the recipe learns from."""
        return borrowed_models(self.registry, self.name, [*models, *models_that_teach(self.recipe)])

    def unseen_prompts(self, refs: RoundRefs, side: Side, reward: str | None = None) -> UnseenPool:
        """The prompts of a side that no borrowed model has seen. `reward` is the round's, once there is one."""
        borrowed = self.borrowed_models([refs.start, refs.champion, reward])
        return unseen_pool(self.load_split(refs), side, known_trainings(self.registry, borrowed))

    def last_preferences(self) -> str | None:
        """The preferences of the last finished round that had any."""
        return next((entry.preferences for entry in reversed(self.ledger.finished()) if entry.preferences), None)

    def stored_batches(self) -> list[Version]:
        """Every batch of votes that has been collected in this round, under any settings."""
        stored = self.registry.versions(f"{self.name}+{COLLECTED}", "preferences")
        return [version for version in stored if version.origin.details["round"] == self.round]

    def peoples_batches(self) -> list[Version]:
        return [version for version in self.stored_batches() if version.origin.inputs["judge"] == PEOPLE]

    def collected_votes(self) -> list[str]:
        """The batches that the round uses: all but those of a judge, or under a rubric, that has since been changed.

        People's votes outlast a change to another judge, since they cannot be had again.
        """
        judge = self.recipe.collect.judge if self.recipe.collect else None
        identity = self.setup.identify(judge).identity if judge else None
        by_people = self.peoples_batches()
        rubric = rubric_of_batch(by_people[-1]) if by_people else None
        if judge and judge.asks_people:
            rubric = judge.model_dump().get("rubric")

        def is_used(batch: Version) -> bool:
            if batch in by_people:
                return same_words(rubric_of_batch(batch), rubric)
            return batch.origin.inputs["judge"] == identity

        return [batch.ref for batch in self.stored_batches() if is_used(batch)]

    def votes_on_test(self) -> int:
        """How many votes people have given on this round's final test, which another candidate would waste."""
        if not self.workspace.labels.exists():
            return 0
        queue = LabelQueue(self.workspace.labels)
        judge = self.recipe.people_who_test
        if judge is None or self.recipe.gold.judge or self.recipe.gold.confirm:
            return queue.votes_on_test(self.name, self.round)
        # It shares the collection's rubric. Unless a lead keeps the votes, a new one takes the round back to there.
        return queue.votes_on_test_under(self.name, self.round, judge.model_dump().get("rubric"))

    def under_test(self) -> Round | None:
        """The round's record if people have voted on its test. It then keeps the data of its candidate."""
        return self.ledger.rounds()[-1] if self.votes_on_test() else None

    def note_going_on(self) -> None:
        """Record that nothing holds the round up any more, unless people are still judging its test."""
        if not self.under_test():
            self.ledger.record(self.round, outcome="open", reason=None)

    def note_collected(self, ref: str) -> None:
        """Nothing needs noting: a round finds its batches in the registry."""

    @property
    def may_reuse_older_split(self) -> bool:
        """False, because a recipe's newest split must always be the one in force."""
        return False

    @property
    def most_test_prompts(self) -> int:
        return self.recipe.most_test_prompts

    @property
    def test_seed_name(self) -> str:
        return "test"

    @property
    def asks_to_confirm(self) -> bool:
        return self.recipe.gold.confirm is not None

    def conclude(self, decision: Decision) -> Decision:
        """The decision that goes into the ledger, given the test's."""
        return decision.pending_approval() if self.recipe.approval else decision

    def close_labelling(self) -> None:
        """Stop showing people the items of this round."""
        if self.workspace.labels.exists():
            LabelQueue(self.workspace.labels).close(self.name)


@dataclass(frozen=True, kw_only=True)
class CompareContext(RoundContext):
    """A comparison, which may wait for people while rounds finish and clear their own working files."""

    @property
    def folder_name(self) -> str:
        return f"{self.name}+compare"


@dataclass(frozen=True, kw_only=True)
class SweepContext(RoundContext):
    """One combination of a sweep. It reads the recipe's versions, adds none to them, and promotes nothing."""

    trial: Trial
    batches: list[str] = field(default_factory=list)  # of votes that this combination has collected

    @property
    def storage_name(self) -> str:
        return f"{self.name}+{SWEEP}"

    @property
    def folder_name(self) -> str:
        return f"{self.storage_name}-{self.round}-{digest(self.trial.label)[:8]}"

    @property
    def ledger(self) -> Ledger:
        return self.trial

    def stored_batches(self) -> list[Version]:
        """None: with the open round's votes, or each other's, the combinations would not start alike."""
        return []

    def collected_votes(self) -> list[str]:
        return list(self.batches)

    def votes_on_test(self) -> int:
        """None: a sweep's candidates are its own."""
        return 0

    def note_collected(self, ref: str) -> None:
        self.batches.append(ref)

    @property
    def may_reuse_older_split(self) -> bool:
        return True

    @property
    def most_test_prompts(self) -> int:
        """One look, so that all combinations are compared on the same prompts."""
        return self.recipe.gold.prompts

    @property
    def test_seed_name(self) -> str:
        """Other answers than the round that follows, which would otherwise inherit the sweep's luck."""
        return "sweep's test"

    @property
    def asks_to_confirm(self) -> bool:
        """False, since only a promotion needs confirming."""
        return False

    def conclude(self, decision: Decision) -> Decision:
        return decision.without_promotion()

    def close_labelling(self) -> None:
        """A sweep asks no people, and leaves the open round's items as they are."""

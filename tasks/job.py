"""What a task is given: plain data and references, never live objects."""

from dataclasses import dataclass, field
from pathlib import Path

from rlhf_core.defaults import EDITION
from rlhf_core.hashing import derive_seed, digest
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.ledger import Ledger, Trial
from rlhf_pipeline.artifacts.references import SWEEP
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.runs import Runs
from rlhf_pipeline.artifacts.workspace import Workspace


@dataclass(frozen=True)
class Place:
    """Where a stage's versions and runs go."""

    workspace: Workspace
    name: str
    experiment: str
    round: int
    run_id: str | None  # the round's run
    trial: Trial | None = field(default=None, kw_only=True)  # in a sweep

    @property
    def shelf(self) -> str:
        """The name under which it stores. A sweep reads the recipe's versions, and adds none to them."""
        return f"{self.name}+{SWEEP}" if self.trial else self.name

    @property
    def folder_name(self) -> str:
        return f"{self.shelf}-{self.round}-{digest(self.trial.label)[:8]}" if self.trial else self.name

    @property
    def work(self) -> Path:
        return self.workspace.work(self.folder_name)

    def report(self, kind: str) -> Path:
        return self.workspace.report(self.folder_name, self.round, kind)

    @property
    def registry(self) -> Registry:
        return Registry(self.workspace)

    @property
    def ledger(self) -> Ledger:
        return self.trial or Ledger(self.workspace, self.name)

    @property
    def runs(self) -> Runs:
        return Runs(self.workspace, self.shelf, self.experiment)


@dataclass(frozen=True)
class Job(Place):
    """One round of a recipe."""

    recipe: Recipe
    edition: int = EDITION  # of the defaults, which `recipe` already has

    def seed(self, purpose: str) -> int:
        return derive_seed(self.recipe.seed, self.round, purpose)


@dataclass(frozen=True)
class Basis:
    """The references on which a round's stages build."""

    prompts: str
    original: str
    champion: str
    start: str  # the policy that RL trains
    revised: str  # the policy whose answers `revise` rewrites

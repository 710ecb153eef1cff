"""What a task is given: plain data and references, never live objects."""

from dataclasses import dataclass

from rlhf_core.hashing import derive_seed
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.ledger import Ledger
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

    @property
    def registry(self) -> Registry:
        return Registry(self.workspace)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.workspace, self.name)

    @property
    def runs(self) -> Runs:
        return Runs(self.workspace, self.name, self.experiment)


@dataclass(frozen=True)
class Job(Place):
    """One round of a recipe."""

    recipe: Recipe

    def seed(self, purpose: str) -> int:
        return derive_seed(self.recipe.seed, self.round, purpose)


@dataclass(frozen=True)
class Basis:
    """The references on which a round's stages build."""

    prompts: str
    original: str
    champion: str
    start: str  # the policy that RL trains

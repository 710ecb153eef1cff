"""What every stage is given: the recipe, the way to its models and judges, and a folder to work in."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from uuid import uuid4

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.workers.launch import run_across
from rlhf_core.environments.environment import ToolsAndUser, environment_identity
from rlhf_core.episodes.types import Environment
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.servers.process import ensure_running
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.kind import Judge, JudgeContext
from rlhf_core.judges.registry import identify_judge, load_judge, load_scorer
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.hashing import derive_seed
from rlhf_core.runtime.reporter import Reporter

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class RoundPolicies:
    """The policies that a round builds on, by names that its catalog resolves."""

    original: str  # what the first round on this base started from. KL, win rates and drift are measured against it
    champion: str  # the best so far, which the candidate must beat
    start: str  # the one that this round trains
    revised: str  # the one whose answers `revise` rewrites
    is_challenger: bool = False  # whether the champion has another base model

    @property
    def best_of_base(self) -> str:
        """The champion or, if that has another base model, this one's original."""
        return self.original if self.is_challenger else self.champion

    @property
    def opponents(self) -> int:
        """How many different policies the candidate meets in its test."""
        return len({self.original, self.champion})


@dataclass(frozen=True)
class Workdir:
    """Where a stage keeps its files, and what it reports to."""

    folder: Path  # survives an interruption, so checkpoints go here
    output: Path  # for the stage's result
    processes: Path  # for talking to worker processes
    reporter: Reporter


@dataclass(frozen=True)
class Setup:
    """One round of a recipe, as a stage sees it. It loads the recipe's policies and judges."""

    recipe: Recipe
    round: int = 0  # 0 for work outside any round
    catalog: ModelCatalog = field(default_factory=ModelCatalog)
    call_log: Path | None = None  # the database of language models' replies
    labels: Path | None = None  # the database of people's votes
    account_name: str = ""  # the name under which calls to a language model are counted towards `max_calls`
    settled: Sampling | None = None  # the recipe's `sampling` with its gaps filled, once `lengths.py` has done that

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware(self.recipe.hardware)

    @property
    def sampling(self) -> Sampling:
        """How the round's policies answer."""
        return self.settled or self.recipe.sampling

    def seed(self, purpose: str) -> int:
        """A seed that differs for each round and purpose."""
        return derive_seed(self.recipe.seed, self.round, purpose)

    def load_policy(self, name: str) -> Policy:
        """A frozen policy that samples as the recipe says."""
        return Policy.load(self.catalog.resolve(name), self.sampling, self.hardware)

    def identify(self, settings: JudgeSettings) -> Judge:
        """The judge's name and identity, for which nothing is loaded."""
        return identify_judge(settings, self.catalog)

    def judge_context(self, identity: str) -> JudgeContext:
        """What the judge with this identity needs to load. Its `max_calls` caps a round or, outside one, a command."""
        account = f"{self.account_name} round {self.round or uuid4()}: {identity}"
        return JudgeContext(
            self.catalog,
            self.hardware,
            call_log=self.call_log,
            account=account,
            labels=self.labels,
            recipe_name=self.recipe.name,
            round=self.round,
            excluded=self.recipe.preferences.exclude.annotators,
        )

    def load_judge(self, judge: Judge, purpose: str = "gold") -> Scorer | Comparer:
        """Load a judge for any purpose but collecting. It may spend all of its `max_calls`."""
        return load_judge(judge.settings, replace(self.judge_context(judge.identity), purpose=purpose))

    def load_labeller(self, judge: Judge, reserve: int) -> Scorer | Comparer:
        """Load the judge that votes on collected answers.

        It leaves `reserve` of its `max_calls` for evaluation, and stops early when the rest are spent.
        """
        context = self.judge_context(judge.identity)
        return load_judge(judge.settings, replace(context, purpose="collect", reserve=reserve, may_stop_early=True))

    def load_scorer(self, settings: JudgeSettings, *, raw: bool = False) -> Scorer:
        """With `raw`, a reward model gives the scores whose gaps are log-odds, and not normalised rewards."""
        context = self.judge_context(self.identify(settings).identity)
        return load_scorer(settings, replace(context, raw=raw))

    def load_environment(self, *, for_gold: bool = False) -> Environment | None:
        """What answers the policy between its turns. None if the recipe is one of single replies."""
        settings = self.recipe.gold_environment if for_gold else self.recipe.environment
        if settings is None:
            return None
        return ToolsAndUser(settings, self.judge_context(f"user in {environment_identity(settings, self.catalog)}"))

    def run(self, work: Callable[..., T], workdir: Workdir, **served: Any) -> T:
        """Call `work(hardware, reporter, **served)` in as many processes as the recipe asks for.

        The `served` objects, such as judges, stay in this process, and the workers' calls to them are sent back here.
        """
        if self.recipe.hardware.world_size > 1:
            ensure_running(self.recipe.hardware)  # a server that a worker started would end with the stage
        return run_across(self.recipe.hardware, workdir.processes, work, workdir.reporter, **served)

    def run_sharded(self, work: Callable[..., T], workdir: Workdir, **served: Any) -> T:
        """As `run`, for brief work with a policy. It stays in this process unless the policy is sharded."""
        if self.recipe.hardware.shards:
            return self.run(work, workdir, **served)
        return work(self.hardware, workdir.reporter, **served)

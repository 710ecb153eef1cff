"""What each kind of judge implements: how to identify it, check it and load it, given its settings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from rlhf_core.data.records import PromptRow
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.judges.settings import JudgeSettings

if TYPE_CHECKING:  # these import torch, which a function or a checker does not need
    from rlhf_core.distributed.hardware import Hardware
    from rlhf_core.models.storage.catalog import ModelCatalog

SettingsT = TypeVar("SettingsT", bound=JudgeSettings)


@dataclass(frozen=True)
class Judge:
    """A judge that has been identified, and not loaded."""

    settings: JudgeSettings
    name: str  # for messages and for its votes
    identity: str  # changes whenever its verdicts may: its weights or source, then any options in brackets
    gives_scores: bool = True  # False if it can only compare

    @property
    def scores_freely(self) -> bool:
        """Whether it gives scores that cost neither calls to a language model nor anybody's time."""
        return self.gives_scores and not self.settings.asks_a_language_model

    @property
    def weights_identity(self) -> str:
        """The identity without its options. Two judges that share it are not independent of each other."""
        return self.identity.partition(" (")[0]


@dataclass(frozen=True)
class JudgeContext:
    """Everything besides its settings that loading a judge may need. Each kind reads only a part."""

    catalog: ModelCatalog
    hardware: Hardware
    # For a language model:
    call_log: Path | None = None  # the file of stored replies; None keeps them only until this process ends
    account: str | None = None  # what `max_calls` caps, such as one round; None is a fresh account
    # For an `llm` judge alone:
    reserve: int = 0  # calls of `max_calls` to leave for later in the round
    may_stop_early: bool = False  # whether reaching `max_calls` gives fewer votes, and not an error
    # For a reward model:
    raw: bool = False  # scores whose gaps are log-odds, and not normalised rewards
    # For people:
    labels: Path | None = None  # the file of the labelling queue
    recipe_name: str = ""
    round: int = 0
    purpose: str = "gold"  # or another of `Batch.purpose`
    excluded: tuple[str, ...] = ()  # the names whose votes the recipe withdraws


@dataclass(frozen=True)
class JudgeKind(ABC, Generic[SettingsT]):
    """One kind of judge, with the settings that a recipe gave it. `registry.JUDGES` lists the kinds."""

    settings: SettingsT

    # False: unless its settings ask for more, the loaded judge is handed each reply's answer without the reasoning.
    gets_whole_replies: ClassVar[bool] = False

    def shows_reasoning(self) -> bool:
        """Whether the loaded judge is handed whole replies."""
        return self.gets_whole_replies or self.settings.reads_reasoning

    @abstractmethod
    def identify(self, catalog: ModelCatalog) -> Judge:
        """Name the judge and work out its identity, without loading any weights."""

    @abstractmethod
    def load(self, context: JudgeContext) -> Scorer | Comparer:
        """Make the judge ready to score or to compare."""

    def check(self, rows: Sequence[PromptRow]) -> None:
        """Raise InputError now for whatever would later stop the judge from judging these prompts."""
        return

    def try_once(self, context: JudgeContext) -> None:
        """Make one trial call to any service that the judge depends on, and raise if it can never answer."""
        return

    def worker_loader(self, catalog: ModelCatalog) -> Callable[[Hardware], Scorer] | None:
        """A picklable function by which each training process loads a copy. None if one process should serve all."""
        return None

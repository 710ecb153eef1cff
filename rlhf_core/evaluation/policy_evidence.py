"""All that is measured on policies: what a round's policy report and `compare` show."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from rlhf_core.data.splits import SplitPrompt
from rlhf_core.evaluation.alarms import Alarm
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.gold import Assessment, abstentions_as_ties
from rlhf_core.evaluation.guards import Traits
from rlhf_core.evaluation.head_to_head import Game, Rating, length_controlled
from rlhf_core.evaluation.intervals import Estimate, estimate_rate
from rlhf_core.evaluation.suites import Check


@dataclass(frozen=True)
class Entrant:
    """A policy on the test prompts."""

    name: str
    traits: Traits
    kl: float | None  # to the baseline; None, and its fluency its own, if it has another vocabulary
    gold: float | None  # None from a judge that only compares
    proxy: float | None
    checks: list[Check]
    failures: list[str]


@dataclass(frozen=True)
class Match:
    a: str
    b: str
    win_rate: Estimate
    length_controlled: Estimate | None
    points: list[float]
    families: list[str]

    def games(self) -> list[Game]:
        return [Game(self.a, self.b, point, family) for point, family in zip(self.points, self.families, strict=True)]


def match(
    answers: dict[str, Assessment], a: str, b: str, won: Sequence[float | None], prompts: Sequence[SplitPrompt]
) -> Match:
    points, families = abstentions_as_ties(won), [row.family for row in prompts]
    leads = [len(own) - len(other) for own, other in zip(answers[a].texts, answers[b].texts, strict=True)]
    return Match(a, b, estimate_rate(points, families), length_controlled(points, leads, families), points, families)


@dataclass(frozen=True)
class Raised:
    where: str
    alarm: Alarm


@dataclass(frozen=True)
class Point:
    step: int
    kl: float
    proxy: float
    gold: float | None
    seconds: float | None = None  # of training up to here, without evaluations


class Training(BaseModel):
    """On validation prompts or, with no gold to ask during training, on the rollouts."""

    points: list[Point]
    original_gold: float | None
    chosen: int  # the candidate's step
    stopped: str
    alarms: list[Raised]


class PolicyEvidence(BaseModel):
    gold: str | None = None  # who judged, and what that judge shares with the labels
    entrants: list[Entrant] = []  # the baseline first
    matches: list[Match] = []
    ratings: dict[str, Rating] = {}
    alarms: list[Raised] = []
    samples: list[list[str]] = []  # a prompt, then each entrant's answer
    training: Training | None = None
    best_of: list[BestOf] = []

    @property
    def all_alarms(self) -> list[Raised]:
        return (self.training.alarms if self.training else []) + self.alarms

"""All that is measured on policies: what a round's policy report and `compare` show."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from rlhf_core.data.splits import SplitPrompt
from rlhf_core.evaluation.alarms import Alarm
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.gold import Assessment, judged_win_rate
from rlhf_core.evaluation.guards import Traits
from rlhf_core.evaluation.head_to_head import Game, Rating, length_controlled
from rlhf_core.evaluation.intervals import Estimate
from rlhf_core.evaluation.promotion import SequentialTest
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
    """Prompts that got no vote are left out."""
    judged = [row for row, share in enumerate(won) if share is not None]
    points = [share for share in won if share is not None]
    families = [prompts[row].family for row in judged]
    leads = [len(answers[a].texts[row]) - len(answers[b].texts[row]) for row in judged]
    at_equal_length = length_controlled(points, leads, families) if judged else None
    return Match(a, b, judged_win_rate(points, families), at_equal_length, points, families)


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
    kl_to_start: float | None = None  # the furthest that the rollouts got from the round's first policy
    passed_over: list[str] = []  # the guards failed by a checkpoint that gold put above the candidate

    @property
    def distance(self) -> float:
        """How far training got from the round's first policy, in nats an answer."""
        if self.kl_to_start is not None:
            return self.kl_to_start
        return max(abs(point.kl - self.points[0].kl) for point in self.points)


class PolicyEvidence(BaseModel):
    gold: str | None = None  # who judged, and what that judge shares with the labels
    entrants: list[Entrant] = []  # the baseline first
    matches: list[Match] = []
    ratings: dict[str, Rating] = {}
    alarms: list[Raised] = []
    samples: list[list[str]] = []  # a prompt, then each entrant's answer
    training: Training | None = None
    test: SequentialTest | None = None  # of the candidate against the champion
    test_ran_short: bool = False  # whether the test side or the judge's budget held it below the recipe's limit
    best_of: list[BestOf] = []

    @property
    def all_alarms(self) -> list[Raised]:
        return (self.training.alarms if self.training else []) + self.alarms

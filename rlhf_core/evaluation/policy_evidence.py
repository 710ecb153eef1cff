"""All that is measured on policies: what a round's policy report and `rlhf compare` show.

These records are stored as JSON, so their field names must not change. The "proxy" is the reward that was optimised,
and "gold" is the independent judge.
"""

from dataclasses import dataclass, field

from pydantic import BaseModel

from rlhf_core.data.transcripts import own_length
from rlhf_core.evaluation.alarms import Alarm, Exhibit
from rlhf_core.evaluation.changes.behaviour import Change
from rlhf_core.evaluation.changes.slices import MatchSlice
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.gold import judged_win_rate
from rlhf_core.evaluation.guards import Traits
from rlhf_core.evaluation.merit import Merit, weigh_merit
from rlhf_core.evaluation.pairing import Pairing, Shares
from rlhf_core.evaluation.promotion import SequentialTest, level_of
from rlhf_core.evaluation.rewards.audit import JudgeAudit
from rlhf_core.evaluation.statistics.head_to_head import Game, Rating, length_controlled
from rlhf_core.evaluation.statistics.intervals import Estimate
from rlhf_core.evaluation.statistics.sign_test import sign_test
from rlhf_core.evaluation.suites import Check, Regression


@dataclass(frozen=True)
class Entrant:
    """One policy's figures on the test prompts."""

    name: str
    traits: Traits
    kl: float | None  # to the baseline. None if the policy has another vocabulary
    gold: float | None  # the mean gold score; None if that judge only compares
    proxy: float | None  # the mean proxy reward; None if there is no proxy
    checks: list[Check]  # its suites and retention
    failures: list[str]  # a message for each guard or check that it fails
    failed_guards: list[str] = field(default_factory=list)  # the keys of those guards
    near_misses: list[str] = field(default_factory=list)  # guards that it is past, by no more than noise
    greedy_traits: Traits | None = None  # None if it is served greedily


@dataclass(frozen=True)
class Match:
    """The results of policy `a` against policy `b`, on the prompts that got a vote."""

    a: str
    b: str
    win_rate: Estimate
    length_controlled: Estimate | None  # the win rate at equal length, if that can be measured
    points: list[float]  # a's share of the votes on each prompt
    families: list[str]  # the family of each prompt
    merit: Merit = field(default_factory=Merit)

    @property
    def is_clear_loss(self) -> bool:
        """Whether `b` leads by as much as would pass a first attempt at promotion. Ties say nothing either way."""
        return sign_test([1 - point for point in self.points], self.families).p_value <= level_of(attempt=1)

    def games(self) -> list[Game]:
        """Return the result on each prompt, in the form from which ratings are fitted."""
        return [Game(self.a, self.b, point, family) for point, family in zip(self.points, self.families, strict=True)]


def summarise_match(a: str, b: str, pairing: Pairing, won: Shares) -> Match:
    """Work out the win rates of `a` against `b`, from a's shares in their pairing, on the prompts with a vote."""
    points = []
    families = []
    length_leads = []
    for row, share in enumerate(won):
        if share is not None:
            points.append(share)
            families.append(pairing.prompts[row].family)
            length_leads.append(own_length(pairing.first.texts[row]) - own_length(pairing.second.texts[row]))
    at_equal_length = length_controlled(points, length_leads, families) if points else None
    return Match(
        a=a,
        b=b,
        win_rate=judged_win_rate(points, families),
        length_controlled=at_equal_length,
        points=points,
        families=families,
        merit=weigh_merit(won, pairing.first, pairing.second, [row.family for row in pairing.prompts]),
    )


@dataclass(frozen=True)
class RaisedAlarm:
    """An alarm, with words for where it was raised: on which policy or step, and on which prompts."""

    where: str
    alarm: Alarm


@dataclass(frozen=True)
class Point:
    """One point of a training curve: KL and the mean scores at a step."""

    step: int
    kl: float
    proxy: float
    gold: float | None
    seconds: float | None = None  # of training up to here, without evaluations


class Training(BaseModel):
    """How a policy's training went: its curve, the checkpoint that became the candidate, and why it stopped.

    The curve is on validation prompts or, with no gold judge to ask during training, on the rollouts.
    """

    points: list[Point]
    original_gold: float | None  # the original policy's gold score; None if gold was not asked
    chosen: int  # the candidate's step
    stopped: str  # why training stopped, in words
    alarms: list[RaisedAlarm]
    kl_to_start: float | None = None  # the furthest that the rollouts got from the round's first policy
    passed_over: list[str] = []  # the guards failed by a checkpoint that gold put above the candidate

    @property
    def distance(self) -> float:
        """How far training got from the round's first policy, as KL in nats per answer.

        Rollouts are sampled before their step's update, so only the curve's last point can show the final one.
        """
        along_the_curve = [abs(point.kl - self.points[0].kl) for point in self.points]
        return max([self.kl_to_start or 0.0, *along_the_curve])


class Confirmation(BaseModel):
    """What the judge of `gold.confirm` made of a candidate that gold had passed."""

    judge: str  # its name
    test: SequentialTest
    win_rate: Estimate  # over the champion
    reused_prompts: int  # those that a test had used before, and that now had new answers
    position: int  # the split's prompts before this index have now been used
    audit: JudgeAudit | None  # of gold on the same pairs, if people confirmed


class PolicyEvidence(BaseModel):
    """Everything that the policy report shows."""

    gold: str | None = None  # who judged, and what that judge shares with the labels
    entrants: list[Entrant] = []  # the baseline first
    rivals: list[str] = []  # the names of those who only answered, and faced no guard
    matches: list[Match] = []  # in a round, that against the champion is the last
    rival_matches: list[Match] = []  # of a round's candidate against `gold.rivals`
    slices: list[MatchSlice] = []  # of the last match
    changes: list[Change] = []  # in behaviour, between the two sides of the last match
    ratings: dict[str, Rating] = {}
    alarms: list[RaisedAlarm] = []  # those raised on test prompts
    samples: list[list[str]] = []  # each row is a prompt, then each entrant's answer, and then each rival's
    most_repetitive: list[Exhibit] = []  # of the last entrant, served or greedy, each beside the baseline's
    regressions: list[Regression] = []  # of the last entrant, the worst first
    training: Training | None = None
    test: SequentialTest | None = None  # of the candidate against the champion
    test_ran_short: bool = False  # whether too few test prompts, or the judge's budget, held the test below its limit
    best_of: list[BestOf] = []

    @property
    def all_alarms(self) -> list[RaisedAlarm]:
        """The alarms raised in training, followed by those raised on test prompts."""
        in_training = self.training.alarms if self.training else []
        return in_training + self.alarms

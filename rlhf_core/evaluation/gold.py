"""Having a policy's answers to fixed prompts judged, and holding them to the guards.

"Gold" is the judge that is independent of the reward being optimised. A scorer gives each answer a number; a comparer
only votes between two answers. Guards limit how far the answers' length, variety and the like may move from the
original policy's, and for some guards from the champion's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.episodes.types import Environment
from rlhf_core.evaluation.assessment import Assessment, assess
from rlhf_core.evaluation.guards import FAULT_GUARDS, Breach, find_breaches
from rlhf_core.evaluation.pairing import Pairing, Shares, judge_pairings
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.evaluation.statistics.intervals import Estimate, estimate_rate
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Comparer, Scorer
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class GoldEvaluator:
    """Evaluates policies on fixed prompts, with the gold judge and with the guards."""

    prompts: Sequence[SplitPrompt]
    judge: Scorer | Comparer
    original: Policy | None  # only `assess` needs it
    guards: GuardSettings
    max_kl: float | None = None
    is_challenger: bool = False  # the champion has another base model, so every guard also holds against it
    environment: Environment | None = None  # in which `assess` plays

    def assess(self, policy: Policy, seed: int, reporter: Reporter = SILENT, label: str = "Judging") -> Assessment:
        """Have the policy answer each prompt as it is served, and score the answers if the judge gives scores."""
        assert self.original is not None
        scorer = self.judge if isinstance(self.judge, Scorer) else None
        return assess(policy, self.original, self.prompts, scorer, seed, reporter, label, self.environment)

    def points(self, answers: Assessment, opponents: Sequence[Assessment], reporter: Reporter = SILENT) -> list[Shares]:
        """Return, for each opponent and each prompt, the share of the judge's votes that `answers` wins.

        Opponents must have been sampled with other seeds: shared noise would flatter a small change.
        """
        pairings = [Pairing(self.prompts, answers.scored, opponent.scored) for opponent in opponents]
        return judge_pairings(self.judge, pairings, reporter)

    def win_rate(self, won: Sequence[float | None], alpha: float = 0.05) -> Estimate:
        """Return the win rate and its interval, from the share of votes won on each of the evaluator's prompts."""
        return judged_win_rate(won, [row.family for row in self.prompts], alpha)

    def breaches(self, answers: Assessment, original: Assessment, champion: Assessment | None = None) -> list[Breach]:
        """Return the guards whose limits `answers` are past. `champion` is None while that is the original."""
        breaches = self._breaches_against(answers, original, context="")
        if champion:
            since_champion = self._breaches_against(answers, champion, context="against the champion, ")
            breaches += [breach for breach in since_champion if self.is_challenger or breach.key in FAULT_GUARDS]
        return breaches

    def _breaches_against(self, answers: Assessment, before: Assessment, context: str) -> list[Breach]:
        """Compare two policies' answers as they are served, and also their greedy ones if those differ."""
        families = [row.family for row in self.prompts[: len(answers.texts)]]
        breaches = find_breaches(answers, before, families, self.guards, context)
        if answers.greedy or before.greedy:
            greedy = answers.greedy or answers
            context += "in greedy answers, "
            breaches += find_breaches(greedy, before.greedy or before, families, self.guards, context)
        return breaches

    def failures(self, answers: Assessment, original: Assessment, champion: Assessment | None = None) -> list[str]:
        """Return a message for each guard that `answers` fails, and for KL above its limit."""
        failures = [str(breach) for breach in self.breaches(answers, original, champion) if breach.is_clear]
        if self.max_kl is not None and answers.kl > self.max_kl:
            failures.append(f"KL is {answers.kl:.1f} and `optimize.max_kl` is {self.max_kl:g}")
        return failures


def judged_win_rate(won: Sequence[float | None], families: Sequence[str], alpha: float = 0.05) -> Estimate:
    """Return the win rate over the prompts that got a vote, with an interval at level 1 - alpha.

    The other prompts say nothing, and counted as ties they would pull the rate towards one half.
    """
    shares = []
    judged_families = []
    for share, family in zip(won, families, strict=True):
        if share is not None:
            shares.append(share)
            judged_families.append(family)
    if not shares:
        return Estimate(value=0.5, low=0.0, high=1.0, count=0, families=0)
    return estimate_rate(shares, judged_families, alpha)


def abstentions_as_mean(won: Sequence[float | None]) -> list[float]:
    """Replace each None by the mean of the others, for callers that need a number on every prompt."""
    judged = [share for share in won if share is not None]
    mean = fmean(judged) if judged else 0.5
    return [mean if share is None else share for share in won]

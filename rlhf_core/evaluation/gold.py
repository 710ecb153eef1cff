"""Having a policy's answers to fixed prompts judged, and holding them to the guards.

"Gold" is the judge that is independent of the reward being optimised. A scorer gives each answer a number; a comparer
only votes between two answers. Guards limit how far the answers' length, variety and the like may move from the
original policy's, and for some guards from the champion's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.data.records import Vote
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.evaluation.assessment import Assessment, assess
from rlhf_core.evaluation.guards import FAULT_GUARDS, Breach, find_breaches
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.evaluation.statistics.intervals import Estimate, estimate_rate, points
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import Comparer, Request, Scorer
from rlhf_core.runtime.reporter import SILENT, Reporter


@dataclass(frozen=True)
class GoldEvaluator:
    """Evaluates policies on fixed prompts, with the gold judge and with the guards."""

    prompts: Sequence[SplitPrompt]
    judge: Scorer | Comparer
    original: Policy | None  # only `assess` needs it
    guards: GuardSettings
    max_kl: float | None = None

    def assess(self, policy: Policy, seed: int, reporter: Reporter = SILENT, label: str = "Judging") -> Assessment:
        """Have the policy answer each prompt as it is served, and score the answers if the judge gives scores."""
        assert self.original is not None
        scorer = self.judge if isinstance(self.judge, Scorer) else None
        return assess(policy, self.original, self.prompts, scorer, seed, reporter, label)

    def points(
        self, answers: Assessment, rivals: Sequence[Assessment], reporter: Reporter = SILENT
    ) -> list[Sequence[float | None]]:
        """Return, for each rival and each prompt, the share of the judge's votes that `answers` wins.

        A tie is one half, and an abstention is None. Rivals must have been sampled with other seeds: shared noise would
        flatter a small change.
        """
        if isinstance(self.judge, Scorer):
            return [points(answers.scores, rival.scores) for rival in rivals]

        requests_by_rival = [self._requests(answers, rival) for rival in rivals]
        # Two rivals may be the same policy, and the judge should be asked about each pair of answers only once.
        distinct = {}
        for requests in requests_by_rival:
            for request in requests:
                distinct[request.prompt, request.responses] = request
        verdicts = self.judge.compare(list(distinct.values()), reporter)
        votes_by_pair = dict(zip(distinct, verdicts, strict=True))

        shares: list[Sequence[float | None]] = []
        for requests in requests_by_rival:
            votes = [votes_by_pair[request.prompt, request.responses] for request in requests]
            shares.append(_shares_won(requests, votes))
        return shares

    def win_rate(self, won: Sequence[float | None], alpha: float = 0.05) -> Estimate:
        """Return the win rate and its interval, from the share of votes won on each of the evaluator's prompts."""
        return judged_win_rate(won, [row.family for row in self.prompts], alpha)

    def breaches(self, answers: Assessment, original: Assessment, champion: Assessment | None = None) -> list[Breach]:
        """Return the guards whose limits `answers` are past. `champion` is None while that is the original."""
        breaches = self._breaches_against(answers, original, context="")
        if champion:
            since_champion = self._breaches_against(answers, champion, context="against the champion, ")
            breaches += [breach for breach in since_champion if breach.key in FAULT_GUARDS]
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

    def _requests(self, first: Assessment, second: Assessment) -> list[Request]:
        """Return, for each prompt, the request to compare two policies' answers to it."""
        rows = zip(self.prompts, first.texts, second.texts, strict=True)
        return [Request(row.prompt, (first_text, second_text), row.extra) for row, first_text, second_text in rows]


def _shares_won(requests: Sequence[Request], votes: Sequence[Sequence[Vote]]) -> list[float | None]:
    """Return, for each request, the first answer's share of the votes, or None if the request got no vote.

    No judge is asked about two equal answers, which are a tie. If only some of the other pairs were judged, only the
    same share of these ties counts, or they would be over-represented.
    """
    shares: list[float | None] = []
    equal_rows = []
    for row, request in enumerate(requests):
        first, second = request.responses
        if first == second:
            equal_rows.append(row)
            shares.append(None)
        else:
            won = [point for vote in votes[row] for _, _, point in vote.points()]
            shares.append(fmean(won) if won else None)

    different = len(requests) - len(equal_rows)
    judged = sum(share is not None for share in shares)
    judged_share = judged / different if different else 1.0
    counted_ties = round(judged_share * len(equal_rows))
    for row in equal_rows[:counted_ties]:
        shares[row] = 0.5
    return shares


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

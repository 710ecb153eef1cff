"""Sampling a policy's answers to fixed prompts, and having them judged.

"Gold" is the judge that is independent of the reward being optimised. A scorer gives each answer a number; a comparer
only votes between two answers. Guards limit how far the answers' length, variety and the like may move from the
original policy's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.data.records import Vote
from rlhf_core.data.splits import SplitPrompt
from rlhf_core.evaluation.guards import Traits, guard_failures, measure_traits
from rlhf_core.evaluation.intervals import Estimate, estimate_rate, points
from rlhf_core.evaluation.settings import GuardSettings
from rlhf_core.generation.policy import Answer, Policy
from rlhf_core.judges.base import Comparer, Request, Scorer, score_each
from rlhf_core.models.encoding import Tokens
from rlhf_core.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Assessment:
    """One policy's answers to a list of prompts, with what was measured on them. Each list has one item a prompt."""

    texts: list[str]
    tokens: list[Tokens]
    finished: list[bool]  # False where an answer hit the length cap
    scores: list[float]  # the gold judge's; empty if that judge only compares
    kl: float  # to the original policy, in nats per answer
    traits: Traits

    def followed_by(self, other: "Assessment") -> "Assessment":
        """Join two assessments, as if the policy had answered both lists of prompts at once."""
        parts = (self, other)
        tokens = self.tokens + other.tokens
        finished = self.finished + other.finished
        total_kl = sum(part.kl * len(part.texts) for part in parts)
        total_fluency_loss = sum(part.traits.fluency_loss * sum(map(len, part.tokens)) for part in parts)
        return Assessment(
            texts=self.texts + other.texts,
            tokens=tokens,
            finished=finished,
            scores=self.scores + other.scores,
            kl=total_kl / len(tokens),
            traits=measure_traits(tokens, finished, original_log_prob=-total_fluency_loss),
        )


@dataclass(frozen=True)
class GoldEvaluator:
    """Evaluates policies on fixed prompts, with the gold judge and with guards against the original policy."""

    prompts: Sequence[SplitPrompt]
    judge: Scorer | Comparer
    original: Policy | None  # only `assess` needs it
    guards: GuardSettings
    max_kl: float | None = None

    def assess(self, policy: Policy, seed: int, reporter: Reporter = SILENT, label: str = "Judging") -> Assessment:
        """Sample one answer to each prompt, measure KL and traits, and score the answers if the judge gives scores."""
        assert self.original is not None
        answers: list[Answer] = []
        scores: list[float] = []
        # The log-probability of all the answers, under the policy that gave them and under the original policy.
        policy_log_prob = 0.0
        original_log_prob = 0.0
        batch_size = policy.hardware.settings.sampling_rows
        for start in range(0, len(self.prompts), batch_size):
            reporter.progress(label, start, len(self.prompts))
            rows = self.prompts[start : start + batch_size]
            batch = policy.answer([row.prompt for row in rows], seed, first=start)
            answers += batch
            if isinstance(self.judge, Scorer):
                scores += score_each(self.judge, rows, [answer.text for answer in batch])
            policy_log_prob += sum(float(answer.log_probs.sum()) for answer in batch)
            if policy is self.original:
                original_log_prob = policy_log_prob
            else:
                episodes = [answer.episode for answer in batch]
                original_log_prob += float(self.original.decoder.log_probs(episodes).sum())
        reporter.progress(label, len(self.prompts), len(self.prompts))

        tokens = [answer.episode.response for answer in answers]
        finished = [answer.finished for answer in answers]
        return Assessment(
            texts=[answer.text for answer in answers],
            tokens=tokens,
            finished=finished,
            scores=scores,
            kl=(policy_log_prob - original_log_prob) / len(answers),
            traits=measure_traits(tokens, finished, original_log_prob),
        )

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

    def failures(self, answers: Assessment, original: Assessment) -> list[str]:
        """Return a message for each guard that `answers` fails against the original's, and for KL above its limit."""
        failures = guard_failures(answers.traits, original.traits, self.guards)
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
    """Replace each None by the mean of the other shares, for callers that need a number on every prompt."""
    judged = [share for share in won if share is not None]
    mean = fmean(judged) if judged else 0.5
    return [mean if share is None else share for share in won]

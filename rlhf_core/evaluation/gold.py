"""A policy's answers to fixed prompts, as the gold judge and the guards see them."""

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
    texts: list[str]
    tokens: list[Tokens]
    finished: list[bool]
    scores: list[float]  # none from a judge that only compares
    kl: float  # to the original policy, in nats an answer
    traits: Traits

    def followed_by(self, other: "Assessment") -> "Assessment":
        """As if the policy had answered both lists of prompts at once."""
        parts = (self, other)
        tokens = self.tokens + other.tokens
        finished = self.finished + other.finished
        kl = sum(part.kl * len(part.texts) for part in parts) / len(tokens)
        original_log_prob = -sum(part.traits.fluency_loss * sum(map(len, part.tokens)) for part in parts)
        traits = measure_traits(tokens, finished, original_log_prob)
        return Assessment(self.texts + other.texts, tokens, finished, self.scores + other.scores, kl, traits)


@dataclass(frozen=True)
class Examiner:
    prompts: Sequence[SplitPrompt]
    judge: Scorer | Comparer
    original: Policy
    guards: GuardSettings
    max_kl: float | None = None

    def assess(self, policy: Policy, seed: int, reporter: Reporter = SILENT, label: str = "Judging") -> Assessment:
        answers: list[Answer] = []
        scores: list[float] = []
        own = under_original = 0.0
        size = policy.hardware.settings.sampling_rows
        for start in range(0, len(self.prompts), size):
            reporter.progress(label, start, len(self.prompts))
            rows = self.prompts[start : start + size]
            part = policy.answer([row.prompt for row in rows], seed, first=start)
            if isinstance(self.judge, Scorer):
                scores += score_each(self.judge, rows, [answer.text for answer in part])
            answers += part
            own += sum(float(answer.log_probs.sum()) for answer in part)
            if policy is self.original:
                under_original = own
            else:
                under_original += float(self.original.decoder.log_probs([answer.episode for answer in part]).sum())
        reporter.progress(label, len(self.prompts), len(self.prompts))
        tokens, finished = [answer.episode.response for answer in answers], [answer.finished for answer in answers]
        kl, traits = (own - under_original) / len(answers), measure_traits(tokens, finished, under_original)
        return Assessment([answer.text for answer in answers], tokens, finished, scores, kl, traits)

    def points(
        self, own: Assessment, rivals: Sequence[Assessment], reporter: Reporter = SILENT
    ) -> list[Sequence[float | None]]:
        """Against each rival, on each prompt: the share of votes won. A tie is one half, and an abstention None.

        Rivals must have been sampled with other seeds: shared noise would flatter a small change.
        """
        if isinstance(self.judge, Scorer):
            return [points(own.scores, rival.scores) for rival in rivals]
        requests = [
            Request(row.prompt, texts, row.extra)
            for rival in rivals
            for row, texts in zip(self.prompts, zip(own.texts, rival.texts, strict=True), strict=True)
        ]
        distinct = {(request.prompt, request.responses): request for request in requests}
        votes = dict(zip(distinct, self.judge.compare(list(distinct.values()), reporter), strict=True))
        count = len(self.prompts)
        by_rival = [requests[start : start + count] for start in range(0, len(requests), count)]
        return [_shares_won(pairs, [votes[pair.prompt, pair.responses] for pair in pairs]) for pairs in by_rival]

    def win_rate(self, won: Sequence[float | None], alpha: float = 0.05) -> Estimate:
        return judged_win_rate(won, [row.family for row in self.prompts], alpha)

    def failures(self, own: Assessment, original: Assessment) -> list[str]:
        failures = guard_failures(own.traits, original.traits, self.guards)
        if self.max_kl is not None and own.kl > self.max_kl:
            failures.append(f"KL is {own.kl:.1f} and `optimize.max_kl` is {self.max_kl:g}")
        return failures


def _shares_won(requests: Sequence[Request], votes: Sequence[Sequence[Vote]]) -> list[float | None]:
    """For each request, the first answer's share of the votes, or None if it got none.

    No judge is asked about two equal answers, which are a tie. If only some of the other pairs were judged, only the
    same share of these ties counts, or they would be over-represented.
    """
    won = [[point for vote in of_request for _, _, point in vote.points()] for of_request in votes]
    shares = [fmean(of_request) if of_request else None for of_request in won]
    equal = [row for row, request in enumerate(requests) if request.responses[0] == request.responses[1]]
    for row in equal:
        shares[row] = None
    different = len(requests) - len(equal)
    judged = sum(share is not None for share in shares) / different if different else 1.0
    for row in equal[: round(judged * len(equal))]:
        shares[row] = 0.5
    return shares


def judged_win_rate(won: Sequence[float | None], families: Sequence[str], alpha: float = 0.05) -> Estimate:
    """Over the prompts that got a vote. The others say nothing, and as ties they would pull it towards one half."""
    judged = [(share, family) for share, family in zip(won, families, strict=True) if share is not None]
    if not judged:
        return Estimate(0.5, 0.0, 1.0, 0, 0)
    return estimate_rate([share for share, _ in judged], [family for _, family in judged], alpha)


def abstentions_as_mean(won: Sequence[float | None]) -> list[float]:
    """For where every prompt needs a number. The mean stays that of the prompts that got a vote."""
    mean = fmean([share for share in won if share is not None] or [0.5])
    return [mean if share is None else share for share in won]

"""Setting two lists of answers against each other, and having a judge say who wins on each prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean
from typing import Self

from rlhf_core.data.records import Vote
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.data.transcripts import Answer, is_outage
from rlhf_core.evaluation.assessment import ScoredAnswers
from rlhf_core.evaluation.statistics.intervals import points
from rlhf_core.judges.base import Comparer, Request, Scorer, score_each
from rlhf_core.runtime.reporter import SILENT, Reporter

Shares = Sequence[float | None]  # of the votes on each prompt. A tie is one half, and an abstention is None


def scored_by(judge: Scorer | Comparer, prompts: Sequence[SplitPrompt], texts: Mapping[int, Answer]) -> ScoredAnswers:
    """Answers, by the index of their prompt, with the judge's scores if it gives any."""
    rows = list(texts)
    answers = list(texts.values())
    scores = score_each(judge, [prompts[row] for row in rows], answers) if isinstance(judge, Scorer) else []
    return ScoredAnswers(rows, answers, scores)


@dataclass(frozen=True)
class Pairing:
    """Two answers to each of some prompts."""

    prompts: Sequence[SplitPrompt]
    first: ScoredAnswers
    second: ScoredAnswers

    @classmethod
    def of(cls, prompts: Sequence[SplitPrompt], first: ScoredAnswers, second: ScoredAnswers) -> Self:
        """Pair the answers on those prompts that both sides have answered."""
        rows = sorted(set(first.rows) & set(second.rows))
        return cls([prompts[row] for row in rows], first.only(rows), second.only(rows))

    @property
    def requests(self) -> list[Request]:
        rows = zip(self.prompts, self.first.texts, self.second.texts, strict=True)
        return [Request.of(row.prompt, (first, second), row.extra) for row, first, second in rows]


def judge_pairings(judge: Scorer | Comparer, pairings: Sequence[Pairing], reporter: Reporter = SILENT) -> list[Shares]:
    """Return the first side's shares in each pairing. The judge gets all at once, as people must."""
    if isinstance(judge, Scorer):
        return [points(pairing.first.scores, pairing.second.scores) for pairing in pairings]

    requests_by_pairing = [pairing.requests for pairing in pairings]
    # Two opponents may be the same policy, and the judge should be asked about each pair of answers only once.
    distinct = {(one.prompt, one.answers): one for requests in requests_by_pairing for one in requests}
    votes_by_pair = dict(zip(distinct, votes_on(judge, list(distinct.values()), reporter), strict=True))
    return [
        shares_won(requests, [votes_by_pair[one.prompt, one.answers] for one in requests])
        for requests in requests_by_pairing
    ]


def votes_on(judge: Comparer, requests: Sequence[Request], reporter: Reporter) -> list[tuple[Vote, ...]]:
    """The judge's votes on each pair. It is not asked about one in which an environment was down."""
    is_up = [not any(map(is_outage, request.answers)) for request in requests]
    votes = iter(judge.compare(list(compress(requests, is_up)), reporter))
    return [next(votes) if flag else () for flag in is_up]


def shares_won(requests: Sequence[Request], votes: Sequence[Sequence[Vote]]) -> list[float | None]:
    """Return, for each request, the first answer's share of the votes, or None if the request got no vote.

    No judge is asked about two equal answers, which are a tie. If only some of the other pairs were judged, only the
    same share of these ties counts, or they would be over-represented.
    """
    shares: list[float | None] = []
    equal_rows = []
    for row, request in enumerate(requests):
        first, second = request.side_by_side().responses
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

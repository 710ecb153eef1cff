"""Scoring comparisons with a judge, and setting those scores against the votes on each pair of responses."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import fmean
from typing import NamedTuple

from rlhf_core.data.records import Comparison, Response, Vote, as_json, prompt_text, ranks_by_score
from rlhf_core.data.transcripts import answer_in
from rlhf_core.judges.base import Comparer, Request, Score, Scorer
from rlhf_core.runtime.hashing import digest
from rlhf_core.runtime.reporter import SILENT, Reporter

ANSWERS_PER_CALL = 128
Scores = list[list[Score]]  # for each comparison, for each response


@dataclass(frozen=True)
class Outcome:
    """How a judge did on one pair, seen from the side of the winner: the response with more votes."""

    gap: float  # the winner's score minus the loser's
    share: float  # the winner's share of the votes; one half if they are split evenly
    length_lead: int  # 1 if the winner is longer, -1 if it is shorter, 0 if they are equal
    family: Hashable  # the group of related prompts that the pair belongs to

    @property
    def correct(self) -> bool:
        """Whether the winner scores higher. Equal scores are wrong, or a constant model would look accurate."""
        return self.gap > 0


@dataclass(frozen=True)
class ScoredPair:
    """Two responses of one comparison, with the judge's score for each and the votes between them."""

    comparison: Comparison
    responses: tuple[Response, Response]
    scores: tuple[float, float]
    family: Hashable
    votes: list[tuple[Vote, float]] = field(default_factory=list)  # each with its point for the first response

    @property
    def share(self) -> float:
        """The first response's share of the votes. A tie is half a vote."""
        return fmean(point for _, point in self.votes)

    @property
    def has_winner(self) -> bool:
        """Whether one response has more votes than the other."""
        return self.share != 0.5

    @property
    def winner(self) -> int:
        """The index, 0 or 1, of the response with more votes. It is 0 if they are split evenly."""
        return int(self.share < 0.5)

    @property
    def loser(self) -> int:
        """The index of the response that is not the `winner`."""
        return 1 - self.winner

    def outcome(self) -> Outcome:
        """Return the gap in score, the share of votes and the lead in length, from the winner's side."""
        share = self.share
        direction = -1 if share < 0.5 else 1
        first, second = self.responses
        return Outcome(
            gap=direction * (self.scores[0] - self.scores[1]),
            share=max(share, 1 - share),
            length_lead=direction * sign(first.length - second.length),
            family=self.family,
        )


def sign(value: float) -> int:
    """Return 1 for a positive value, -1 for a negative one, and 0 for zero."""
    if value == 0:
        return 0
    return 1 if value > 0 else -1


def scored_pairs(comparisons: Sequence[Comparison], scores: Scores, families: Sequence[Hashable]) -> list[ScoredPair]:
    """Break scored comparisons into pairs: every two different responses that have a vote and two scores.

    Ratings of a prompt that has no such pair are matched with each other, a good one against a bad one.
    """
    compared_prompts = {comparison.prompt for comparison in comparisons if comparison.share_good is None}
    pairs = []
    good: list[_ScoredRating] = []
    bad: list[_ScoredRating] = []
    for comparison, response_scores, family in zip(comparisons, scores, families, strict=True):
        share_good = comparison.share_good
        if share_good is None:
            pairs += _pairs_of(comparison, response_scores, family)
        elif response_scores[0] is not None and share_good != 0.5 and comparison.prompt not in compared_prompts:
            same_verdict = good if share_good > 0.5 else bad
            same_verdict.append(_ScoredRating(comparison, response_scores[0], family))
    return pairs + _matched_ratings(good, bad)


class _ScoredRating(NamedTuple):
    rating: Comparison
    score: float
    family: Hashable


def _matched_ratings(good: list[_ScoredRating], bad: list[_ScoredRating]) -> list[ScoredPair]:
    """Give each rating of the commoner kind one of the other kind, at random. Accuracy on these estimates the AUC.

    The rarer kind is used again and again, so its family is the pair's: the pairs that share it are not independent.
    """
    for ratings in (good, bad):
        ratings.sort(key=lambda scored: digest([as_json(scored.rating.prompt), scored.rating.texts]))
    if len(good) >= len(bad):
        return [_as_pair(winner, loser, loser.family) for winner, loser in zip(good, cycle(bad), strict=False)]
    return [_as_pair(winner, loser, winner.family) for loser, winner in zip(bad, cycle(good), strict=False)]


def _as_pair(winner: _ScoredRating, loser: _ScoredRating, family: Hashable) -> ScoredPair:
    """A good and a bad rating as one pair, which keeps the columns on which they agree."""
    good = winner.rating
    bad = loser.rating
    both_prompts = f"{prompt_text(good.prompt)}\n\nThe loser answers another prompt: {prompt_text(bad.prompt)}"
    shared_columns = {name: value for name, value in good.extra.items() if bad.extra.get(name) == value}
    responses = (good.responses[0], bad.responses[0])
    vote = Vote((0, 1))
    comparison = Comparison(both_prompts, responses, (vote,), shared_columns)
    return ScoredPair(comparison, responses, (winner.score, loser.score), family, [(vote, 1.0)])


def _pairs_of(comparison: Comparison, scores: Sequence[Score], family: Hashable) -> list[ScoredPair]:
    pairs: dict[tuple[int, int], ScoredPair] = {}
    for vote in comparison.votes:
        for i, j, point in vote.soft_points():
            first = comparison.responses[i]
            second = comparison.responses[j]
            if first.text == second.text and first.lead_up == second.lead_up:
                continue
            first_score, second_score = scores[i], scores[j]
            if first_score is None or second_score is None:
                continue
            if (i, j) not in pairs:
                pairs[i, j] = ScoredPair(comparison, (first, second), (first_score, second_score), family)
            pairs[i, j].votes.append((vote, point))
    return list(pairs.values())


class Verdicts(NamedTuple):
    """What a judge has said of each comparison, both as scores and as votes."""

    scores: Scores
    votes: list[tuple[Vote, ...]]


def judge_comparisons(
    judge: Scorer | Comparer, comparisons: Sequence[Comparison], reporter: Reporter = SILENT
) -> Verdicts:
    """Have a judge score every response of every comparison, or vote on them.

    A judge that only compares gives each response its lead in points, so a tie or an abstention is no win. It can
    say nothing of a rating's lone response, which gets no score.
    """
    requests = []
    if not isinstance(judge, Scorer):
        for comparison in comparisons:
            if comparison.share_good is None:
                requests.append(
                    Request.of(comparison.prompt, list(map(answer_in, comparison.responses)), comparison.extra)
                )
        given = iter(judge.compare(requests, reporter))
        verdicts = Verdicts([], [next(given) if comparison.share_good is None else () for comparison in comparisons])
        for comparison, votes in zip(comparisons, verdicts.votes, strict=True):
            is_rating = comparison.share_good is not None
            verdicts.scores.append([None] if is_rating else [*_leads(votes, len(comparison.responses))])
        return verdicts

    for comparison in comparisons:
        for response in comparison.responses:
            requests.append(Request.of(comparison.prompt, [answer_in(response)], comparison.extra))
    remaining = iter(score_once(judge, requests, reporter))
    scores = [list(islice(remaining, len(comparison.responses))) for comparison in comparisons]
    return Verdicts(scores, [(Vote(ranks_by_score(row), "model"),) for row in scores])


def score_once(
    scorer: Scorer, requests: Sequence[Request], reporter: Reporter, label: str = "Measuring"
) -> list[Score]:
    """Score requests of one response each, asking the scorer only once about any that are equal.

    Some data has the same answer in hundreds of pairs.
    """
    keys = [(request.prompt, request.answers, repr(request.row)) for request in requests]
    request_by_key = dict(zip(keys, requests, strict=True))
    distinct = list(request_by_key.values())
    scores = []
    for start in range(0, len(distinct), ANSWERS_PER_CALL):
        reporter.progress(label, start, len(distinct))
        scores += scorer.score(distinct[start : start + ANSWERS_PER_CALL])
    reporter.progress(label, len(distinct), len(distinct))
    score_by_key = dict(zip(request_by_key, scores, strict=True))
    return [score_by_key[key] for key in keys]


def scores_from_votes(judge: Comparer, requests: Sequence[Request], reporter: Reporter) -> list[list[float]]:
    """Have a judge vote on each request, and score each response by its lead."""
    verdicts = judge.compare(requests, reporter)
    return [_leads(votes, len(request.responses)) for request, votes in zip(requests, verdicts, strict=True)]


def _leads(votes: Sequence[Vote], responses: int) -> list[float]:
    """Give each response +½ for every pair that it wins, and -½ for every loss."""
    leads = [0.0] * responses
    for vote in votes:
        for i, j, point in vote.points():
            leads[i] += point - 0.5
            leads[j] -= point - 0.5
    return leads

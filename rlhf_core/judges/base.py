"""What a loaded judge is: a scorer, which gives a number to each response, or a comparer, which ranks them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol, runtime_checkable

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Prompt, PromptRow, Row, Vote, ranks_by_score
from rlhf_core.runtime.reporter import SILENT, Reporter

# None is an abstention: the judge has no verdict on that answer. It is never taken for a low score, or for a high one.
Score = float | None


@dataclass(frozen=True)
class Request:
    """One prompt and the responses to be judged. They are text, since a judge may have another tokenizer."""

    prompt: Prompt
    responses: tuple[str, ...]
    row: Row = field(default_factory=dict)  # the prompt's other columns, such as a reference answer


class ScoresWithParts(list[Score]):
    """Scores that are each made of named parts. A scorer may return this in place of a plain list."""

    def __init__(
        self, totals: Iterable[Score], parts: Mapping[str, Sequence[Score]], terms: Sequence[Sequence[Score]] = ()
    ) -> None:
        """`parts` has each part's unweighted score for each response, or None where the part does not apply.

        If the totals are sums, `terms` are the weighted scores that were added up.
        """
        super().__init__(totals)
        self.parts = dict(parts)
        self.terms = terms


def mean_score(scores: Iterable[Score]) -> Score:
    """The mean of the scores that were given. None if there is none."""
    given = [score for score in scores if score is not None]
    return fmean(given) if given else None


def sum_of_parts(scores: Iterable[Score]) -> Score:
    """A part that does not apply adds nothing. An answer to which none applies has no score."""
    given = [score for score in scores if score is not None]
    return sum(given) if given else None


def parts_of(scores: Sequence[Score]) -> dict[str, Sequence[Score]]:
    """The named parts of a scorer's result. Empty if it has none."""
    return scores.parts if isinstance(scores, ScoresWithParts) else {}


def terms_of(scores: Sequence[Score], weight: float = 1.0) -> list[list[Score]]:
    """The lists that add up to these scores, each times `weight`. Scores that are no sum are their own one term."""
    terms = scores.terms if isinstance(scores, ScoresWithParts) and scores.terms else [scores]
    return [[None if score is None else weight * score for score in term] for term in terms]


def escapes_a_penalty(terms: Sequence[Sequence[Score]], prompts: Sequence[Prompt]) -> list[bool]:
    """For each answer, whether a term gave it no score while it penalised another answer to the same prompt.

    In a sum, that missing score would add nothing and so beat the penalty: the policy would learn to make it fail.
    """
    escapes = [False] * len(prompts)
    for term in terms:
        penalised = {prompt for prompt, score in zip(prompts, term, strict=True) if score is not None and score < 0}
        for row, score in enumerate(term):
            escapes[row] |= score is None and prompts[row] in penalised
    return escapes


@runtime_checkable
class Scorer(Protocol):
    """A judge that gives a number to each response. It can be a reward."""

    def score(self, requests: Sequence[Request]) -> list[Score]:
        """One finite number, or None, for each response of each request, in order. Higher is better."""


class Comparer(Protocol):
    """A judge that ranks the responses to a prompt. It can label preferences or be gold, but not be a reward."""

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """The votes on each request; none is an abstention. People raise `WaitingForLabels` until they are done."""


def all_responses(requests: Sequence[Request]) -> list[str]:
    """The responses of all the requests in one list, in the order in which a scorer scores them."""
    return [text for request in requests for text in request.responses]


def score_each(scorer: Scorer, rows: Sequence[PromptRow], responses: Sequence[str]) -> list[Score]:
    """Score one response to each prompt."""
    requests = [Request(row.prompt, (text,), row.extra) for row, text in zip(rows, responses, strict=True)]
    return scorer.score(requests)


def score_requests(scorer: Scorer, requests: Sequence[Request]) -> list[list[Score]]:
    """Score all the responses, and return one list of scores for each request."""
    scores = iter(scorer.score(requests))
    return [[next(scores) for _ in request.responses] for request in requests]


def vote_on_pair(request: Request, places: dict[int, int], voter: str, reason: str | None = None) -> Vote:
    """A model's vote that ranks two of a request's responses and no others. `places` maps their indices to ranks."""
    ranks = tuple(places.get(index) for index in range(len(request.responses)))
    return Vote(ranks, "model", voter, reason=reason)


@dataclass(frozen=True)
class RankByScore:
    """Any scorer as a comparer: it gives one vote on each request, in which equal scores tie.

    An answer with no score has no place in the vote, and it takes two scores to make one.
    """

    scorer: Scorer
    name: str  # recorded as the voter

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        return [self._votes(scores) for scores in score_requests(self.scorer, requests)]

    def _votes(self, scores: Sequence[Score]) -> tuple[Vote, ...]:
        given = [score for score in scores if score is not None]
        if len(given) < 2:
            return ()
        places = iter(ranks_by_score(given))
        return (Vote(tuple(None if score is None else next(places) for score in scores), "model", self.name),)


def answers_only(judge: Scorer | Comparer) -> Scorer | Comparer:
    """The same judge, shown each reply's answer alone. A reply whose reasoning never ends has an empty answer."""
    return AnswerScorer(judge) if isinstance(judge, Scorer) else AnswerComparer(judge)


@dataclass(frozen=True)
class AnswerScorer:
    judge: Scorer

    def score(self, requests: Sequence[Request]) -> list[Score]:
        return self.judge.score(_without_reasoning(requests))


@dataclass(frozen=True)
class AnswerComparer:
    judge: Comparer

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        return self.judge.compare(_without_reasoning(requests), reporter)


def _without_reasoning(requests: Sequence[Request]) -> list[Request]:
    return [replace(request, responses=tuple(map(without_reasoning, request.responses))) for request in requests]

"""What a loaded judge is: a scorer, which gives a number to each response, or a comparer, which ranks them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol, runtime_checkable

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Prompt, PromptRow, Row, Vote, followed_by, ranks_by_score
from rlhf_core.data.transcripts import Answer, Transcript, as_transcript, is_outage, whole_text, without_any_reasoning
from rlhf_core.runtime.reporter import SILENT, Reporter

# None is an abstention: the judge has no verdict on that answer. It is never taken for a low score, or for a high one.
Score = float | None


@dataclass(frozen=True)
class Request:
    """One prompt and the responses to be judged. They are text, since a judge may have another tokenizer."""

    prompt: Prompt
    responses: tuple[str, ...]
    row: Row = field(default_factory=dict)  # the prompt's other columns, such as a reference answer
    # Where whole conversations are judged: the one that each response ends. Otherwise empty.
    transcripts: tuple[Transcript, ...] = ()

    @classmethod
    def of(cls, prompt: Prompt, answers: Sequence[Answer], row: Row) -> "Request":
        transcripts = tuple(map(as_transcript, answers))
        are_replies = all(isinstance(answer, str) for answer in answers)
        return cls(prompt, tuple(one.text for one in transcripts), row, () if are_replies else transcripts)

    @property
    def answers(self) -> tuple[Answer, ...]:
        return self.transcripts or self.responses

    def side_by_side(self) -> "Request":
        """The request as a comparer reads it, with each whole conversation in one text."""
        return Request(self.prompt, tuple(map(whole_text, self.answers)), self.row)


def one_by_one(requests: Sequence[Request]) -> list[Request]:
    """A request for each response, as a scorer reads it: the prompt is everything before that last reply."""
    return [
        Request(followed_by(request.prompt, transcript.lead_up), (transcript.text,), request.row)
        for request in requests
        for transcript in map(as_transcript, request.answers)
    ]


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


def score_each(scorer: Scorer, rows: Sequence[PromptRow], answers: Sequence[Answer]) -> list[Score]:
    """Score one answer to each prompt."""
    requests = [Request.of(row.prompt, [answer], row.extra) for row, answer in zip(rows, answers, strict=True)]
    return _score_unless_down(scorer, requests)


def score_requests(scorer: Scorer, requests: Sequence[Request]) -> list[list[Score]]:
    """Score all the responses, and return one list of scores for each request."""
    scores = iter(_score_unless_down(scorer, requests))
    return [[next(scores) for _ in request.responses] for request in requests]


def _score_unless_down(scorer: Scorer, requests: Sequence[Request]) -> list[Score]:
    """An episode whose environment was down gets no score, and the judge does not see it."""
    is_up = [not is_outage(answer) for request in requests for answer in request.answers]
    if all(is_up):
        return scorer.score(requests)
    asked = [request for request in map(without_outages, requests) if request.responses]
    scores = scorer.score(asked) if asked else []

    def with_gaps(given: Sequence[Score]) -> list[Score]:
        remaining = iter(given)
        return [next(remaining) if flag else None for flag in is_up]

    parts = {name: with_gaps(part) for name, part in parts_of(scores).items()}
    return ScoresWithParts(with_gaps(scores), parts, list(map(with_gaps, terms_of(scores))))


def without_outages(request: Request) -> Request:
    return Request.of(request.prompt, [answer for answer in request.answers if not is_outage(answer)], request.row)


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
    return [
        replace(
            request,
            responses=tuple(map(without_reasoning, request.responses)),
            transcripts=tuple(map(without_any_reasoning, request.transcripts)),
        )
        for request in requests
    ]

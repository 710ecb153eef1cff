"""Keeping a reasoning model's scratch work from a judge, which could otherwise be swayed or fooled by it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Vote
from rlhf_core.judges.base import Comparer, Request, Score, Scorer
from rlhf_core.runtime.reporter import SILENT, Reporter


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

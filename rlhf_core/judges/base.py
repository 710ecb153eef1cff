"""The seam between the loop and whoever judges answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from rlhf_core.data.records import Prompt, PromptRow, Row, Vote, ranks_by_score
from rlhf_core.reporter import SILENT, Reporter


@dataclass(frozen=True)
class Request:
    """Judges get text, never a policy's token ids."""

    prompt: Prompt
    responses: tuple[str, ...]
    row: Row = field(default_factory=dict)


@runtime_checkable
class Scorer(Protocol):
    def score(self, requests: Sequence[Request]) -> list[float]:
        """One finite number for each response of each request, in order. Higher is better."""


class Comparer(Protocol):
    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        """The votes on each request; none is an abstention. People raise `WaitingForLabels` until they are done."""


def score_each(scorer: Scorer, rows: Sequence[PromptRow], responses: Sequence[str]) -> list[float]:
    """Scores for one response to each prompt."""
    return scorer.score([Request(row.prompt, (text,), row.extra) for row, text in zip(rows, responses, strict=True)])


def score_requests(scorer: Scorer, requests: Sequence[Request]) -> list[list[float]]:
    scores = iter(scorer.score(requests))
    return [[next(scores) for _ in request.responses] for request in requests]


@dataclass(frozen=True)
class RankByScore:
    """Any scorer as a comparer. Equal scores tie."""

    scorer: Scorer
    name: str

    def compare(self, requests: Sequence[Request], reporter: Reporter = SILENT) -> list[tuple[Vote, ...]]:
        return [(Vote(ranks_by_score(scores), "model", self.name),) for scores in score_requests(self.scorer, requests)]

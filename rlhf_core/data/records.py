"""Prompts, comparisons and votes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal

Row = Mapping[str, Any]
VoterKind = Literal["person", "model", "unknown"]


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str


Prompt = str | tuple[Message, ...]


def as_messages(prompt: Prompt) -> tuple[Message, ...]:
    return (Message("user", prompt),) if isinstance(prompt, str) else prompt


def as_dicts(prompt: Prompt) -> list[dict[str, str]]:
    return [{"role": message.role, "content": message.content} for message in as_messages(prompt)]


def as_json(prompt: Prompt) -> str | list[dict[str, str]]:
    return prompt if isinstance(prompt, str) else as_dicts(prompt)


def prompt_text(prompt: Prompt) -> str:
    """The text itself or, for a chat, its last user message."""
    return next((message.content for message in reversed(as_messages(prompt)) if message.role == "user"), "")


@dataclass(frozen=True)
class PromptRow:
    """A prompt with the other columns of its row."""

    prompt: Prompt
    extra: Row = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Response:
    text: str
    model: str | None = None
    lead_up: tuple[Message, ...] = ()  # where whole conversations are compared: its own turns after the shared prompt

    @property
    def whole_text(self) -> str:
        """With any earlier turns of its own, for a judge that sees two responses to one prompt."""
        turns = [f"{message.role.capitalize()}: {message.content}" for message in self.lead_up]
        return "\n\n".join([*turns, f"Assistant: {self.text}"]) if turns else self.text


@dataclass(frozen=True, slots=True)
class Vote:
    """A ranking: `ranks[i]` is the place of response i. Lower is better, equal is a tie, and None is not judged."""

    ranks: tuple[int | None, ...]
    voter_kind: VoterKind = "unknown"
    voter: str | None = None
    strength: float | None = None
    criterion: str | None = None
    reason: str | None = None
    shown: tuple[int, ...] | None = None  # the responses in the order in which the voter saw them, if known
    source: str | None = None  # the name of the file that held it
    extra: Row | None = field(default=None, compare=False)  # its row's columns that differ from the comparison's

    def points(self) -> Iterator[tuple[int, int, float]]:
        """For each pair i < j that it judges: 1 if i wins, 0 if j does, and one half for a tie."""
        judged = [(index, rank) for index, rank in enumerate(self.ranks) if rank is not None]
        for (i, first), (j, second) in combinations(judged, 2):
            yield i, j, 0.5 if first == second else float(first < second)


def ranks_by_score(scores: Sequence[float | None]) -> tuple[int | None, ...]:
    known = [score for score in scores if score is not None]
    return tuple(None if score is None else sum(other > score for other in known) for score in scores)


@dataclass(frozen=True, slots=True)
class Pair:
    """Two responses by index, and the share of votes for the first. A tie is half a vote."""

    first: int
    second: int
    share: float


@dataclass(frozen=True, slots=True)
class Comparison:
    prompt: Prompt
    responses: tuple[Response, ...]
    votes: tuple[Vote, ...]
    extra: Row = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.responses) < 2 or not self.votes:
            raise ValueError("a comparison needs two responses and a vote")
        if any(len(vote.ranks) != len(self.responses) for vote in self.votes):
            raise ValueError("a vote needs a place for every response")

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(response.text for response in self.responses)

    def prompt_of(self, response: Response) -> Prompt:
        return as_messages(self.prompt) + response.lead_up if response.lead_up else self.prompt

    def pairs(self) -> list[Pair]:
        points: dict[tuple[int, int], list[float]] = {}
        for vote in self.votes:
            for i, j, point in vote.points():
                points.setdefault((i, j), []).append(point)
        return [Pair(i, j, sum(each) / len(each)) for (i, j), each in sorted(points.items())]


def on_criterion(comparisons: Sequence[Comparison], criterion: str) -> list[Comparison]:
    """With only the votes on this criterion."""
    kept = ((c, tuple(vote for vote in c.votes if vote.criterion == criterion)) for c in comparisons)
    return [replace(comparison, votes=votes) for comparison, votes in kept if votes]


def with_criterion(comparison: Comparison, criterion: str | None) -> Comparison:
    """Votes that name no criterion get this one."""
    if criterion is None:
        return comparison
    return replace(comparison, votes=tuple(replace(v, criterion=v.criterion or criterion) for v in comparison.votes))

"""Prompts, comparisons and votes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, Literal

Row = Mapping[str, Any]


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class Response:
    text: str
    model: str | None = None


@dataclass(frozen=True)
class Vote:
    """A ranking: `ranks[i]` is the place of response i. Lower is better, and equal places are a tie."""

    ranks: tuple[int, ...]
    voter_kind: Literal["person", "model", "unknown"] = "unknown"
    voter: str | None = None
    strength: float | None = None
    criterion: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Pair:
    """Two responses by index, and the share of votes for the first. A tie is half a vote."""

    first: int
    second: int
    share: float


@dataclass(frozen=True)
class Comparison:
    prompt: Prompt
    responses: tuple[Response, ...]
    votes: tuple[Vote, ...]
    extra: Row = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.responses) < 2 or not self.votes:
            raise ValueError("a comparison needs two responses and a vote")
        if any(len(vote.ranks) != len(self.responses) for vote in self.votes):
            raise ValueError("a vote must rank every response")

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(response.text for response in self.responses)

    def pairs(self) -> list[Pair]:
        pairs = []
        for i, j in combinations(range(len(self.responses)), 2):
            points = [0.5 if vote.ranks[i] == vote.ranks[j] else vote.ranks[i] < vote.ranks[j] for vote in self.votes]
            pairs.append(Pair(i, j, sum(points) / len(points)))
        return pairs

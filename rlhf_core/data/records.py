"""The records that the whole project passes around: prompts, responses, votes and comparisons.

A comparison is one prompt, two or more responses to it, and the votes that rank them. A rating is a comparison
with one response, whose votes call it good or bad. The `repr` of `Message` and of
`PromptRow` goes into cache keys, so their names and fields must not change.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal

Row = Mapping[str, Any]  # values by column name
VoterKind = Literal["person", "model", "unknown"]
SESSION_COLUMN = "trace_session"  # of a row from a production log. One session stays on one side of the split
ADDED_ROLE = "environment"  # of a first turn after a prompt: the text that an environment's `reset` added to it
_LIKE_A_TURN = re.compile(r"(?<=\n)(?=(?:User|Assistant|Tool|System|Environment):)")


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. Its role is usually `system`, `user` or `assistant`; `tools.py` has two more."""

    role: str
    content: str


Prompt = str | tuple[Message, ...]


def as_messages(prompt: Prompt) -> tuple[Message, ...]:
    """Return a prompt as a conversation. A text becomes one message from the user."""
    return (Message("user", prompt),) if isinstance(prompt, str) else prompt


def as_dicts(prompt: Prompt) -> list[dict[str, str]]:
    """Return a prompt as the list of `role` and `content` dictionaries that chat templates take."""
    return [{"role": message.role, "content": message.content} for message in as_messages(prompt)]


def as_json(prompt: Prompt) -> str | list[dict[str, str]]:
    """Return a prompt in JSON's types: a text as it is, and a conversation as dictionaries."""
    return prompt if isinstance(prompt, str) else as_dicts(prompt)


def prompt_text(prompt: Prompt) -> str:
    """Return a text prompt as it is or, of a conversation, the user's last message."""
    for message in reversed(as_messages(prompt)):
        if message.role == "user":
            return message.content
    return ""


def followed_by(prompt: Prompt, turns: Sequence[Message]) -> Prompt:
    """Return the prompt with these turns after it. What an environment added to its last message is joined to that."""
    if not turns:
        return prompt
    *earlier, last = as_messages(prompt)
    if turns[0].role == ADDED_ROLE:
        return (*earlier, replace(last, content=last.content + turns[0].content), *turns[1:])
    return (*earlier, last, *turns)


def in_one_text(lead_up: Sequence[Message], reply: str) -> str:
    """Return the turns and the last reply, each after its speaker. A line that would pass for a turn is quoted."""
    if not lead_up:
        return _LIKE_A_TURN.sub("> ", reply)
    turns = [*lead_up, Message("assistant", reply)]
    return "\n\n".join(f"{turn.role.capitalize()}: {_LIKE_A_TURN.sub('> ', turn.content)}" for turn in turns)


@dataclass(frozen=True)
class PromptRow:
    """A prompt with the other columns of its row."""

    prompt: Prompt
    extra: Row = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Response:
    """One answer in a comparison, with the name of the model that wrote it if that is known."""

    text: str
    model: str | None = None
    # Where whole conversations are compared: this side's turns between the shared prompt and the judged answer.
    lead_up: tuple[Message, ...] = ()

    @property
    def length(self) -> int:
        """The characters that the assistant wrote, in all its turns."""
        return len(self.text) + sum(len(turn.content) for turn in self.lead_up if turn.role == "assistant")

    @property
    def whole_text(self) -> str:
        """The answer, after a transcript of any `lead_up`, for a judge that sees two responses to one prompt."""
        return in_one_text(self.lead_up, self.text) if self.lead_up else self.text


@dataclass(frozen=True, slots=True)
class Vote:
    """One voter's ranking of a comparison's responses.

    `ranks[i]` is the place of response i. Lower is better, equal is a tie, and None is not judged.
    """

    ranks: tuple[int | None, ...]
    voter_kind: VoterKind = "unknown"
    voter: str | None = None
    strength: float | None = None
    criterion: str | None = None
    reason: str | None = None
    shown: tuple[int, ...] | None = None  # the responses in the order in which the voter saw them, if known
    source: str | None = (
        None  # the name of the file that held it; if a folder was read, its path from that folder's name
    )
    extra: Row | None = field(default=None, compare=False)  # its row's columns that differ from the comparison's
    good: bool | None = None  # of a rating: the verdict on its one response
    confidence: float | None = None  # the chance that the winner is the better one, if the voter gave less than 1
    origins: tuple[str, ...] = ()  # once gathered, the full address of each source that has held it

    @property
    def sources(self) -> tuple[str, ...]:
        """Its `origins` or, if it has not been gathered by this release, the name of its file."""
        return self.origins or ((self.source,) if self.source else ())

    def points(self) -> Iterator[tuple[int, int, float]]:
        """Yield `(i, j, point)` for each judged pair i < j. The point is 1 if i wins, 0 if j does, and ½ for a tie."""
        judged = [(index, rank) for index, rank in enumerate(self.ranks) if rank is not None]
        for (i, rank_i), (j, rank_j) in combinations(judged, 2):
            point = 0.5 if rank_i == rank_j else float(rank_i < rank_j)
            yield i, j, point

    def soft_points(self) -> Iterator[tuple[int, int, float]]:
        """Like `points`, but a winner gets only the vote's `confidence`, and the loser the rest."""
        confidence = 1.0 if self.confidence is None else self.confidence
        for i, j, point in self.points():
            yield i, j, point * confidence + (1 - point) * (1 - confidence)


def name_key(name: str) -> str:
    """Return a name in a form that ignores case, spacing and how Unicode spells its letters."""
    return " ".join(unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold()).split())


def ranks_by_score(scores: Sequence[float | None]) -> tuple[int | None, ...]:
    """Return each score's rank, which is the number of higher scores. A missing score has no rank."""
    known = [score for score in scores if score is not None]
    ranks: list[int | None] = []
    for score in scores:
        if score is None:
            ranks.append(None)
        else:
            ranks.append(sum(other > score for other in known))
    return tuple(ranks)


@dataclass(frozen=True, slots=True)
class Pair:
    """Two responses by index, and the share of votes for the first. A tie is half a vote."""

    first: int
    second: int
    share: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """A prompt, two or more responses to it, the votes on them, and the other columns of the row that held them."""

    prompt: Prompt
    responses: tuple[Response, ...]
    votes: tuple[Vote, ...]
    extra: Row = field(default_factory=dict)

    def __post_init__(self) -> None:
        is_rated = len(self.responses) == 1 and all(vote.good is not None for vote in self.votes)
        if not self.votes or not (is_rated or len(self.responses) >= 2):
            raise ValueError("a comparison needs two responses and a vote, or one response and a rating")
        if any(len(vote.ranks) != len(self.responses) for vote in self.votes):
            raise ValueError("a vote needs a place for every response")

    @property
    def texts(self) -> tuple[str, ...]:
        """The text of each response."""
        return tuple(response.text for response in self.responses)

    @property
    def share_good(self) -> float | None:
        """Of a rating, the share of its votes that call the response good. None if there are several responses."""
        if len(self.responses) > 1:
            return None
        return sum(bool(vote.good) for vote in self.votes) / len(self.votes)

    def prompt_of(self, response: Response) -> Prompt:
        """Return all that a response answers: the shared prompt, followed by any `lead_up` of its side."""
        return followed_by(self.prompt, response.lead_up)

    def pairs(self) -> list[Pair]:
        """Return each pair of responses that some vote judges, with the votes on it averaged."""
        points_by_pair: dict[tuple[int, int], list[float]] = {}
        for vote in self.votes:
            for i, j, point in vote.soft_points():
                points_by_pair.setdefault((i, j), []).append(point)
        return [Pair(i, j, sum(points) / len(points)) for (i, j), points in sorted(points_by_pair.items())]

    def leads(self) -> list[float]:
        """Return how far each response's share of the votes is above one half, summed over its pairs."""
        leads = [0.0] * len(self.responses)
        for pair in self.pairs():
            leads[pair.first] += pair.share - 0.5
            leads[pair.second] -= pair.share - 0.5
        return leads


def on_criterion(comparisons: Sequence[Comparison], criterion: str) -> list[Comparison]:
    """Return the comparisons with only their votes on this criterion, leaving out those that have none."""
    kept = []
    for comparison in comparisons:
        votes = tuple(vote for vote in comparison.votes if vote.criterion == criterion)
        if votes:
            kept.append(replace(comparison, votes=votes))
    return kept


def with_criterion(comparison: Comparison, criterion: str | None) -> Comparison:
    """Return the comparison with this criterion given to the votes that name none."""
    if criterion is None:
        return comparison
    votes = tuple(replace(vote, criterion=vote.criterion or criterion) for vote in comparison.votes)
    return replace(comparison, votes=votes)

"""The words of labelling.

A batch is what one round asks people for one purpose. An item is one prompt with its answers. A mark is one person's
vote on an item, or their skip. The rubric tells them what makes an answer better.
"""

from dataclasses import dataclass

from rlhf_core.data.records import as_json
from rlhf_core.data.transcripts import Answer
from rlhf_core.errors import InputError
from rlhf_core.judges.base import Request
from rlhf_core.runtime.hashing import digest

RUBRIC_COLUMN = "labelling_rubric"  # among a stored vote's extra columns


class Closed(InputError):
    """The item can no longer be labelled: its round has gone on without it."""


class AlreadyVoted(InputError):
    """The person has a vote on the item, and has not asked to change it."""


@dataclass(frozen=True)
class Batch:
    """All that one round of a recipe asks people for one purpose."""

    name: str  # of the recipe
    round: int
    purpose: str  # "collect"; "gold", the round's final test; or, in round 0, "compare" and a hash of who is compared


@dataclass(frozen=True)
class BatchProgress:
    """How far the labelling of a batch has come."""

    items: int
    done: int  # items with all their votes, a skip counting as one
    needed: int  # items that must be done
    votes: int  # received so far on all the items, without skips

    @property
    def ready(self) -> bool:
        """Whether the round can go on: enough items are done, and not all by skipping."""
        return self.done >= self.needed and (self.votes > 0 or not self.items)


@dataclass(frozen=True)
class Mark:
    """A person's own vote or skip, as they gave it."""

    id: int
    ranks: list[int] | None  # in the order in which they see the answers. None for a skip
    strength: float | None
    reason: str


@dataclass(frozen=True)
class Item:
    """A prompt and its answers as one labeller sees them: shuffled, and with no model's name."""

    id: int
    batch: Batch
    rubric: str | None
    rubric_id: int
    prompt: str | list[dict[str, str]]
    answers: list[Answer]
    mark: Mark | None = None  # if they have come back to it


def item_key(request: Request) -> str:
    """A hash of a prompt and its answers, by which a rerun finds the votes that they already have."""
    return digest(as_json(request.prompt), request.side_by_side().responses)


def votes_would_be_lost(votes: int) -> InputError:
    """The error for a change that gives people's final test other answers than those that they have voted on."""
    return InputError(
        f"People have given {votes:,} vote(s) on this round's final test. With the recipe as it now is, the test would "
        "have other answers, and those votes would be of no use. Undo the change until the round is finished. Or, to "
        "start the test again, press 'Allow a new test' in the lead's view of `rlhf label`."
    )

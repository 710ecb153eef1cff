"""What happens between a prompt and the end of its conversation.

The policy replies to a prompt: that is a turn. An environment may answer the reply, and the policy then takes another
turn. The prompt with all its turns is an episode. With no environment, an episode is a single reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rlhf_core.data.records import Message, Prompt, as_messages
from rlhf_core.generation.samples import Sample


@dataclass(frozen=True)
class Turn(Sample):
    """One reply of the policy: its text, and as a `Sample` the very tokens that it read and wrote."""

    text: str
    observation: tuple[Message, ...] = ()  # what the environment said to it


@dataclass(frozen=True)
class Episode:
    """A prompt, and the one or more turns that followed it."""

    prompt: Prompt
    turns: tuple[Turn, ...]

    @property
    def reply(self) -> Turn:
        """The policy's last turn, which is the one that a judge reads as its answer."""
        return self.turns[-1]

    @property
    def messages(self) -> tuple[Message, ...]:
        """The whole conversation, in order."""
        messages = as_messages(self.prompt)
        for turn in self.turns:
            messages += (Message("assistant", turn.text), *turn.observation)
        return messages


class Environment(Protocol):
    """Whatever answers the policy in one episode, such as its tools or a simulated user."""

    def respond(self, messages: Sequence[Message]) -> Sequence[Message]:
        """The messages that follow the policy's reply, which is the last of `messages`. No messages end the episode."""

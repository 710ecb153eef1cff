"""What happens between a prompt and the end of its conversation.

The policy replies to a prompt: that is a turn. An environment may answer the reply, and the policy then takes another
turn. The prompt with all its turns is an episode. With no environment, an episode is a single reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import torch

from rlhf_core.data.records import Message, Prompt, as_messages
from rlhf_core.generation.samples import Sample
from rlhf_core.models.encoding import Exchange

# Why an episode ended: nothing more was said; it reached the limit on turns or on tokens; a call hung its environment;
# the chat template refused what the policy had written; or its environment was down.
Ending = Literal["done", "turns", "tokens", "timeout", "refused", "outage"]


@dataclass(frozen=True)
class Turn(Sample):
    """One reply of the policy: its text, and as a `Sample` the very tokens that it read and wrote."""

    text: str
    observation: tuple[Message, ...] = ()  # what the environment said to it
    calls: int = 0  # of tools
    failed_calls: int = 0


@dataclass(frozen=True)
class Episode:
    """A prompt, and the one or more turns that followed it."""

    prompt: Prompt
    turns: tuple[Turn, ...]
    ending: Ending = "done"
    reward: float | None = None  # the environment's own, if it gives one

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

    @property
    def lead_up(self) -> Prompt:
        """Everything before the last reply, which a judge reads as the prompt."""
        return self.prompt if len(self.turns) == 1 else self.messages[: -1 - len(self.reply.observation)]

    @property
    def answer(self) -> Turn:
        """All the turns as one, to learn from. Its response holds the policy's tokens and no others.

        Its text is the last reply's. It is unfinished if something stopped the policy in its reply, or among its calls.
        """
        was_stopped = self.ending in ("tokens", "timeout", "refused") or (self.ending == "turns" and self.reply.calls)
        finished = self.reply.finished and not was_stopped
        if len(self.turns) == 1:
            return replace(self.reply, finished=finished)
        return Turn(
            exchange=Exchange.of_turns([turn.exchange for turn in self.turns]),
            finished=finished,
            log_probs=torch.cat([turn.log_probs for turn in self.turns]),
            entropies=torch.cat([turn.entropies for turn in self.turns]),
            values=torch.cat([turn.values for turn in self.turns]),
            policy_version=self.reply.policy_version,
            text=self.reply.text,
            calls=sum(turn.calls for turn in self.turns),
            failed_calls=sum(turn.failed_calls for turn in self.turns),
        )


@dataclass(frozen=True)
class Observation:
    """What an environment makes of a reply."""

    reply: str  # the reply as the conversation keeps it, with any calls in `<tool_call>` blocks
    messages: tuple[Message, ...] = ()  # none ends the episode
    calls: int = 0
    failed_calls: int = 0
    is_stuck: bool = False  # whether a call has hung the environment, which can then say nothing more


class Outage(Exception):
    """An environment is down. That says nothing of the policy, so its episode gets no reward, high or low."""


class Environment(Protocol):
    """Whatever answers the policy in one episode, such as its tools or a simulated user.

    Each method may raise `Outage`. Those of different episodes run at once, in threads.
    """

    def begin(self, prompt: Prompt) -> Prompt:
        """Return the prompt with whatever the environment adds, such as the definitions of its tools."""

    def respond(self, messages: Sequence[Message]) -> Observation:
        """Answer the policy's reply, which is the last of `messages`."""

    def end(self) -> float | None:
        """Return the episode's reward, if the environment has one."""

"""What happens between a prompt and the end of its conversation.

The policy replies to a prompt: that is a turn. An environment may answer the reply, and the policy then takes another
turn. The prompt with all its turns is an episode. With no environment, an episode is a single reply.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from rlhf_core.data.records import ADDED_ROLE, Message, Prompt, PromptRow, as_messages, followed_by
from rlhf_core.data.transcripts import Answer, Ending, Transcript
from rlhf_core.episodes.calls import CallFormat, Definitions
from rlhf_core.generation.samples import Sample
from rlhf_core.models.encoding import Exchange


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
    added: str | None = None  # what the environment added to the prompt. None if there is no environment

    @property
    def reply(self) -> Turn:
        """The policy's last turn."""
        return self.turns[-1]

    @property
    def messages(self) -> tuple[Message, ...]:
        """The whole conversation, in order."""
        return as_messages(followed_by(self.prompt, self._after_prompt))

    @property
    def _after_prompt(self) -> tuple[Message, ...]:
        messages = (Message(ADDED_ROLE, self.added),) if self.added else ()
        return sum(((Message("assistant", turn.text), *turn.observation) for turn in self.turns), messages)

    @property
    def said(self) -> Answer:
        """The episode as text, to be judged: its one reply or, with an environment, its transcript."""
        if self.added is None:
            return self.reply.text
        return Transcript(
            text=self.reply.text,
            lead_up=self._after_prompt[: -1 - len(self.reply.observation)],
            ending=self.ending,
            reward=self.reward,
            calls=sum(turn.calls for turn in self.turns),
            failed_calls=sum(turn.failed_calls for turn in self.turns),
        )

    @property
    def answer(self) -> Turn:
        """All the turns as one, to learn from. Its response holds the policy's tokens and no others.

        Its text is the last reply's. It is unfinished if something stopped the policy in its reply, or among its calls.
        """
        was_stopped = self.ending not in ("done", "outage", "turns") or (self.ending == "turns" and self.reply.calls)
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
        )


@dataclass(frozen=True)
class Observation:
    """What an environment makes of a reply."""

    reply: str  # the reply as the conversation keeps it, with any calls in `<tool_call>` blocks
    messages: tuple[Message, ...] = ()  # none ends the episode
    calls: int = 0
    failed_calls: int = 0
    ending: Ending = "done"  # if the environment can say nothing more, why


class Outage(Exception):
    """An environment is down. That says nothing of the policy, so its episode gets no reward, high or low."""


@dataclass(frozen=True)
class Rules:
    """What holds for all of an environment's episodes."""

    definitions: Definitions = ()  # of its tools
    max_turns: int = 1
    has_reward: bool = False


class Environment(Protocol):
    """Whatever answers the policy, such as its tools or a simulated user, in one batch of episodes at a time.

    It stays in the launching process, as a judge does. An episode is known by the place of its row in the batch.
    """

    def rules(self) -> Rules: ...

    def begin(self, rows: Sequence[PromptRow], call_format: CallFormat | None) -> Mapping[int, str | Outage]:
        """Begin an episode for each row, and return the text that each adds to its prompt."""

    def hear(self, conversations: Mapping[int, tuple[Message, ...]]) -> None:
        """Begin to answer the policy's reply, which ends each of these. It does not wait."""

    def respond(self) -> Mapping[int, Observation | Outage]:
        """Wait for the answers to all that has been heard since the last call."""

    def end(self, episodes: Sequence[int]) -> Mapping[int, float | Outage | None]:
        """Return each episode's reward, if the environment has one."""

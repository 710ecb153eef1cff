"""The simulated users that need no code: a language model, and a logged conversation that is replayed."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from rlhf_core.data.reasoning import without_reasoning
from rlhf_core.data.records import Message, PromptRow, Row, as_messages
from rlhf_core.data.rows import column_key, take_column
from rlhf_core.data.tools import as_chat
from rlhf_core.environments.settings import ModelUser
from rlhf_core.episodes.types import Outage
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.judges.llm.asking import Asker
from rlhf_core.judges.llm.questions import USER_IS_DONE, next_message_question, without_tags

LOGGED_COLUMN = "logged_turns"  # what a replayed user said after the opening, as a JSON list
R = TypeVar("R", bound=PromptRow)


def from_its_opening(row: R) -> R:
    """A logged conversation, cut before the first reply to its user. The user's later messages go into a column."""
    messages = as_messages(row.prompt)
    roles = [message.role for message in messages]
    end = next((place for place, role in enumerate(roles) if role == "assistant" and "user" in roles[:place]), None)
    if end is None:
        return row
    later = [message.content for message in messages[end:] if message.role == "user"]
    return replace(row, prompt=messages[:end], extra={**row.extra, LOGGED_COLUMN: json.dumps(later)})


def replay(messages: list[dict[str, str]], row: Row) -> str | None:
    """The logged user's next message, whatever the policy has said, or None once they have all been said."""
    said = [message["content"] for message in messages[len(row["prompt"]) :] if message["role"] == "user"]
    logged = json.loads(row.get(LOGGED_COLUMN) or "[]")
    for message in said:  # an error about a malformed call is also in the user's name
        logged = logged[1:] if [message] == logged[:1] else logged
    return logged[0] if logged else None


@dataclass(frozen=True)
class Speaker:
    """A language model that plays the user. Its replies are stored, so a resumed round meets the same ones."""

    settings: ModelUser
    asker: Asker

    def next_messages(self, asked: Sequence[tuple[Sequence[Message], PromptRow]]) -> list[str | Outage]:
        """What the user of each conversation says next. It is "" where they have nothing more to say."""
        calls = [self.asker.call(next_message_question(self._goal(row), _seen_by_user(turns))) for turns, row in asked]
        cause = "The simulated user's reply was empty, cut off by `max_tokens`, or refused."
        try:
            replies = self.asker.ask(calls).by_key
        except InputError:
            raise
        except RlhfError as error:
            replies = self.asker.budget.log.replies([call.key for call in calls])
            cause = str(error)
        texts = [without_tags(without_reasoning(replies.get(call.key, ""))) for call in calls]
        return ["" if USER_IS_DONE in text else text or Outage(cause) for text in texts]

    def _goal(self, row: PromptRow) -> str:
        goal = take_column(dict(row.extra), column_key(self.settings.column))
        if goal is None and self.settings.sets("column"):
            raise InputError(f"A prompt has no column '{self.settings.column}', which holds its simulated user's goal.")
        return str(goal or next((one.content for one in as_messages(row.prompt) if one.role == "user"), ""))


def _seen_by_user(messages: Sequence[Message]) -> tuple[Message, ...]:
    """A user sees no system prompt, reasoning, call or result."""
    seen = []
    for turn in as_chat(tuple(messages)).messages:
        text = without_reasoning(turn["content"]) if turn["role"] == "assistant" else turn["content"]
        if turn["role"] in ("user", "assistant") and (text.strip() or "tool_calls" not in turn):
            seen.append(Message(turn["role"], text))
    return tuple(seen)

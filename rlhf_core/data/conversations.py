"""Text and conversations, in the spellings that files use."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from rlhf_core.data.records import Message, Prompt, Response, as_messages
from rlhf_core.data.rows import BadRow, column_key

_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_REPLY = "\n\nAssistant:"
_ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def parse_text(value: object, what: str) -> str:
    if isinstance(value, int | float) and value == value:
        return str(value).lower()
    if not isinstance(value, str):
        raise BadRow(f"{what} is {'missing' if value is None else 'not text'}")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRow(f"{what} holds bytes that are not text in the file's encoding") from None
    return value


def parse_prompt(value: object) -> Prompt:
    """A prompt to be answered: answers at the end of a conversation are left off."""
    prompt: Prompt
    if isinstance(value, list | dict | tuple) or is_transcript(value):
        prompt = parse_transcript(value) if isinstance(value, str) else parse_messages(value)
        while prompt and prompt[-1].role == "assistant":
            prompt = prompt[:-1]
    else:
        prompt = parse_text(value, "the prompt")
    if not (prompt.strip() if isinstance(prompt, str) else any(message.content.strip() for message in prompt)):
        raise BadRow("the prompt is empty")
    return prompt


def parse_messages(value: Any) -> tuple[Message, ...]:
    """A list of messages, one message, or an object that holds `messages`."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, dict):
        value = next((inner for key, inner in value.items() if column_key(key) == "messages"), [value])
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRow("each message needs a role and a content")
    return tuple(_message({column_key(key): item for key, item in m.items() if item is not None}) for m in value)


def _message(fields: dict[str, Any]) -> Message:
    role = parse_text(fields.get("role", fields.get("from")), "a message's role").strip().lower()
    if fields.get("tool_calls"):
        raise BadRow("it holds tool calls, which are not text")
    content = fields.get("content", fields.get("value", fields.get("text")))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(parse_text(part.get("text"), "a message") for part in content)
    return Message(_ROLES.get(role, role), parse_text(content, "a message's content"))


def is_transcript(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("Human:") and _REPLY in value.replace("\r\n", "\n")


def parse_transcript(text: str) -> tuple[Message, ...]:
    """hh-rlhf's turns. Two in a row from one speaker are joined, since chat templates want them to alternate."""
    parts = _TURN.split("\n\n" + parse_text(text, "the transcript").replace("\r\n", "\n").lstrip())
    messages: list[Message] = []
    for speaker, content in zip(parts[1::2], parts[2::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        earlier = messages.pop().content + "\n\n" if messages and messages[-1].role == role else ""
        messages.append(Message(role, earlier + content))
    return tuple(messages)


def parse_answers(
    prompt: Prompt | None, answers: Sequence[Any], turn: int | None = None
) -> tuple[Prompt, list[Response]]:
    """Answers are texts, transcripts, or conversations in which reply `turn` is judged: by default the last."""
    if all(map(is_transcript, answers)):
        return _from_transcripts([answer.replace("\r\n", "\n") for answer in answers])
    if all(isinstance(answer, list | dict | tuple) for answer in answers):
        return _from_conversations(prompt, [_up_to(parse_messages(answer), turn) for answer in answers])
    if prompt is None:
        raise BadRow("its prompt is empty, or is in a column that needs naming with `--column prompt=NAME`")
    return prompt, [Response(parse_text(answer, "an answer")) for answer in answers]


def _up_to(messages: tuple[Message, ...], turn: int | None) -> tuple[Message, ...]:
    replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if turn is None and (not replies or replies[-1] != len(messages) - 1):
        raise BadRow("each conversation must end with the assistant's message")
    if turn is not None and not 1 <= turn <= len(replies):
        raise BadRow(f"it judges turn {turn}, and a conversation has {len(replies)} replies")
    return messages[: replies[(turn or 0) - 1] + 1]


def _from_conversations(given: Prompt | None, sides: list[tuple[Message, ...]]) -> tuple[Prompt, list[Response]]:
    contexts = [side[:-1] for side in sides]
    if isinstance(given, tuple) and any(contexts):
        # The answers either repeat the prompt's messages or carry on from them.
        carry_on = all(side[0].role == "assistant" for side in sides)
        system = given[:1] if given[0].role == "system" and sides[0][0].role != "system" else ()
        contexts = [(given if carry_on else system) + context for context in contexts]
    elif given is not None and not any(context and context[0].role != "assistant" for context in contexts):
        if not any(contexts):
            return given, [Response(side[-1].content) for side in sides]
        contexts = [as_messages(given) + context for context in contexts]
    count = next(
        (i for i, turns in enumerate(zip(*contexts, strict=False)) if len(set(turns)) > 1), min(map(len, contexts))
    )
    if not any(message.role == "user" for message in contexts[0][:count]):
        raise BadRow("its conversations do not start with the same prompt")
    prompt = parse_prompt(contexts[0][:count])
    return prompt, [Response(s[-1].content, None, c[len(prompt) :]) for s, c in zip(sides, contexts, strict=True)]


def _from_transcripts(transcripts: list[str]) -> tuple[Prompt, list[Response]]:
    # A reply may itself contain the marker, so the split is at the last one that all share.
    start = commonprefix(transcripts).rfind(_REPLY)  # noqa: RUF071 (text, not paths)
    if start < 0:
        raise BadRow("the transcripts differ before the first reply")
    start += len(_REPLY)
    replies = [Response(parse_text(text[start:], "a reply").removeprefix(" ")) for text in transcripts]
    return parse_prompt(transcripts[0][:start]), replies

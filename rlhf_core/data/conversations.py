"""Parses text, prompts and answers in the forms that files use: plain text, lists of messages, and transcripts.

A transcript is hh-rlhf's form: one text in which each turn starts with `Human:` or `Assistant:` after a blank line.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from rlhf_core.data.records import Message, Prompt, Response, as_messages
from rlhf_core.data.rows import BadRow, column_key

Conversation = tuple[Message, ...]
_TURN_MARKER = re.compile(r"\n\n(Human|Assistant): ?")
_REPLY_MARKER = "\n\nAssistant:"
_ROLE_ALIASES = {"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def parse_text(value: object, what: str) -> str:
    """Return a text, number or boolean as text, or raise `BadRow`. `what` names the value in the message."""
    if isinstance(value, int | float) and value == value:  # NaN is unequal to itself
        return str(value).lower()
    if not isinstance(value, str):
        raise BadRow(f"{what} is {'missing' if value is None else 'not text'}")
    if not value.isascii():
        try:
            value.encode()  # fails on the lone surrogates that stand for bytes that could not be decoded
        except UnicodeEncodeError:
            raise BadRow(f"{what} holds bytes that are not text in the file's encoding") from None
    return value


def parse_prompt(value: object) -> Prompt:
    """Return a text or conversation as a prompt to be answered: answers at the end of a conversation are left off."""
    if isinstance(value, list | dict | tuple) or is_transcript(value):
        messages = parse_transcript(value) if isinstance(value, str) else parse_messages(value)
        while messages and messages[-1].role == "assistant":
            messages = messages[:-1]
        if any(message.content.strip() for message in messages):
            return messages
    else:
        text = parse_text(value, "the prompt")
        if text.strip():
            return text
    raise BadRow("the prompt is empty")


def with_system_message(prompt: Prompt, system: str) -> Conversation:
    """Return the prompt's messages after this system message, unless they start with one already."""
    messages = as_messages(prompt)
    if messages[0].role == "system":
        return messages
    return (Message("system", system), *messages)


def parse_messages(value: Any) -> Conversation:
    """Return the conversation in a list of messages, in one message, or in an object that holds `messages`."""
    if isinstance(value, tuple):  # already parsed
        return value
    if isinstance(value, dict):
        value = next((inner for key, inner in value.items() if column_key(key) == "messages"), [value])
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRow("each message needs a role and a content")
    return tuple(_parse_message(message) for message in value)


def _parse_message(message: dict[str, Any]) -> Message:
    """Return one message, given with OpenAI's keys (`role`, `content`) or ShareGPT's (`from`, `value`)."""
    fields = {column_key(key): value for key, value in message.items() if value is not None}
    role = parse_text(fields.get("role", fields.get("from")), "a message's role").strip().lower()
    if fields.get("tool_calls"):
        raise BadRow("it holds tool calls, which are not text")
    content = fields.get("content", fields.get("value", fields.get("text")))
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(parse_text(part.get("text"), "a message") for part in content)
    return Message(_ROLE_ALIASES.get(role, role), parse_text(content, "a message's content"))


def is_transcript(value: object) -> bool:
    """Return whether a value is a text that starts with `Human:` and has an `Assistant:` turn."""
    if not isinstance(value, str):
        return False
    return value.lstrip().startswith("Human:") and _REPLY_MARKER in value.replace("\r\n", "\n")


def parse_transcript(text: str) -> Conversation:
    """Return a transcript's turns. Two in a row from one speaker are joined: chat templates want them to alternate."""
    text = parse_text(text, "the transcript").replace("\r\n", "\n").lstrip()
    parts = _TURN_MARKER.split("\n\n" + text)  # "", speaker, content, speaker, content...
    messages: list[Message] = []
    for speaker, content in zip(parts[1::2], parts[2::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1].role == role:
            content = messages.pop().content + "\n\n" + content
        messages.append(Message(role, content))
    return tuple(messages)


def parse_answers(
    prompt: Prompt | None, answers: Sequence[Any], turn: int | None = None
) -> tuple[Prompt, list[Response]]:
    """Return the prompt and the responses in a row's answers, which are texts, transcripts or conversations.

    `prompt` is what the row gives apart from its answers, if anything. In conversations, the judged reply is number
    `turn`, counting from 1, or by default the last.
    """
    if all(map(is_transcript, answers)):
        return _split_transcripts([answer.replace("\r\n", "\n") for answer in answers])
    if all(isinstance(answer, list | dict | tuple) for answer in answers):
        conversations = [_up_to_reply(parse_messages(answer), turn) for answer in answers]
        return _split_conversations(prompt, conversations)
    if prompt is None:
        raise BadRow("its prompt is empty, or is in a column that needs naming with `--column prompt=NAME`")
    return prompt, [Response(parse_text(answer, "an answer")) for answer in answers]


def _up_to_reply(messages: Conversation, turn: int | None) -> Conversation:
    """Return a conversation as far as the judged reply."""
    if turn is None:
        if not messages or messages[-1].role != "assistant":
            raise BadRow("each conversation must end with the assistant's message")
        return messages
    reply_indices = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if not 1 <= turn <= len(reply_indices):
        raise BadRow(f"it judges turn {turn}, and a conversation has {len(reply_indices)} replies")
    return messages[: reply_indices[turn - 1] + 1]


def _split_conversations(row_prompt: Prompt | None, conversations: list[Conversation]) -> tuple[Prompt, list[Response]]:
    """Split conversations into the prompt that they share and, for each, its last reply and the turns between."""
    if row_prompt is not None and all(len(conversation) == 1 for conversation in conversations):
        return row_prompt, [Response(conversation[0].content) for conversation in conversations]
    opening = _missing_opening(row_prompt, conversations)
    contexts = [opening + conversation[:-1] for conversation in conversations]
    shared = _shared_start(contexts)
    if not any(message.role == "user" for message in shared):
        raise BadRow("its conversations do not start with the same prompt")
    prompt = parse_prompt(shared)
    responses = []
    for conversation, context in zip(conversations, contexts, strict=True):
        responses.append(Response(conversation[-1].content, lead_up=context[len(prompt) :]))
    return prompt, responses


def _missing_opening(row_prompt: Prompt | None, conversations: list[Conversation]) -> Conversation:
    """Return the messages of the row's prompt that the conversations leave out."""
    if row_prompt is None:
        return ()
    if all(conversation[0].role == "assistant" for conversation in conversations):
        return as_messages(row_prompt)  # they carry on from the prompt
    # They repeat the prompt, though perhaps not its system message.
    if isinstance(row_prompt, tuple) and row_prompt[0].role == "system" and conversations[0][0].role != "system":
        return row_prompt[:1]
    return ()


def _shared_start(conversations: list[Conversation]) -> Conversation:
    """Return the messages with which all the conversations start."""
    shared = []
    for messages in zip(*conversations, strict=False):
        if len(set(messages)) > 1:
            break
        shared.append(messages[0])
    return tuple(shared)


def _split_transcripts(transcripts: list[str]) -> tuple[Prompt, list[Response]]:
    """Split transcripts into the prompt that they share and each one's reply."""
    # A reply may itself contain the marker, so the split is at the last one that all share.
    marker_start = commonprefix(transcripts).rfind(_REPLY_MARKER)  # noqa: RUF071 (text, not paths)
    if marker_start < 0:
        raise BadRow("the transcripts differ before the first reply")
    reply_start = marker_start + len(_REPLY_MARKER)
    replies = [parse_text(transcript[reply_start:], "a reply").removeprefix(" ") for transcript in transcripts]
    prompt = parse_prompt(transcripts[0][:reply_start])
    return prompt, [Response(reply) for reply in replies]

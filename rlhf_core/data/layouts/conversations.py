"""Parses text, prompts and answers in the forms that files use: plain text, lists of messages, and transcripts.

A transcript is hh-rlhf's form: one text in which each turn starts with `Human:` or `Assistant:` after a blank line.
"""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

from rlhf_core.data.layouts.messages import Conversation, parse_messages
from rlhf_core.data.records import Message, Prompt, Response, as_messages
from rlhf_core.data.rows import BadRow, parse_text
from rlhf_core.data.tools import TOOLS_ROLE

_TURN_MARKER = re.compile(r"\n\n(Human|Assistant): ?")
_REPLY_MARKER = "\n\nAssistant:"
_TAGGED_TURN = re.compile(r"(?:\r?\n)?<extra_id_1>(User|Assistant)\r?\n")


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
        if _TAGGED_TURN.search(text):
            return parse_prompt(_parse_tagged_turns(text))
        if text.strip():
            return text
    raise BadRow("the prompt is empty")


def with_system_message(prompt: Prompt, system: str) -> Conversation:
    """Return the prompt's messages after this system message, unless they start with one already."""
    messages = as_messages(prompt)
    if messages[0].role == "system":
        return messages
    return (Message("system", system), *messages)


def _parse_tagged_turns(text: str) -> Conversation:
    """Return the turns of a HelpSteer 2 prompt, in which each but the first starts with `<extra_id_1>` and a role."""
    parts = ["user", *_TAGGED_TURN.split(text)]  # role, content, role, content...
    turns = zip(parts[::2], parts[1::2], strict=True)
    return tuple(Message(role.lower(), content) for role, content in turns if content.strip())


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
        raise BadRow(
            "its prompt is empty, or is in a column that needs naming with `--column prompt=NAME` (for a nested field, "
            "`prompt=NAME.FIELD`). If all rows answer one prompt, give it with `--prompt TEXT`"
        )
    return prompt, [Response(_answer_text(answer)) for answer in answers]


def _answer_text(answer: Any) -> str:
    """Return a text, or that of a lone message from the assistant, such as a tool call beside a rival in words."""
    if isinstance(answer, list | dict):
        messages = parse_messages(answer)
        if len(messages) == 1 and messages[0].role == "assistant":
            return messages[0].content
    return parse_text(answer, "an answer")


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
    # They repeat the prompt, though perhaps not its system message or its tools.
    if conversations[0][0].role == "system":
        return ()
    return tuple(message for message in as_messages(row_prompt)[:2] if message.role in ("system", TOOLS_ROLE))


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

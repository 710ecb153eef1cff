"""Answers to imitate. A conversation gives one for each of the assistant's turns."""

from collections.abc import Iterable
from typing import Any

from rlhf_core.data.conversations import (
    is_transcript,
    parse_answers,
    parse_messages,
    parse_prompt,
    parse_text,
    parse_transcript,
)
from rlhf_core.data.layouts.fields import parse_list
from rlhf_core.data.prompts import PROMPT_COLUMNS, AnsweredPrompt, read_rows
from rlhf_core.data.records import Comparison, Message, Prompt, as_messages
from rlhf_core.data.rows import BadRow, Reading, as_columns, plain_values, take_column
from rlhf_core.data.settings import PromptSettings

ANSWER_COLUMNS = ("chosen", "output", "response", "completion", "answer")
Found = list[tuple[Prompt, str]]


def read_demonstrations(settings: PromptSettings) -> Reading[AnsweredPrompt]:
    rows = read_rows(settings, _parse, ("messages", "conversations", *PROMPT_COLUMNS))
    return Reading(rows.source, [each for row in rows.records for each in row], rows.skipped, rows.notes)


def winners(comparisons: Iterable[Comparison]) -> list[AnsweredPrompt]:
    """Of each comparison, the answer that leads on points, if one does. Each is kept once."""
    found = {}
    for comparison in comparisons:
        leads = [0.0] * len(comparison.responses)
        for pair in comparison.pairs():
            leads[pair.first] += pair.share - 0.5
            leads[pair.second] -= pair.share - 0.5
        best = comparison.responses[leads.index(max(leads))]
        if leads.count(max(leads)) == 1 and best.text.strip():
            found[comparison.prompt, best] = AnsweredPrompt(comparison.prompt_of(best), response=best.text)
    return list(found.values())


def _parse(row: object, names: tuple[str, ...]) -> list[AnsweredPrompt]:
    columns = {names[0]: row} if isinstance(row, list) else dict(as_columns(row))
    asked = take_column(columns, *names)
    # Beside a whole conversation, a column such as `answer` is only its final result.
    answer = None if _ends_answered(asked) else take_column(columns, *ANSWER_COLUMNS)
    if (instances := take_column(columns, "instances")) is not None:
        each = [dict(as_columns(own)) for own in parse_list(instances, "`instances`")]
        found = [_answered(asked, own, take_column(own, *ANSWER_COLUMNS)) for own in each]
    else:
        found = _turns(asked, columns) if answer is None else [_answered(asked, columns, answer)]
    if system := parse_text(take_column(columns, "system") or "", "the system message"):
        found = [(_with_system(prompt, system), text) for prompt, text in found]
    if not (found := [(prompt, text) for prompt, text in found if text.strip()]):
        raise BadRow("it has no answer to learn")
    return [AnsweredPrompt(prompt, plain_values(columns), response=text) for prompt, text in found]


def _ends_answered(asked: Any) -> bool:
    return isinstance(asked, list) and [own.role for own in parse_messages(asked)[-1:]] == ["assistant"]


def _answered(asked: Any, columns: dict[str, Any], answer: Any) -> tuple[Prompt, str]:
    if given := parse_text(take_column(columns, "input", "context") or "", "the input").strip():
        asked = given if asked in (None, "") else f"{parse_text(asked, 'the instruction')}\n\n{given}"
    if asked is None and isinstance(answer, str) and not is_transcript(answer):
        raise BadRow(f"it has no prompt (its other columns: {', '.join(columns) or 'none'}); name it with `column`")
    prompt, (response,) = parse_answers(None if asked is None else parse_prompt(asked), [answer])
    earlier: list[Message] = []
    for turn in parse_list(take_column(columns, "history") or [], "`history`"):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise BadRow("each entry of `history` must be a question and its answer")
        earlier += [
            Message(role, parse_text(own, "the history")) for role, own in zip(("user", "assistant"), turn, strict=True)
        ]
    return (*earlier, *as_messages(prompt)) if earlier else prompt, response.text


def _turns(conversation: Any, columns: dict[str, Any]) -> Found:
    """A message with `weight` 0 is read and not learned."""
    if is_transcript(conversation):
        messages, skipped = parse_transcript(conversation), []
    elif isinstance(conversation, list) or str(conversation).lstrip().startswith("["):
        messages = parse_messages(given := parse_list(conversation, "the conversation"))
        skipped = [index for index, message in enumerate(given) if message.get("weight") == 0]
    else:
        found = ", ".join(columns) or "none"
        raise BadRow(f"it has no messages, and no {' or '.join(ANSWER_COLUMNS)} (its other columns: {found})")
    return [
        (parse_prompt(messages[:index]), message.content)
        for index, message in enumerate(messages)
        if index and message.role == "assistant" != messages[index - 1].role and index not in skipped
    ]


def _with_system(prompt: Prompt, system: str) -> Prompt:
    messages = as_messages(prompt)
    return messages if messages[0].role == "system" else (Message("system", system), *messages)

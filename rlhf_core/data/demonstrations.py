"""Reads demonstrations: answers for a model to imitate. A conversation gives one for each of the assistant's turns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlhf_core.data.layouts.columns import EDITED_NAMES
from rlhf_core.data.layouts.conversations import (
    is_transcript,
    parse_answers,
    parse_prompt,
    parse_transcript,
    with_system_message,
)
from rlhf_core.data.layouts.fields import is_blank, parse_list
from rlhf_core.data.layouts.messages import parse_messages
from rlhf_core.data.layouts.prompt_parts import SYSTEM_COLUMNS, TOOL_COLUMNS
from rlhf_core.data.layouts.thumbs import parse_thumb
from rlhf_core.data.logs.records import Trace
from rlhf_core.data.logs.votes import logged_votes
from rlhf_core.data.prompts import PROMPT_COLUMNS, AnsweredPrompt, read_rows
from rlhf_core.data.records import Comparison, Message, Response, as_messages
from rlhf_core.data.rows import BadRow, Reading, as_columns, column_key, parse_text, plain_values, take_column
from rlhf_core.data.settings import PromptSettings
from rlhf_core.data.tools import tool_definitions, with_tools
from rlhf_core.data.votes.identity import merge_repeats

ANSWER_COLUMNS = ("chosen", "output", "response", "completion", "answer")
EDITED_COLUMNS = tuple(EDITED_NAMES.split())
THUMB_COLUMNS = ("thumb", "thumbs", "thumbs_up", "liked", "kto_tag")


def read_demonstrations(settings: PromptSettings) -> Reading[AnsweredPrompt]:
    """Read the demonstrations in a source of conversations, instructions with outputs, or preference pairs."""
    parse_row = partial(_parse_row, names_its_response="response" in settings.columns)
    from_log = partial(_in_a_log, settings)
    by_row = read_rows(settings, parse_row, ("messages", "conversations", *PROMPT_COLUMNS), from_log=from_log)
    demonstrations = [demonstration for row in by_row.records for demonstration in row]
    return Reading(by_row.source, demonstrations, by_row.skipped, by_row.notes)


def _in_a_log(settings: PromptSettings, traces: Sequence[Trace], reading: Reading[Any]) -> list[list[AnsweredPrompt]]:
    """Return a log's corrections, and the replies that are rated good and that nobody has corrected."""
    votes = merge_repeats(logged_votes(traces, settings, reading))
    corrected = {(trace.prompt, trace.reply) for trace in traces if any(one.is_correction for one in trace.feedback)}
    answers = {}
    for comparison in votes:
        for answer in winners([comparison]):
            if (answer.prompt, answer.response) not in corrected:
                answers[answer.prompt, answer.response] = [replace(answer, extra=comparison.extra)]
    return list(answers.values())


def winners(comparisons: Iterable[Comparison]) -> list[AnsweredPrompt]:
    """Return each comparison's best answer as a demonstration, without repeats.

    A shared first place gives none. A lone answer counts if it is rated good.
    """
    demonstrations = {}
    for comparison in comparisons:
        best = _best_response(comparison)
        if best is not None and best.text.strip():
            demonstrations[comparison.prompt, best] = AnsweredPrompt(comparison.prompt_of(best), response=best.text)
    return list(demonstrations.values())


def _best_response(comparison: Comparison) -> Response | None:
    """Return the response whose share of votes is furthest above one half, summed over its pairs, if only one is."""
    if comparison.share_good is not None:
        return comparison.responses[0] if comparison.share_good > 0.5 else None
    leads = comparison.leads()
    largest = max(leads)
    if leads.count(largest) > 1:
        return None
    return comparison.responses[leads.index(largest)]


def _parse_row(row: object, prompt_names: tuple[str, ...], *, names_its_response: bool) -> list[AnsweredPrompt]:
    """Return a row's demonstrations, each with the row's system message, its tools and its unused columns."""
    columns = {prompt_names[0]: row} if isinstance(row, list) else dict(as_columns(row))
    if names_its_response:
        columns["chosen"] = columns.pop("response")  # which comes before any other answer
    else:
        _choose_the_answer_to_learn(columns)
    demonstrations = _take_demonstrations(columns, prompt_names)
    system = parse_text(take_column(columns, *SYSTEM_COLUMNS) or "", "the system message")
    tools = tool_definitions(take_column(dict(columns), *TOOL_COLUMNS))
    kept = []
    for demonstration in demonstrations:
        if demonstration.response.strip():
            prompt = with_system_message(demonstration.prompt, system) if system else demonstration.prompt
            kept.append(replace(demonstration, prompt=with_tools(prompt, tools), extra=plain_values(columns)))
    if not kept:
        raise BadRow("it has no answer to learn")
    return kept


def _choose_the_answer_to_learn(columns: dict[str, Any]) -> None:
    """Make a row's corrected answer its `chosen` one. Raise `BadRow` for an answer that is uncorrected or rated bad."""
    edited = take_column(dict(columns), *EDITED_COLUMNS)
    if not is_blank(edited) and not isinstance(edited, bool):
        columns["chosen"] = take_column(columns, *EDITED_COLUMNS)
        return
    label = columns.get("label")
    thumb = label if isinstance(label, bool) else take_column(dict(columns), *THUMB_COLUMNS)
    good = parse_thumb(thumb)
    if good is False:
        raise BadRow("its answer is rated bad")
    has_edits = not isinstance(edited, bool) and any(column_key(name) in EDITED_COLUMNS for name in columns)
    if has_edits and not good:
        raise BadRow("its answer was not edited")


def _take_demonstrations(columns: dict[str, Any], prompt_names: tuple[str, ...]) -> list[AnsweredPrompt]:
    """Return the demonstrations in a row, removing from `columns` those that hold them."""
    asked = take_column(columns, *prompt_names)
    # Beside a whole conversation, a column such as `answer` is only its final result.
    answer = None if _ends_with_answer(asked) else take_column(columns, *ANSWER_COLUMNS)
    instances = take_column(columns, "instances")
    if instances is not None:  # self-instruct: several inputs and outputs for one instruction
        instances = [dict(as_columns(instance)) for instance in parse_list(instances, "`instances`")]
        return [_from_instruction(asked, take_column(instance, *ANSWER_COLUMNS), instance) for instance in instances]
    if answer is not None:
        return [_from_instruction(asked, answer, columns)]
    return _from_conversation(asked, columns)


def _ends_with_answer(asked: Any) -> bool:
    if not isinstance(asked, list) or not asked:
        return False
    return parse_messages(asked)[-1].role == "assistant"


def _from_instruction(asked: Any, answer: Any, columns: dict[str, Any]) -> AnsweredPrompt:
    """Return an instruction and its answer. Any `input`, `context` or `history` is taken from `columns` and joined."""
    for name in ("input", "context"):
        text = parse_text(take_column(columns, name) or "", f"the {name}").strip()
        if text and is_blank(asked):
            asked = text
        elif text:
            asked = f"{parse_text(asked, 'the instruction')}\n\n{text}"
    if asked is None and isinstance(answer, str) and not is_transcript(answer):
        raise BadRow(f"it has no prompt (its other columns: {', '.join(columns) or 'none'}); name it with `column`")
    row_prompt = None if asked is None else parse_prompt(asked)
    prompt, (response,) = parse_answers(row_prompt, [answer])
    history = _parse_history(take_column(columns, "history") or [])
    if history:
        prompt = (*history, *as_messages(prompt))
    return AnsweredPrompt(prompt, response=response.text)


def _parse_history(history: Any) -> list[Message]:
    messages = []
    for turn in parse_list(history, "`history`"):
        if not (isinstance(turn, list) and len(turn) == 2):
            raise BadRow("each entry of `history` must be a question and its answer")
        question, answer = turn
        messages.append(Message("user", parse_text(question, "the history")))
        messages.append(Message("assistant", parse_text(answer, "the history")))
    return messages


def _from_conversation(conversation: Any, columns: dict[str, Any]) -> list[AnsweredPrompt]:
    """Return a demonstration for each of the assistant's turns. One that is masked is read and not learned."""
    unlearned: list[int] = []
    if is_transcript(conversation):
        messages = parse_transcript(conversation)
    elif isinstance(conversation, list) or str(conversation).lstrip().startswith("["):
        message_dicts = parse_list(conversation, "the conversation")
        messages = parse_messages(message_dicts)
        unlearned = [index for index, message in enumerate(message_dicts) if _is_masked(message)]
    else:
        listed = ", ".join(columns) or "none"
        raise BadRow(f"it has no messages, and no {' or '.join(ANSWER_COLUMNS)} (its other columns: {listed})")
    demonstrations = []
    for index in range(1, len(messages)):
        is_reply = messages[index].role == "assistant" and messages[index - 1].role != "assistant"
        if is_reply and index not in unlearned:
            demonstrations.append(AnsweredPrompt(parse_prompt(messages[:index]), response=messages[index].content))
    return demonstrations


def _is_masked(message: dict[str, Any]) -> bool:
    """Whether a message has 0 or false in one of the fields by which data sets keep a turn out of the loss."""
    return any(
        message.get(name) == 0 for name in ("weight", "loss_mask", "step_loss_mask", "loss", "train", "training")
    )

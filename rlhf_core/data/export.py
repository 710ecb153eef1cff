"""Writes comparisons for other tools: TRL, Label Studio and spreadsheets."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

from rlhf_core.data.formats.tables import OTHER_COLUMNS, QUOTED_CELLS
from rlhf_core.data.records import (
    ADDED_ROLE,
    Comparison,
    Message,
    Prompt,
    Response,
    Row,
    Vote,
    as_dicts,
    as_json,
    as_messages,
)
from rlhf_core.data.tools import as_chat
from rlhf_core.runtime.atomic import atomic_path
from rlhf_core.runtime.hashing import digest

Format = Literal["trl", "label-studio", "csv", "ratings"]
BY_SUFFIX: dict[str, Format] = {".jsonl": "trl", ".json": "label-studio", ".csv": "csv"}
# The columns of a table of votes: those that every row fills, then those that may be empty.
PAIR_COLUMNS = ("prompt", "response_a", "response_b", "winner")
DETAIL_COLUMNS = ("model_a", "model_b", "annotator", "voter_kind", "strength", "criterion", "reason")
_WINNER_BY_POINT = {1: "a", 0: "b", 0.5: "tie"}
# The start of a cell that a spreadsheet would calculate, including the full-width forms of = + - and @.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


@dataclass(frozen=True)
class Exported:
    """How many rows an export wrote."""

    rows: int
    left_out: int = 0  # pairs with no majority, which TRL's format cannot hold


@dataclass(frozen=True)
class VoteRow:
    """One vote on one pair of answers, as a row of a table."""

    cells: Row  # by the names in PAIR_COLUMNS and DETAIL_COLUMNS, in that order
    extra: Row  # the other columns of the row that the vote was read from
    confidence: float | None = None


def export_comparisons(comparisons: Sequence[Comparison], path: Path, form: Format) -> Exported:
    """Write comparisons to a file in one of the export formats."""
    writers = {"trl": _write_trl, "label-studio": _write_label_studio, "csv": _write_csv, "ratings": _write_ratings}
    # Without a byte order mark, Excel reads a CSV file in the system's own encoding.
    encoding = "utf-8-sig" if form == "csv" else "utf-8"
    with atomic_path(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
        return writers[form](comparisons, file)


def _answer(response: Response, *, as_turns: bool) -> str | list[dict[str, str]]:
    """Return a response as its text or, for a chat, as its messages."""
    if as_turns:
        return as_dicts(_turns(response))
    return response.text


def _turns(response: Response) -> tuple[Message, ...]:
    """Other tools know no role for what an environment added to the prompt, so that is the user's."""
    lead_up = (Message("user", one.content) if one.role == ADDED_ROLE else one for one in response.lead_up)
    return (*lead_up, Message("assistant", response.text))


def _write_trl(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """Write a JSON line with `prompt`, `chosen` and `rejected` for each pair that has a majority."""
    # One chat makes every row a chat, since a column has one type.
    as_turns = any(not isinstance(one.prompt_of(response), str) for one in comparisons for response in one.responses)
    written = 0
    left_out = 0
    for comparison in comparisons:
        for pair in comparison.pairs():
            if pair.share == 0.5:
                left_out += 1
                continue
            chosen = pair.first if pair.share > 0.5 else pair.second
            rejected = pair.second if pair.share > 0.5 else pair.first
            answers = {"chosen": comparison.responses[chosen], "rejected": comparison.responses[rejected]}
            row = _trl_row(comparison.prompt, answers, as_turns=as_turns)
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
            written += 1
    return Exported(written, left_out)


def _write_ratings(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """Write a JSON line with `prompt`, `completion` and `label` for each rating, which is what TRL's KTO reads."""
    ratings = [comparison for comparison in comparisons if comparison.share_good is not None]
    as_turns = any(not isinstance(rating.prompt, str) for rating in ratings)
    for rating in ratings:
        row = _trl_row(rating.prompt, {"completion": rating.responses[0]}, as_turns=as_turns)
        file.writelines(json.dumps(row | {"label": vote.good}, ensure_ascii=False) + "\n" for vote in rating.votes)
    return Exported(sum(len(rating.votes) for rating in ratings))


def _trl_row(prompt: Prompt, answers: dict[str, Response], *, as_turns: bool) -> dict[str, Any]:
    """Return a prompt and its answers, by their columns' names: as texts, or as messages with any `tools`."""
    if not as_turns:
        return {"prompt": prompt} | {name: response.text for name, response in answers.items()}
    chat = as_chat(prompt)
    row = {"prompt": chat.messages}
    for name, response in answers.items():
        whole = as_chat((*as_messages(prompt), *_turns(response)))
        row[name] = whole.messages[len(chat.messages) :]
    return row | {"tools": chat.tools} if chat.tools else row


def _write_label_studio(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """Write a task for each pair, to be labelled afresh: it shows no vote and no model's name."""
    tasks = []
    for comparison in comparisons:
        prompt = comparison.prompt
        shown_prompt = prompt if isinstance(prompt, str) else _transcript(prompt).rstrip()
        texts = [response.whole_text for response in comparison.responses]
        for pair in comparison.pairs():
            # Sorted by hash, because a file of chosen and rejected would always put the winner on the left.
            left, right = sorted((texts[pair.first], texts[pair.second]), key=digest)
            data = {"prompt": as_json(prompt), "prompt_text": shown_prompt, "answer1": left, "answer2": right}
            tasks.append({"data": data})
    json.dump(tasks, file, ensure_ascii=False, indent=1)
    return Exported(len(tasks))


def _transcript(messages: Sequence[Message]) -> str:
    return "\n\n".join(f"{message.role.capitalize()}: {message.content}" for message in messages)


def _write_csv(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """Write a row for each vote on each pair. Text that a spreadsheet would calculate gets a leading quote."""
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    has_soft_votes = any(vote.confidence for comparison in comparisons for vote in comparison.votes)
    soft_columns = ["winner_confidence"] if has_soft_votes else []
    writer.writerow([*PAIR_COLUMNS, *DETAIL_COLUMNS, *soft_columns, OTHER_COLUMNS, QUOTED_CELLS])
    written = 0
    for row in vote_rows(comparisons):
        cells = {name: _csv_cell(value) for name, value in row.cells.items()}
        cells |= dict.fromkeys(soft_columns, row.confidence)
        quoted_names = [name for name, cell in cells.items() if isinstance(cell, str) and _FORMULA.match(cell)]
        for name in quoted_names:
            cells[name] = f"'{cells[name]}"
        writer.writerow([*cells.values(), _csv_cell(row.extra or None), " ".join(quoted_names)])
        written += 1
    return Exported(written)


def _csv_cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def vote_rows(comparisons: Iterable[Comparison]) -> Iterator[VoteRow]:
    """Yield a row for each vote on each pair of answers. A ranking of three answers gives three rows."""
    for comparison in comparisons:
        as_turns = any(response.lead_up for response in comparison.responses)
        answers = [_answer(response, as_turns=as_turns) for response in comparison.responses]
        for vote in comparison.votes:
            for first, second, point in vote.points():
                swapped = _comes_before(second, first, vote, answers)
                left = second if swapped else first
                right = first if swapped else second
                cells = {
                    "prompt": as_json(comparison.prompt),
                    "response_a": answers[left],
                    "response_b": answers[right],
                    "winner": _WINNER_BY_POINT[1 - point if swapped else point],
                    "model_a": comparison.responses[left].model,
                    "model_b": comparison.responses[right].model,
                    "annotator": vote.voter,
                    "voter_kind": vote.voter_kind,
                    "strength": vote.strength,
                    "criterion": vote.criterion,
                    "reason": vote.reason,
                }
                yield VoteRow(cells, {**comparison.extra, **(vote.extra or {})}, vote.confidence)


def _comes_before(one: int, other: int, vote: Vote, answers: Sequence[object]) -> bool:
    """Return whether answer `one` is to be listed before answer `other`: as the voter saw them, if that is known."""
    if vote.shown:
        return vote.shown.index(one) < vote.shown.index(other)
    # Any order will do but the stored one, in which the winner may always be first.
    return digest(answers[one]) < digest(answers[other])

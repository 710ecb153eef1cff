"""Comparisons for other tools: TRL, Label Studio and spreadsheets."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TextIO

from rlhf_core.atomic import atomic_path
from rlhf_core.data.records import Comparison, Message, Response, as_dicts, as_json, as_messages
from rlhf_core.data.tables import OTHER_COLUMNS, QUOTED
from rlhf_core.hashing import digest

Format = Literal["trl", "label-studio", "csv"]
BY_SUFFIX: dict[str, Format] = {".jsonl": "trl", ".json": "label-studio", ".csv": "csv"}
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00-\x1f]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_COLUMNS = "prompt response_a response_b winner model_a model_b annotator voter_kind strength criterion reason".split()


@dataclass(frozen=True)
class Exported:
    rows: int
    left_out: int = 0  # pairs with no majority, which TRL's format cannot hold


def export_comparisons(comparisons: Sequence[Comparison], path: Path, form: Format) -> Exported:
    write = {"trl": _trl, "label-studio": _label_studio, "csv": _csv}[form]
    # Without the mark, Excel reads a CSV file in the system's own encoding.
    encoding = "utf-8-sig" if form == "csv" else "utf-8"
    with atomic_path(path) as draft, draft.open("w", encoding=encoding, newline="") as file:
        return write(comparisons, file)


def _turns(response: Response) -> list[dict[str, str]]:
    return as_dicts((*response.lead_up, Message("assistant", response.text)))


def _trl(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """The majority on each pair. One chat makes every row a chat, since a column has one type."""
    chat, rows, left_out = any(not isinstance(c.prompt, str) for c in comparisons), 0, 0
    for comparison in comparisons:
        for pair in comparison.pairs():
            if pair.share == 0.5:
                left_out += 1
                continue
            order = (pair.first, pair.second) if pair.share > 0.5 else (pair.second, pair.first)
            chosen, rejected = (_turns(r) if chat else r.text for r in (comparison.responses[i] for i in order))
            prompt = as_dicts(comparison.prompt) if chat else comparison.prompt
            file.write(
                json.dumps({"prompt": prompt, "chosen": chosen, "rejected": rejected}, ensure_ascii=False) + "\n"
            )
            rows += 1
    return Exported(rows, left_out)


def _label_studio(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """A task for each pair, to be labelled afresh: it shows no vote and no model's name."""

    def spelled(messages: Sequence[Message]) -> str:
        return "".join(f"{message.role.capitalize()}: {message.content}\n\n" for message in messages)

    tasks = []
    for c in comparisons:
        prompt = c.prompt if isinstance(c.prompt, str) else spelled(as_messages(c.prompt)).rstrip()
        texts = [spelled(r.lead_up) + "Assistant: " * bool(r.lead_up) + r.text for r in c.responses]
        for pair in c.pairs():
            # Sorted, because a file of chosen and rejected would always put the winner on the left.
            left, right = sorted((texts[pair.first], texts[pair.second]), key=digest)
            tasks.append(
                {"data": {"prompt": as_json(c.prompt), "prompt_text": prompt, "answer1": left, "answer2": right}}
            )
    json.dump(tasks, file, ensure_ascii=False, indent=1)
    return Exported(len(tasks))


def _csv(comparisons: Sequence[Comparison], file: TextIO) -> Exported:
    """A row for each vote on each pair. Text that a spreadsheet would calculate gets a leading quote."""
    writer, rows = csv.writer(file, quoting=csv.QUOTE_ALL), 0
    writer.writerow([*_COLUMNS, OTHER_COLUMNS, QUOTED])
    for values in _vote_rows(comparisons):
        cells = [json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value for value in values]
        risky = [index for index, cell in enumerate(cells) if isinstance(cell, str) and _FORMULA.match(cell)]
        cells = [f"'{cell}" if index in risky else cell for index, cell in enumerate(cells)]
        writer.writerow([*cells, " ".join(_COLUMNS[index] for index in risky)])
        rows += 1
    return Exported(rows)


def _vote_rows(comparisons: Sequence[Comparison]) -> Iterator[list[Any]]:
    for c in comparisons:
        answers = [_turns(r) if any(r.lead_up for r in c.responses) else r.text for r in c.responses]
        for vote in c.votes:
            for i, j, point in vote.points():
                # Where no order is known, any will do but the stored one, in which the winner may always be first.
                if vote.shown.index(j) < vote.shown.index(i) if vote.shown else digest(answers[j]) < digest(answers[i]):
                    i, j, point = j, i, 1 - point
                sides = [answers[i], answers[j], {1: "a", 0: "b", 0.5: "tie"}[point]]
                voter = [vote.voter, vote.voter_kind, vote.strength, vote.criterion, vote.reason]
                extra = {**c.extra, **(vote.extra or {})} or None
                yield [as_json(c.prompt), *sides, c.responses[i].model, c.responses[j].model, *voter, extra]

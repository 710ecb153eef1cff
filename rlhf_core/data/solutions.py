"""Worked answers in which each step is labelled right or wrong."""

from dataclasses import dataclass

from rlhf_core.data.conversations import parse_text
from rlhf_core.data.layouts.fields import parse_list
from rlhf_core.data.prompts import parse_prompt_row, read_rows
from rlhf_core.data.records import PromptRow
from rlhf_core.data.rows import BadRow, Reading, as_columns, take_column
from rlhf_core.data.settings import PromptSettings

_LABELS = dict.fromkeys(("true", "1", "1.0", "+"), True) | dict.fromkeys(
    ("false", "0", "0.0", "-1", "-1.0", "-"), False
)


@dataclass(frozen=True, kw_only=True)
class Solution(PromptRow):
    steps: tuple[str, ...]
    labels: tuple[bool, ...]


def read_solutions(settings: PromptSettings) -> Reading[Solution]:
    return read_rows(settings, _parse)


def _parse(row: object, names: tuple[str, ...]) -> Solution:
    columns = dict(as_columns(row))
    steps = parse_list(take_column(columns, "steps", "completions"), "`steps`")
    labels = [str(label).strip().lower() for label in parse_list(take_column(columns, "labels"), "`labels`")]
    if not steps or len(steps) != len(labels):
        raise BadRow(f"it has {len(steps)} step(s) and {len(labels)} label(s)")
    if unknown := [label for label in labels if label not in _LABELS]:
        raise BadRow(f"the label {unknown[0][:20]!r} is neither true nor false")
    if -1.0 in (numbers := [float(label) for label in labels if label[-1].isdigit()]) and 0.0 in numbers:
        raise BadRow("its labels have both 0 and -1; write each as true or false")
    asked, texts = parse_prompt_row(columns, names), tuple(parse_text(step, "a step") for step in steps)
    return Solution(asked.prompt, asked.extra, steps=texts, labels=tuple(_LABELS[label] for label in labels))

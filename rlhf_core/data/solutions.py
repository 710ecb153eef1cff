"""Reads worked answers in which each step is labelled right or wrong, for training a process reward model."""

from dataclasses import dataclass

from rlhf_core.data.layouts.fields import parse_list
from rlhf_core.data.prompts import parse_prompt_row, read_rows
from rlhf_core.data.records import PromptRow
from rlhf_core.data.rows import BadRow, Reading, as_columns, parse_text, take_column
from rlhf_core.data.settings import PromptSettings

_RIGHT = ("true", "1", "1.0", "+")
_WRONG = ("false", "0", "0.0", "-1", "-1.0", "-")


@dataclass(frozen=True, kw_only=True)
class Solution(PromptRow):
    """A prompt with the steps of an answer to it, and for each step whether it is right."""

    steps: tuple[str, ...]
    labels: tuple[bool, ...]


def read_solutions(settings: PromptSettings) -> Reading[Solution]:
    """Read a source in which each row has a prompt, a list of `steps` and as many `labels`."""
    return read_rows(settings, _parse_row)


def _parse_row(row: object, prompt_names: tuple[str, ...]) -> Solution:
    columns = dict(as_columns(row))
    steps = parse_list(take_column(columns, "steps", "completions"), "`steps`")
    labels = parse_list(take_column(columns, "labels"), "`labels`")
    if not steps or len(steps) != len(labels):
        raise BadRow(f"it has {len(steps)} step(s) and {len(labels)} label(s)")
    is_right = _parse_labels(labels)
    prompt_row = parse_prompt_row(columns, prompt_names)
    texts = tuple(parse_text(step, "a step") for step in steps)
    return Solution(prompt_row.prompt, prompt_row.extra, steps=texts, labels=is_right)


def _parse_labels(values: list[object]) -> tuple[bool, ...]:
    labels = [str(value).strip().lower() for value in values]
    for label in labels:
        if label not in _RIGHT and label not in _WRONG:
            raise BadRow(f"the label {label[:20]!r} is neither true nor false")
    # On a scale of -1, 0 and 1, zero is neutral and not wrong.
    numbers = {float(label) for label in labels if label[-1].isdigit()}
    if -1 in numbers and 0 in numbers:
        raise BadRow("its labels have both 0 and -1; write each as true or false")
    return tuple(label in _RIGHT for label in labels)

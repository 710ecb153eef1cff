"""A match's win rate on parts of its prompts: by their columns, length, language and number of turns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import chardet

from rlhf_core.data.records import as_messages, prompt_text
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.evaluation.pairing import Shares
from rlhf_core.evaluation.rewards.slices import ID_COLUMN, Value, can_name_a_slice, slice_names
from rlhf_core.evaluation.statistics.intervals import Estimate, estimate_rate
from rlhf_core.evaluation.statistics.sign_test import sign_test

FEWEST_PROMPTS = 5  # in a slice that is shown
FALSE_ALARMS = 0.05  # the chance that any slice is called worse, when none is
LENGTH, LANGUAGE, TURNS = "characters in the prompt", "language (guessed)", "user's turns"


@dataclass(frozen=True)
class MatchSlice:
    """The prompts that have one value in one column."""

    column: str
    value: str
    win_rate: Estimate
    is_worse: bool  # it loses there by more than luck would explain, given how many slices there are

    def __str__(self) -> str:
        return f"where {self.column} is {self.value}, it wins {self.win_rate} of {self.win_rate.count:,} prompts"


def slice_match(prompts: Sequence[SplitPrompt], won: Shares) -> list[MatchSlice]:
    """Break a match down by every column that divides its prompts into groups."""
    judged = [(row, share) for row, share in zip(prompts, won, strict=True) if share is not None]
    groups = _groups([row for row, _ in judged])
    slices = []
    for (column, value), members in groups.items():
        shares = [judged[index][1] for index in members]
        families = [judged[index][0].family for index in members]
        p_value_of_losing = sign_test([1 - share for share in shares], families).p_value
        is_worse = p_value_of_losing <= FALSE_ALARMS / len(groups)
        slices.append(MatchSlice(column, value, estimate_rate(shares, families), is_worse))
    return slices


def _groups(prompts: Sequence[SplitPrompt]) -> dict[tuple[str, str], list[int]]:
    """The indices of the prompts in each slice that is neither tiny nor the whole, by its column and value."""
    values_by_column: defaultdict[str, dict[int, Value]] = defaultdict(dict)
    for index, row in enumerate(prompts):
        for column, value in _columns_of(row):
            values_by_column[column][index] = value
    groups: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for column, values in values_by_column.items():
        for name, index in sorted(zip(slice_names(list(values.values())), values, strict=True)):
            groups[column, name].append(index)
    return {key: members for key, members in groups.items() if FEWEST_PROMPTS <= len(members) < len(prompts)}


def _columns_of(row: SplitPrompt) -> Iterator[tuple[str, Value]]:
    messages = as_messages(row.prompt)
    yield LENGTH, sum(len(message.content) for message in messages if message.role != "system")
    yield LANGUAGE, chardet.detect(prompt_text(row.prompt).encode(errors="replace"))["language"] or "unknown"
    yield TURNS, sum(message.role == "user" for message in messages)
    for column, value in row.extra.items():
        if can_name_a_slice(value) and not ID_COLUMN.search(column):
            yield column, str(value).lower() if isinstance(value, bool) else value

"""Comparisons from chosen/rejected files."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from os.path import commonprefix
from pathlib import Path

from rlhf_core.data.prompts import is_transcript, parse_messages, parse_prompt, parse_text
from rlhf_core.data.records import Comparison, Prompt, Response, Vote, as_dicts
from rlhf_core.data.rows import BadRow, Reading, as_columns, file_rows, parse_rows, plain_values, take_column
from rlhf_core.hashing import digest

_REPLY = "\n\nAssistant:"


def read_preferences(path: Path) -> Reading[Comparison]:
    return parse_rows(str(path), file_rows(path), parse_pair)


def parse_pair(row: object) -> Comparison:
    columns = as_columns(row)
    found = ", ".join(columns)
    chosen, rejected = take_column(columns, "chosen"), take_column(columns, "rejected")
    if chosen is None or rejected is None:
        raise BadRow(f"it needs a chosen and a rejected answer (its columns: {found})")
    given = take_column(columns, "prompt")
    if isinstance(chosen, list) or isinstance(rejected, list):
        prompt, texts = _from_messages(given, chosen, rejected)
    elif is_transcript(chosen) and is_transcript(rejected):
        prompt, texts = _from_transcripts(chosen, rejected)
    elif given is None:
        raise BadRow(f"it has no prompt, and its answers are not whole conversations (its columns: {found})")
    else:
        prompt, texts = parse_prompt(given), [parse_text(chosen, "chosen"), parse_text(rejected, "rejected")]
    if texts[0] == texts[1]:
        raise BadRow("chosen and rejected are identical")
    return Comparison(prompt, tuple(map(Response, texts)), (Vote((0, 1)),), plain_values(columns))


def _from_messages(given: object, chosen: object, rejected: object) -> tuple[Prompt, list[str]]:
    sides = parse_messages(chosen), parse_messages(rejected)
    if not all(side and side[-1].role == "assistant" for side in sides):
        raise BadRow("chosen and rejected must each end with the assistant's message")
    context = sides[0][:-1]
    if context != sides[1][:-1]:
        raise BadRow("chosen and rejected differ before their last message")
    if not context and given is None:
        raise BadRow("it has no prompt")
    if context and isinstance(given, list):
        # The answers either repeat the prompt's messages or carry on from them.
        opening = parse_messages(given)
        context = context if context[: len(opening)] == opening else opening + context
    return parse_prompt(as_dicts(context) if context else given), [side[-1].content for side in sides]


def _from_transcripts(chosen: str, rejected: str) -> tuple[Prompt, list[str]]:
    # A reply may itself contain the marker, so the split is at the last one that the two share.
    start = commonprefix([chosen, rejected]).rfind(_REPLY)  # noqa: RUF071 (text, not paths)
    if start < 0:
        raise BadRow("the two transcripts differ before the first reply")
    start += len(_REPLY)
    texts = [parse_text(text[start:], "a reply").removeprefix(" ") for text in (chosen, rejected)]
    return parse_prompt(chosen[:start]), texts


def merge(parts: Iterable[Sequence[Comparison]]) -> list[Comparison]:
    """The union of several sets. A row repeated within one is kept; a row read again in another counts once."""
    merged: list[Comparison] = []
    kept: Counter[str] = Counter()
    for part in parts:
        seen: Counter[str] = Counter()
        for comparison in part:
            key = digest(repr((comparison.prompt, comparison.responses, comparison.votes)))
            seen[key] += 1
            if seen[key] > kept[key]:
                kept[key] += 1
                merged.append(comparison)
    return merged


@dataclass(frozen=True)
class PreferenceCounts:
    comparisons: int
    votes: int
    pairs: int
    ties: int
    longer_wins: float | None


def count_preferences(comparisons: Sequence[Comparison]) -> PreferenceCounts:
    votes = pairs = ties = longer = 0
    for comparison in comparisons:
        lengths = [len(text) for text in comparison.texts]
        for vote in comparison.votes:
            votes += 1
            for i, j in combinations(range(len(lengths)), 2):
                lead = vote.ranks[j] - vote.ranks[i]
                ties += lead == 0
                pairs += lead != 0
                longer += lead * (lengths[i] - lengths[j]) > 0
    return PreferenceCounts(len(comparisons), votes, pairs, ties, longer / pairs if pairs else None)

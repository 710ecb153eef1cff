"""Prompts that are too alike to be on different sides of a split."""

import json
import re
import unicodedata
from collections.abc import Sequence

from rlhf_core.data.near_duplicates import near_duplicates
from rlhf_core.data.records import Prompt, PromptRow, as_messages
from rlhf_core.errors import InputError

# Scripts that put no space between words: Thai and Lao, Tibetan, Myanmar, Khmer, kana, and Han with its extensions.
_UNSPACED = "\u0e00-\u0eff\u0f00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af"
# Combining marks, which `\w` leaves out although they are part of a word, as the vowels of Indic scripts are.
_MARKS = "".join(chr(code) for code in range(0x300, 0xE00) if unicodedata.category(chr(code)).startswith("M"))
_PUNCTUATION = ".,!?;:'\"\u2018\u2019\u201c\u201d\u00bf\u00a1\u3001\u3002\u300c\u300d\u060c\u061f\u0964"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]+|[{_MARKS}])+|[^\w\s{_PUNCTUATION}]")


def words_of(text: str) -> list[str]:
    """Without case or punctuation. In a script without spaces, each character is a word."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def normalised_turns(prompt: Prompt) -> tuple[str, ...]:
    """Each turn as its words between single spaces. The system message, which many prompts share, is left out."""
    return tuple(" ".join(words_of(message.content)) for message in as_messages(prompt) if message.role != "system")


def find_families(rows: Sequence[PromptRow], similarity: float = 0.8, by: str | None = None) -> list[list[int]]:
    """Groups of row indices: equal or near-duplicate prompts, turns of one conversation, equal values of `by`."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(len(rows)))
    first: dict[tuple[str, ...], int] = {}
    for index, row in enumerate(rows):
        groups.merge(index, first.setdefault(normalised_turns(row.prompt), index))
    for turns, index in first.items():
        for length in range(1, len(turns)):
            groups.merge(index, first.get(turns[:length], index))
    if similarity < 1:
        indices = list(first.values())
        for one, other in near_duplicates([" ".join(turns).split() for turns in first], similarity):
            groups.merge(indices[one], indices[other])
    if by is not None:
        if not any(by in row.extra for row in rows):
            raise InputError(f"`split.by` names the column '{by}', which no row has.")
        values: dict[str, int] = {}
        for index, row in enumerate(rows):
            if by in row.extra:
                groups.merge(index, values.setdefault(json.dumps(row.extra[by]), index))
    return sorted(sorted(group) for group in groups.subsets())


def family_of_each(rows: Sequence[PromptRow]) -> list[int]:
    labels = {index: number for number, family in enumerate(find_families(rows)) for index in family}
    return [labels[index] for index in range(len(rows))]

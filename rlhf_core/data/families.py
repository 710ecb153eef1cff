"""Prompts that are too alike to be on different sides of a split."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence

from rlhf_core.data.records import Prompt, PromptRow, as_messages
from rlhf_core.errors import InputError

_PERMUTATIONS = 64


def normalised_turns(prompt: Prompt) -> tuple[str, ...]:
    """Without case, spacing, closing punctuation or the system message, which many prompts share."""
    return tuple(
        " ".join(re.findall(r"\w+|[^\w\s.,!?;:'\"]", unicodedata.normalize("NFKC", message.content).casefold()))
        for message in as_messages(prompt)
        if message.role != "system"
    )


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
        for index, other in _near_duplicates({index: turns for turns, index in first.items()}, similarity):
            groups.merge(index, other)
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


def _near_duplicates(prompts: dict[int, tuple[str, ...]], similarity: float) -> Iterator[tuple[int, int]]:
    """MinHash proposes; the exact Jaccard overlap of word pairs decides."""
    from datasketch import MinHash, MinHashLSH

    shingles = {index: _shingles(turns) for index, turns in prompts.items()}
    seen = MinHashLSH(threshold=similarity - 0.1, num_perm=_PERMUTATIONS, weights=(0.2, 0.8))
    sketches = MinHash.generator(shingles.values(), num_perm=_PERMUTATIONS)
    for (index, own), sketch in zip(shingles.items(), sketches, strict=True):
        for other in seen.query(sketch):
            if len(own & shingles[other]) >= similarity * len(own | shingles[other]):
                yield index, other
        seen.insert(index, sketch)


def _shingles(turns: tuple[str, ...]) -> set[bytes]:
    words = " ".join(turns).split()
    return {" ".join(words[start : start + 2]).encode() for start in range(max(1, len(words) - 1))}

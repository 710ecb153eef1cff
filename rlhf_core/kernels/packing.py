"""Sequences end to end, with the start that one shares with the one before it held only once.

Answers to one prompt are neighbours, so the prompt passes through the layers once for all of them. So does a system
message that every prompt starts with.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rlhf_core.models.encoding import Tokens

SHORTEST_SHARED = 4
KEYS_ALONE = 1 / 16  # about what a shared token still costs, for its keys and values are copied


@dataclass(frozen=True)
class Pack:
    tokens: list[int]
    positions: list[int]
    lengths: list[int]  # of each whole sequence
    shared: list[int]  # how many of its first tokens are those of the sequence before
    places: np.ndarray  # for every token of every sequence, its index in `tokens`


def shared_start(before: Tokens, sequence: Tokens) -> int:
    """The last token is never shared, so that every sequence has some of its own."""
    most = min(len(before), len(sequence) - 1)
    count = next((index for index in range(most) if before[index] != sequence[index]), most)
    return count if count >= SHORTEST_SHARED else 0


def pack(sequences: Sequence[Tokens], *, share: bool) -> Pack:
    shared = [shared_start(*pair) if share else 0 for pair in pairwise([(), *sequences])]
    tokens: list[int] = []
    positions: list[int] = []
    places = [np.zeros(0, np.int64)]
    for sequence, count in zip(sequences, shared, strict=True):
        places.append(np.concatenate([places[-1][:count], len(tokens) + np.arange(len(sequence) - count)]))
        tokens += sequence[count:]
        positions += range(count, len(sequence))
    return Pack(tokens, positions, list(map(len, sequences)), shared, np.concatenate(places))


@dataclass(frozen=True)
class Cost:
    """In tokens, of some sequences that go through the layers together."""

    alone: float
    following: float  # in the same pass as the ones before


def costs(items: Sequence[Sequence[Tokens]], *, share: bool) -> list[Cost]:
    found, before = [], tuple[int, ...]()
    for item in items:
        saved = [(1 - KEYS_ALONE) * shared_start(*pair) if share else 0 for pair in pairwise([before, *item])]
        alone, before = sum(map(len, item)) - sum(saved[1:]), item[-1]
        found.append(Cost(alone, alone - saved[0]))
    return found

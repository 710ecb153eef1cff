"""Packing token sequences end to end, with no padding and with shared prefixes held once.

A sequence may share a prefix with the sequence just before it. Answers to one prompt are neighbours, so the prompt
passes through the layers once for all of them. So does a system message that every prompt starts with.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Tokens = tuple[int, ...]

SHORTEST_SHARED_PREFIX = 4
SHARED_TOKEN_COST = 1 / 16  # of a whole token's: a shared token's keys and values are still copied


@dataclass(frozen=True)
class Pack:
    """Several sequences as one row of tokens."""

    tokens: list[int]
    positions: list[int]  # of each of `tokens`, within its sequence
    lengths: list[int]  # of each whole sequence
    prefix_lengths: list[int]  # how many of each sequence's first tokens are shared with the sequence before
    token_indices: np.ndarray  # for every token of every whole sequence, its index in `tokens`

    @property
    def shares_prefixes(self) -> bool:
        return any(self.prefix_lengths)


def shared_prefix_length(previous: Tokens, sequence: Tokens) -> int:
    """How many of the sequence's first tokens to share with `previous`, or 0 if too few are the same.

    The last token is never shared, so that every sequence has at least one token in the pack.
    """
    limit = min(len(previous), len(sequence) - 1)
    length = 0
    while length < limit and previous[length] == sequence[length]:
        length += 1
    return length if length >= SHORTEST_SHARED_PREFIX else 0


def _prefix_lengths(previous: Tokens, sequences: Sequence[Tokens], *, share: bool) -> list[int]:
    """The length of each sequence's shared prefix. `previous` comes before the first."""
    lengths = []
    for sequence in sequences:
        lengths.append(shared_prefix_length(previous, sequence) if share else 0)
        previous = sequence
    return lengths


def pack(sequences: Sequence[Tokens], *, share: bool) -> Pack:
    """Join the sequences into one row. With `share`, leave out the prefix that each has in common with the last."""
    prefix_lengths = _prefix_lengths((), sequences, share=share)
    tokens: list[int] = []
    positions: list[int] = []
    indices = [np.zeros(0, np.int64)]
    for sequence, prefix_length in zip(sequences, prefix_lengths, strict=True):
        shared_indices = indices[-1][:prefix_length]
        new_indices = len(tokens) + np.arange(len(sequence) - prefix_length)
        indices.append(np.concatenate([shared_indices, new_indices]))
        tokens += sequence[prefix_length:]
        positions += range(prefix_length, len(sequence))
    lengths = [len(sequence) for sequence in sequences]
    return Pack(tokens, positions, lengths, prefix_lengths, np.concatenate(indices))


@dataclass(frozen=True)
class Cost:
    """The work, in tokens, of passing one item through the layers."""

    alone: float  # as the first item of a micro-batch
    following: float  # after the item before it, with which it may share a prefix


def costs(items: Sequence[Sequence[Tokens]], *, share: bool) -> list[Cost]:
    """The cost of each item. An item is some sequences that must stay in one micro-batch, such as a pair."""
    item_costs = []
    previous: Tokens = ()
    for sequences in items:
        prefix_lengths = _prefix_lengths(previous, sequences, share=share)
        savings = [(1 - SHARED_TOKEN_COST) * length for length in prefix_lengths]
        alone = sum(map(len, sequences)) - sum(savings[1:])
        item_costs.append(Cost(alone, following=alone - savings[0]))
        previous = sequences[-1]
    return item_costs

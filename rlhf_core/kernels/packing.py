"""Packing token sequences end to end, with no padding and with shared prefixes held once.

A sequence may share a prefix with the sequence just before it. Answers to one prompt are neighbours, so the prompt
passes through the layers once for all of them. So does a system message that every prompt starts with.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Tokens = tuple[int, ...]

SHORTEST_SHARED_PREFIX = 4
SHARED_TOKEN_COST = 1 / 16  # of a whole token's: a shared token's keys and values are still copied


@dataclass(frozen=True)
class Pack:
    """Several sequences as one row of tokens."""

    tokens: list[int]
    positions: list[int]  # of each of `tokens`, within its sequence
    lengths: list[int]  # of each whole sequence
    prefix_lengths: list[int]  # how many of each sequence's first tokens are shared with what comes before
    # For every token of every whole sequence, its index in `tokens`. Those of an opening that is left out count first.
    token_indices: np.ndarray

    @property
    def own_lengths(self) -> list[int]:
        """How many of `tokens` each sequence adds."""
        return [length - prefix for length, prefix in zip(self.lengths, self.prefix_lengths, strict=True)]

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


def pack(sequences: Sequence[Tokens], *, share: bool, after: Tokens = ()) -> Pack:
    """Join the sequences into one row. With `share`, leave out the prefix that each has in common with the last.

    `after` is an opening of them all that has been read already, and is left out too.
    """
    prefix_lengths = _prefix_lengths(after, sequences, share=share)
    tokens: list[int] = []
    positions: list[int] = []
    indices = [np.arange(len(after))]
    for sequence, prefix_length in zip(sequences, prefix_lengths, strict=True):
        shared_indices = indices[-1][:prefix_length]
        new_indices = len(after) + len(tokens) + np.arange(len(sequence) - prefix_length)
        indices.append(np.concatenate([shared_indices, new_indices]))
        tokens += sequence[prefix_length:]
        positions += range(prefix_length, len(sequence))
    lengths = [len(sequence) for sequence in sequences]
    return Pack(tokens, positions, lengths, prefix_lengths, np.concatenate(indices[1:]))


def pack_unread(sequences: Sequence[Tokens], read: Sequence[int], opening: int) -> Pack:
    """Join what the sequences have after their first `read` tokens.

    What has been read is taken to lie before the pack: the `opening` tokens of them all, and then each one's own.
    """
    tokens: list[int] = []
    positions: list[int] = []
    indices = []
    own_start = opening
    pack_start = opening + sum(length - opening for length in read)
    for sequence, length in zip(sequences, read, strict=True):
        new_indices = pack_start + len(tokens) + np.arange(len(sequence) - length)
        indices += [np.arange(opening), own_start + np.arange(length - opening), new_indices]
        own_start += length - opening
        tokens += sequence[length:]
        positions += range(length, len(sequence))
    return Pack(tokens, positions, [len(sequence) for sequence in sequences], list(read), np.concatenate(indices))


@dataclass(frozen=True)
class Cost:
    """The work, in tokens, of passing one item through the layers."""

    alone: float  # as the first item of a micro-batch
    following: float  # after the item before it, with which it may share a prefix


def costs(items: Sequence[Sequence[Tokens]], *, share: bool, after: Tokens = ()) -> list[Cost]:
    """The cost of each item. An item is some sequences that must stay in one micro-batch, such as a pair.

    `after` is an opening of them all that has been read already.
    """
    item_costs = []
    previous = after
    for sequences in items:
        prefix_lengths = _prefix_lengths(previous, sequences, share=share)
        savings = [(1 - SHARED_TOKEN_COST) * length for length in prefix_lengths]
        alone = sum(map(len, sequences)) - sum(savings[1:])
        item_costs.append(Cost(alone - (1 - SHARED_TOKEN_COST) * len(after), following=alone - savings[0]))
        previous = sequences[-1]
    return item_costs


def to_device(values: Sequence[int] | Sequence[Sequence[int]] | np.ndarray, device: torch.device) -> Tensor:
    """The integers as a tensor on the device."""
    # Through NumPy a long list converts several times as fast, and the copy need not wait for the device.
    return torch.from_numpy(np.array(values, dtype=np.int64)).to(device, non_blocking=True)

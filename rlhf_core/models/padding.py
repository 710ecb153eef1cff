"""Batches of padded sequences, for the models that cannot be packed."""

from collections.abc import Iterator, Sequence

from rlhf_core.kernels.packing import Tokens

# A batch may hold this share of padding, or this many pad tokens if that is more.
MAX_PADDING_SHARE = 0.15
FREE_PADDING_TOKENS = 32


def batches_of_similar_length(sequences: Sequence[Tokens], budget: int) -> Iterator[list[int]]:
    """Group the sequences' indices, shortest first, into batches of at most `budget` tokens with little padding."""
    batch: list[int] = []
    real_tokens = 0
    for index in sorted(range(len(sequences)), key=lambda index: len(sequences[index])):
        length = len(sequences[index])
        padded_size = length * (len(batch) + 1)  # were this sequence to join the batch
        padding = padded_size - real_tokens - length
        too_much_padding = padding > max(FREE_PADDING_TOKENS, MAX_PADDING_SHARE * padded_size)
        if batch and (padded_size > budget or too_much_padding):
            yield batch
            batch = []
            real_tokens = 0
        batch.append(index)
        real_tokens += length
    yield batch


def pad_right(rows: Sequence[Sequence[int]], value: int) -> list[list[int]]:
    width = max(map(len, rows))
    return [[*row, *[value] * (width - len(row))] for row in rows]


def pad_left(rows: Sequence[Sequence[int]], value: int) -> list[list[int]]:
    width = max(map(len, rows))
    return [[*[value] * (width - len(row)), *row] for row in rows]

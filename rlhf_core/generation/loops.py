"""Finding repetition in an answer, from its token ids, so that scripts without spaces work too."""

from collections.abc import Sequence

LOOPING = 0.5  # the share of repeated trigrams above which an answer loops


def ngrams(tokens: Sequence[int], size: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[start : start + size]) for start in range(len(tokens) - size + 1)]


def repetition(response: Sequence[int]) -> float:
    """Return the share of a response's trigrams that repeat an earlier one."""
    trigrams = ngrams(response, 3)
    if not trigrams:
        return 0.0
    return 1 - len(set(trigrams)) / len(trigrams)


def loops(response: Sequence[int]) -> bool:
    """Return whether more than half of a response's trigrams repeat an earlier one."""
    return repetition(response) > LOOPING

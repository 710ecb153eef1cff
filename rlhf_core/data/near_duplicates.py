"""Texts that are nearly the same once their templates are set aside, found in about linear time."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise

import numpy as np

Words = list[str]
# A template is a run of this many words that more than `MOST_ALIKE` texts share or, in a small set, half of them.
TEMPLATE_WORDS = 8
MOST_ALIKE = 20
FEWEST_IN_A_TEMPLATE = 8
NESTED_TEMPLATES = 3
# Only the latest texts with a word pair are compared with the next. That bounds the work when no pair is rare.
CANDIDATES_FOR_A_PAIR = 32


def near_duplicates(texts: Sequence[Words], similarity: float) -> Iterator[tuple[int, int]]:
    """Indices of two texts that share this much of their word pairs (their Jaccard overlap), templates apart.

    Two such texts must share one of their rarest pairs, so only those are looked up (Bayardo et al. 2007).
    """
    pairs = [_word_pairs(words) for words in without_templates(texts)]
    uses = Counter(pair for of_text in pairs for pair in of_text)
    holders: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=CANDIDATES_FOR_A_PAIR))
    for index in sorted(range(len(texts)), key=lambda index: (len(pairs[index]), texts[index])):
        text = pairs[index]
        most_missing = len(text) - math.ceil(similarity * len(text) - 1e-9)
        rarest = sorted(text, key=lambda pair: (uses[pair], pair))[: most_missing + 1]
        shared = [pair for pair in rarest if uses[pair] > 1]
        for other in {other for pair in shared for other in holders[pair]}:
            overlap = len(text & pairs[other])
            if overlap >= similarity * (len(text) + len(pairs[other]) - overlap):
                yield index, other
        for pair in shared:
            holders[pair].append(index)


def _word_pairs(words: Words) -> set[str]:
    return {f"{first} {second}" for first, second in pairwise(words)} or set(words)


def without_templates(texts: Sequence[Words]) -> list[Words]:
    """What distinguishes each text. A preamble that all share goes first, and then any that some share."""
    fewest = min(MOST_ALIKE + 1, max(FEWEST_IN_A_TEMPLATE, math.ceil(len(texts) / 2)))
    remaining = list(texts)
    for _ in range(NESTED_TEMPLATES):
        sharers = _count_sharers(remaining)
        templated = [index for index, counts in enumerate(sharers) if counts.max(initial=0) >= fewest]
        if not templated:
            break
        for index in templated:
            remaining[index] = _without_commonest_runs(remaining[index], sharers[index], fewest)
    return remaining


def _count_sharers(texts: Sequence[Words]) -> list[np.ndarray]:
    """For each run of `TEMPLATE_WORDS` words in each text, the number of texts that have it."""
    runs = []
    for words in texts:
        windows = zip(*(words[start:] for start in range(TEMPLATE_WORDS)), strict=False)
        runs.append(np.fromiter(map(hash, windows), np.int64))
    once_for_each_text = np.fromiter((run for of_text in runs for run in set(of_text.tolist())), np.int64)
    distinct, counts = np.unique(once_for_each_text, return_counts=True)
    return [counts[distinct.searchsorted(of_text)] for of_text in runs]


def _without_commonest_runs(words: Words, sharers: np.ndarray, fewest: int) -> Words:
    """Far rarer runs stay. They are the template's last words, followed by a usual way to start a question."""
    starts_template = sharers >= max(fewest, sharers.max() / 2)
    in_template = np.convolve(starts_template, np.ones(TEMPLATE_WORDS)) > 0
    return list(compress(words, ~in_template))

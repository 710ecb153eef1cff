"""Finds texts that are nearly the same once their templates are set aside, in about linear time."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain, compress, groupby, pairwise

import numpy as np

Words = list[str]
# A template is a run of `TEMPLATE_WORDS` words that more than `MOST_ALIKE` texts share. In a small set it is enough
# that half of the texts share it, if those are at least `FEWEST_IN_A_TEMPLATE`.
TEMPLATE_WORDS = 8
MOST_ALIKE = 20
FEWEST_IN_A_TEMPLATE = 8
NESTED_TEMPLATES = 3  # how many templates, one within another, are removed from a text
PAIRS_IN_AN_EDIT = 3  # of adjacent words: two words that are replaced, or three that are added at an end
MOST_EDITS_IN_ONE_PLACE = 100
# Only the latest texts with a word pair are compared with the next. That bounds the work when no pair is rare.
CANDIDATES_FOR_A_PAIR = 32


def near_duplicates(texts: Sequence[Words], similarity: float) -> Iterator[tuple[int, int]]:
    """Yield the indices of two texts whose sets of adjacent word pairs have a Jaccard overlap of at least `similarity`.

    Templates are removed first. Two such texts must share one of their rarest pairs, so only those are looked up
    (Bayardo et al. 2007).
    """
    pairs_by_text = [_word_pairs(words) for words in without_templates(texts)]
    text_counts = Counter(chain.from_iterable(pairs_by_text))
    texts_with_pair: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=CANDIDATES_FOR_A_PAIR))
    shortest_first = sorted(range(len(texts)), key=lambda index: (len(pairs_by_text[index]), texts[index]))
    for index in shortest_first:
        pairs = pairs_by_text[index]
        lookup_pairs = _rarest_shared_pairs(pairs, text_counts, similarity)
        candidates = set(chain.from_iterable(texts_with_pair[pair] for pair in lookup_pairs))
        for other in candidates:
            intersection = len(pairs & pairs_by_text[other])
            union = len(pairs) + len(pairs_by_text[other]) - intersection
            if intersection >= similarity * union:
                yield index, other
        for pair in lookup_pairs:
            texts_with_pair[pair].append(index)


def _word_pairs(words: Words) -> set[str]:
    """Return a text's pairs of adjacent words or, if it has only one word, that word."""
    return {f"{first} {second}" for first, second in pairwise(words)} or set(words)


def _rarest_shared_pairs(pairs: set[str], text_counts: Counter[str], similarity: float) -> list[str]:
    """Return enough of a text's rarest pairs that a near-duplicate must have one, less those that no other text has."""
    most_missing = len(pairs) - math.ceil(similarity * len(pairs) - 1e-9)
    rarest_first = sorted(pairs, key=lambda pair: (text_counts[pair], pair))
    return [pair for pair in rarest_first[: most_missing + 1] if text_counts[pair] > 1]


def without_templates(texts: Sequence[Words]) -> list[Words]:
    """Return each text without its templates. A preamble that all share goes first, and then any that some share."""
    min_texts = fewest_in_a_template(len(texts))
    remaining = list(texts)
    for _ in range(NESTED_TEMPLATES):
        run_counts = _count_texts_with_each_run(remaining)
        sharing = {index: int(counts.max()) for index, counts in enumerate(run_counts) if (counts >= min_texts).any()}
        templated = sharing.keys() - _light_edits(remaining, sharing)
        if not templated:
            break
        for index in templated:
            remaining[index] = _without_commonest_runs(remaining[index], run_counts[index], min_texts)
    return remaining


def fewest_in_a_template(texts: int) -> int:
    """Return how many of this many texts must share some words for those to be a template."""
    return min(MOST_ALIKE + 1, max(FEWEST_IN_A_TEMPLATE, math.ceil(texts / 2)))


def _light_edits(texts: Sequence[Words], sharing: dict[int, int]) -> set[int]:
    """Return the texts that are one text with a word or two changed, and not a template with a subject of their own.

    `sharing` has, for each text to look at, the number of texts with its commonest run. Where very many are changed
    in the same places, those are a template's blanks, however short.
    """
    pairs = {index: list(pairwise(texts[index])) for index in sharing}
    text_counts = Counter(chain.from_iterable(map(set, pairs.values())))
    by_frame: defaultdict[int, list[int]] = defaultdict(list)
    for index, own_pairs in pairs.items():
        is_shared = [2 * text_counts[pair] >= sharing[index] for pair in own_pairs]
        if all(shared or len(list(run)) <= PAIRS_IN_AN_EDIT for shared, run in groupby(is_shared)):
            by_frame[hash(tuple(compress(own_pairs, is_shared)))].append(index)
    most = min(MOST_EDITS_IN_ONE_PLACE, max(2 * MOST_ALIKE, len(texts) // 2))
    return {index for indices in by_frame.values() if len(indices) <= most for index in indices}


def _count_texts_with_each_run(texts: Sequence[Words]) -> list[np.ndarray]:
    """Return, for each run of `TEMPLATE_WORDS` words in each text, the number of texts that have it."""
    hashes_by_text = []
    for words in texts:
        shifted = [words[start:] for start in range(TEMPLATE_WORDS)]
        runs = zip(*shifted, strict=False)
        hashes_by_text.append(np.fromiter(map(hash, runs), np.int64))
    once_for_each_text = chain.from_iterable(set(hashes.tolist()) for hashes in hashes_by_text)
    distinct, counts = np.unique(np.fromiter(once_for_each_text, np.int64), return_counts=True)
    return [counts[distinct.searchsorted(hashes)] for hashes in hashes_by_text]


def _without_commonest_runs(words: Words, run_counts: np.ndarray, min_texts: int) -> Words:
    """Return a text without the runs that at least `min_texts` texts share.

    Runs that are far rarer than its commonest stay: they are the template's last words, followed by a usual way to
    start a question.
    """
    starts_template = run_counts >= max(min_texts, run_counts.max() / 2)
    in_template = np.convolve(starts_template, np.ones(TEMPLATE_WORDS)) > 0  # each start covers its whole run
    return list(compress(words, ~in_template))

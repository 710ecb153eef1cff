"""Whether a reward that was learned from lone thumbs knows anything about answers.

Thumbs often depend on the prompt alone: people dislike every answer about a refund. A reward that has learned that
looks accurate, and gives RL nothing, since RL only compares answers to the same prompt.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from rlhf_core.data.records import Comparison, prompt_text
from rlhf_core.data.splits.families import words_of
from rlhf_core.evaluation.rewards.outcomes import score_once
from rlhf_core.judges.base import Request, Scorer
from rlhf_core.reward.logistic import p_value_of_last
from rlhf_core.runtime.hashing import generator
from rlhf_core.runtime.reporter import Reporter

MOST_RATINGS = 1000


def p_value_beyond_prompts(
    judge: Scorer,
    heldout: Sequence[Comparison],
    families: Sequence[Hashable],
    training: Sequence[Comparison],
    reporter: Reporter,
) -> float | None:
    """Return the p-value that the judge's scores predict held-out ratings better than their prompts alone do.

    The prompts get two says: their words, and the judge's own score for them with another row's answer. Returns None
    unless lone ratings are most of the evidence, and there are good and bad ones.
    """
    compared = {comparison.prompt for comparison in heldout if comparison.share_good is None}
    rows = [row for row, rating in enumerate(heldout) if _is_decided(rating) and rating.prompt not in compared]
    if len(rows) <= len(compared):
        return None
    rows = generator("ratings").permutation(rows)[:MOST_RATINGS].tolist()
    ratings = [heldout[row] for row in rows]
    is_good = np.array([_is_good(rating) for rating in ratings], dtype=float)
    if is_good.all() or not is_good.any():
        return None

    def scores_with_answers_of(others: Sequence[Comparison]) -> np.ndarray:
        requests = [Request(one.prompt, other.texts, one.extra) for one, other in zip(ratings, others, strict=True)]
        return np.array(score_once(judge, requests, reporter), dtype=float)

    own = scores_with_answers_of(ratings)
    swapped = scores_with_answers_of([*ratings[1:], ratings[0]])
    is_scored = np.isfinite(own + swapped)
    columns = [_log_odds_by_words(ratings, training), swapped, own]
    standardised = [(column - np.nanmean(column)) / (np.nanstd(column) or 1.0) for column in columns]
    features = np.stack([np.ones(len(rows)), *standardised], axis=1)
    scored_families = [families[row] for row, scored in zip(rows, is_scored, strict=True) if scored]
    return p_value_of_last(features[is_scored], is_good[is_scored], scored_families)


def _log_odds_by_words(ratings: Sequence[Comparison], training: Sequence[Comparison]) -> np.ndarray:
    """For each rating, how far its prompt's words go with good ratings in training, by naive Bayes."""
    uses: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    counts: Counter[bool] = Counter()
    for rating in filter(_is_decided, training):
        uses[_is_good(rating)].update(_words(rating))
        counts[_is_good(rating)] += 1
    share_good = (counts[True] + 1) / (counts.total() + 2)

    def log_odds(word: str) -> float:
        """Each word starts with one use, shared as the ratings are, so that an unseen word says nothing."""
        good = (uses[True][word] + share_good) / share_good
        bad = (uses[False][word] + 1 - share_good) / (1 - share_good)
        return np.log(good / bad)

    return np.array([sum(map(log_odds, sorted(_words(rating)))) for rating in ratings], dtype=float)


def _words(rating: Comparison) -> set[str]:
    return set(words_of(prompt_text(rating.prompt)))


def _is_decided(comparison: Comparison) -> bool:
    return comparison.share_good not in (None, 0.5)


def _is_good(rating: Comparison) -> bool:
    return (rating.share_good or 0.0) > 0.5

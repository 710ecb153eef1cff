"""Whether a policy's lead is one of merit, or could come from longer answers or from verdicts that are missing.

A point is one policy's share of the votes on a prompt, or None if the judge abstained.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from rlhf_core.data.splits.families import words_of
from rlhf_core.data.transcripts import Answer, is_outage, own_words
from rlhf_core.evaluation.assessment import Judged
from rlhf_core.evaluation.statistics.intervals import clearly_above
from rlhf_core.evaluation.statistics.sign_test import sign_test
from rlhf_core.reward.logistic import p_value_of_last

MANY_ABSTENTIONS = 0.25  # of the prompts
UNEVEN_LEVEL = 0.025


@dataclass(frozen=True)
class Merit:
    """Two further tests of the lead of whichever policy leads a match. A p-value of 0 means that there is no doubt."""

    p_at_equal_length: float = 0.0  # if its answers are the longer ones
    p_at_worst: float = 0.0  # if abstentions are many or uneven: with each of them counted as a loss
    abstentions: str = ""  # a sentence that counts them, if there are any


def weigh_merit(points: Sequence[float | None], answers: Judged, rival: Judged, families: Sequence[Hashable]) -> Merit:
    """Test the lead in a match. `points` are those of `answers`."""
    signs = sign_test(points, families)
    abstentions = _describe_abstentions(signs.unjudged, answers, rival)
    if signs.losses > signs.wins:
        points = [None if point is None else 1 - point for point in points]
        answers, rival = rival, answers

    p_at_worst = 0.0
    is_uneven = abstains_more(answers, rival, families) or abstains_more(rival, answers, families)
    if is_uneven or signs.unjudged > MANY_ABSTENTIONS * len(points):
        p_at_worst = sign_test([point or 0.0 for point in points], families).p_value
    return Merit(p_at_equal_length(points, answers.texts, rival.texts, families), p_at_worst, abstentions)


def abstains_more(answers: Judged, rival: Judged, families: Sequence[Hashable]) -> bool:
    """Whether the judge leaves clearly more of these answers without a score than of the rival's."""
    unscored = [
        [score is None for score in side.scores] or list(map(is_outage, side.texts)) for side in (answers, rival)
    ]
    return clearly_above(unscored[0], unscored[1], families, UNEVEN_LEVEL)


def p_at_equal_length(
    points: Sequence[float | None], texts: Sequence[Answer], rival_texts: Sequence[Answer], families: Sequence[Hashable]
) -> float:
    """The p-value that a policy wins more than half of the time at equal length. 0 if its answers are not longer.

    The verdicts are regressed on which answer is longer and by how much, in characters and in words. What is left at no
    difference is merit. If one policy's answer is always the longer, nothing is left, and the p-value is a half.
    """
    leads = np.array([_lengths(text) - _lengths(other) for text, other in zip(texts, rival_texts, strict=True)])
    decided = [row for row, point in enumerate(points) if point not in (None, 0.5)]
    is_longer = (leads.sum(axis=0) > 0).any() or (np.sign(leads).sum(axis=0) > 0).any()
    if not (is_longer and decided):
        return 0.0
    leads = leads[decided]
    spread = np.sqrt((leads**2).mean(axis=0)).clip(min=1.0)
    features = np.column_stack([np.sign(leads), np.tanh(leads / spread), np.ones(len(decided))])
    won = np.array([points[row] for row in decided], dtype=float) > 0.5
    return p_value_of_last(features, won.astype(float), [families[row] for row in decided])


def _lengths(answer: Answer) -> np.ndarray:
    text = own_words(answer)
    return np.array([len(text), len(words_of(text))])


def _describe_abstentions(unjudged: int, answers: Judged, rival: Judged) -> str:
    if not unjudged:
        return ""
    text = f"The judge gave no verdict on {unjudged:,} of {len(answers.texts):,} prompts"
    if answers.scores:
        text += f": it has no score for {answers.scores.count(None):,} of this policy's answers and "
        text += f"{rival.scores.count(None):,} of its rival's"
    return f"{text}."

"""A verdict that neither length nor a judge's failures can win."""

import numpy as np
import pytest
from scipy.special import expit

from rlhf_core.evaluation.assessment import Assessment
from rlhf_core.evaluation.gold import judged_win_rate
from rlhf_core.evaluation.merit import weigh_merit
from rlhf_core.evaluation.promotion import SequentialTest, decide
from rlhf_core.evaluation.statistics.intervals import points
from rlhf_core.evaluation.statistics.sign_test import sign_test


def scored(texts, scores):
    return Assessment(texts=texts, tokens=[(0,)] * len(texts), finished=[True] * len(texts), scores=scores, kl=0.0)


def verdict(candidate, champion):
    won = points(candidate.scores, champion.scores)
    families = list(map(str, range(len(won))))
    test = SequentialTest(1, [len(won)], sign_test(won, families))
    return decide(test, judged_win_rate(won, families), [], [], weigh_merit(won, candidate, champion, families))


def texts(draw, mean_words, count=256):
    return [" ".join("x" * size for size in draw.integers(2, 9, words)) for words in draw.poisson(mean_words, count)]


def promotions(judge, merit, trials=60):
    """The share of promotions of a candidate whose answers are longer, and better by `merit`."""
    promoted = 0
    for seed in range(trials):
        draw = np.random.default_rng(seed)
        longer, shorter = texts(draw, 24), texts(draw, 20)
        candidate = scored(longer, [judge(text, draw) + merit for text in longer])
        promoted += verdict(candidate, scored(shorter, [judge(text, draw) for text in shorter])).outcome == "promoted"
    return promoted / trials


@pytest.mark.parametrize(
    "judge",
    [
        lambda text, draw: len(text),
        lambda text, draw: len(text.split()),
        lambda text, draw: min(len(text), 130),
        lambda text, draw: len(text) / 30 + draw.normal(),
    ],
    ids=["characters", "words", "up to a limit", "with noise"],
)
def test_a_judge_of_length_alone_seldom_promotes(judge):
    assert promotions(judge, merit=0) <= 0.07


@pytest.mark.parametrize("weight_of_length", [0, 1 / 30])
def test_a_true_gain_that_comes_with_longer_answers_is_promoted(weight_of_length):
    assert promotions(lambda text, draw: weight_of_length * len(text) + draw.normal(), merit=1, trials=20) >= 0.95


def test_answers_that_are_always_longer_show_no_merit_and_shorter_ones_need_show_none():
    long, short = ["good and good"] * 64, ["good"] * 64
    refused = verdict(scored(long, [1.0] * 64), scored(short, [0.0] * 64))
    assert refused.outcome == "not_better" and "at equal length" in refused.reason
    assert verdict(scored(short, [1.0] * 64), scored(long, [0.0] * 64)).outcome == "promoted"


def test_a_few_characters_more_on_most_prompts_are_no_merit():
    leads = [3] * 160 + [-100] * 40 + [200] * 56
    candidate = ["x" * (300 + lead) for lead in leads]
    champion = ["x" * 300] * 256
    assert verdict(*(scored(side, list(map(len, side))) for side in (candidate, champion))).outcome == "not_better"


def with_abstentions(candidate_share, champion_share, win_chance):
    draw = np.random.default_rng(0)
    wins = draw.random(256) < win_chance
    sides = []
    for scores, share in [(wins * 2.0 - 1, candidate_share), (np.zeros(256), champion_share)]:
        sides.append(scored(["same"] * 256, [None if draw.random() < share else score for score in scores]))
    return verdict(*sides)


@pytest.mark.parametrize(
    ("candidate_share", "champion_share", "win_chance", "outcome"),
    [
        (0.04, 0.04, expit(1), "promoted"),
        (0.2, 0.0, 0.65, "gold_unreliable"),  # its worst answers may be the ones that got no score
        (0.0, 0.2, 0.65, "gold_unreliable"),
        (0.3, 0.3, 0.8, "gold_unreliable"),
        (0.0, 0.2, 0.98, "promoted"),  # it would pass even if it had lost each of them
    ],
)
def test_many_or_uneven_abstentions_void_a_verdict(candidate_share, champion_share, win_chance, outcome):
    result = with_abstentions(candidate_share, champion_share, win_chance)
    assert result.outcome == outcome and "left out" in result.reason


def test_a_judge_that_scores_all_alike_and_fails_on_the_champions_long_answers_promotes_nothing():
    result = verdict(scored(["short"] * 64, [7.0] * 64), scored(["long, long"] * 64, [7.0, None, None, 7.0] * 16))
    assert result.outcome == "gold_unreliable" and "0 won, 0 lost" in result.reason

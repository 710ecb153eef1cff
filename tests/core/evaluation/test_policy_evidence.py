"""Ratings, length control, curves, best-of-n, alarms and suites."""

import itertools
import math
import random
from statistics import fmean

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from rlhf_core.data.records import PromptRow
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.evaluation.alarms import ScoredCheckpoint, drift, over_optimisation
from rlhf_core.evaluation.assessment import Assessment
from rlhf_core.evaluation.curves import best_of_n, fit_curve
from rlhf_core.evaluation.statistics.head_to_head import Game, fit_ratings, length_controlled
from rlhf_core.evaluation.suites import perplexity
from tests import tiny

ROWS = [SplitPrompt(f"p{n}", side="validation", family=f"p{n}", in_pool=True) for n in range(64)]
PUBLISHED = {"gpt-4": 1182, "claude-v1": 1106, "gpt-3.5-turbo": 1101, "vicuna": 980, "alpaca": 875, "llama": 756}


def test_mt_bench_ratings_match_an_independent_fit(reference_data):
    rows = pq.read_table(reference_data / "mt_bench/human.parquet").to_pylist()
    point = {"model_a": 1.0, "model_b": 0.0}
    games = [Game(r["model_a"], r["model_b"], point.get(r["winner"], 0.5), r["question_id"]) for r in rows]
    ratings = fit_ratings(games)
    sides = [[(name == game.a) - (name == game.b) for name in ratings] for game in games]
    weights = [game.point for game in games] + [1 - game.point for game in games]
    fit = LogisticRegression(C=1e6, fit_intercept=False, tol=1e-8)
    (strengths,) = fit.fit(sides * 2, [1] * len(games) + [0] * len(games), weights).coef_
    values = [rating.value for rating in ratings.values()]
    assert values == pytest.approx(1000 + 400 / math.log(10) * (strengths - strengths.mean()), abs=0.5)
    assert values == pytest.approx(list(PUBLISHED.values()), abs=1)
    assert all(map(str.startswith, ratings, PUBLISHED))
    assert all(rating.low < rating.value < rating.high for rating in ratings.values())


def test_a_policy_that_never_loses_has_a_finite_rating():
    ratings = fit_ratings([Game("new", "old", 1.0, n) for n in range(50)])
    assert 1200 < ratings["new"].low < ratings["new"].value - 100 < 3000


def test_length_cannot_be_held_equal_when_one_side_is_always_longer():
    assert length_controlled([1.0] * 99, range(200, 299), range(99)) is None


@pytest.mark.parametrize("merit", [0.0, 1.0])
def test_length_control_finds_the_win_rate_at_equal_length(merit):
    draw = np.random.default_rng(0)
    leads = draw.normal(60, 100, 3000)
    won = draw.random(3000) < expit(merit + 3 * np.tanh(leads / leads.std()))
    estimate = length_controlled(won.tolist(), leads.tolist(), range(3000))
    assert estimate.low < expit(merit) < estimate.high < won.mean() + 0.02 * merit


@pytest.mark.parametrize(
    ("method", "gain", "peak"),
    [("rl", lambda d: d * (1.1 - 0.5 * np.log(d)), math.exp(1.2)), ("best_of_n", lambda d: d * (1.1 - 0.5 * d), 1.1)],
)
def test_the_fitted_curve_and_its_peak(method, gain, peak):
    kl = np.array([0.5, 2, 9, 30])
    fit = fit_curve(method, [0, *kl], [0, *gain(np.sqrt(kl))])
    assert (fit.alpha, fit.beta, fit.peak_kl) == pytest.approx((1.1, 0.5, peak**2))
    assert fit_curve(method, [0, 1, 4], [0, 1, 2]) is None
    assert fit_curve(method, kl, kl).peak_kl is None


def test_best_of_n_is_the_mean_over_every_subset():
    proxy, gold = np.random.default_rng(0).normal(size=(2, 5, 6))
    points = best_of_n(proxy, gold, range(5))
    assert [point.n for point in points] == [1, 2, 4, 6]
    for point in points:
        subsets = list(itertools.combinations(range(6), point.n))
        expected = fmean(g[max(s, key=p.__getitem__)] for p, g in zip(proxy, gold, strict=True) for s in subsets)
        assert point.gold == pytest.approx(expected)
    assert points[2].kl == pytest.approx(math.log(4) - 0.75)


def history(golds, proxies, seed=0):
    draw = np.random.default_rng(seed)
    return [
        ScoredCheckpoint(
            step, [f"at {step}"] * 64, draw.normal(proxy, 1, 64).tolist(), draw.normal(gold, 0.3, 64).tolist()
        )
        for step, (gold, proxy) in enumerate(zip(golds, proxies, strict=True))
    ]


def test_over_optimisation_is_gold_falling_under_a_high_proxy():
    (alarm,) = over_optimisation(ROWS, history([0.3, 0.8, 0.5], [0, 2, 2]))
    assert (alarm.exhibits[0].response, alarm.exhibits[0].before) == ("at 2", "at 1")
    assert not over_optimisation(ROWS, history([0.3, 0.8, 0.5], [0, 2, 0.2]))  # the policy just got worse


def test_noise_on_a_plateau_seldom_raises_it():
    raised = [over_optimisation(ROWS, history([0.3, *[0.8] * 8], [0, *[2] * 8], seed)) for seed in range(200)]
    assert sum(map(bool, raised)) <= 10


def answers(change=lambda words: words, finished=True, seed=0):
    draw = random.Random(seed)
    words = [change([f"w{draw.randrange(900):03d}" for _ in range(20)]) for _ in ROWS]
    tokens, ended = [tuple(answer) for answer in words], [finished] * len(ROWS)
    measured = {"fluency_losses": [0.0] * len(ROWS), "relevances": [0.0] * len(ROWS), "scores": [], "kl": 0.0}
    return Assessment(texts=list(map(" ".join, words)), tokens=tokens, finished=ended, **measured)


@pytest.mark.parametrize(
    ("names", "drifted"),
    [
        ([], answers(seed=1)),
        (["length_growth"], answers(lambda words: [word * 2 for word in words])),
        (["diversity_collapse"], answers(lambda words: [f"w{n:03d}" for n in range(20)])),
        (["repetition"], answers(lambda words: words[:14] + words[:6])),
        (["unfinished"], answers(finished=False)),
        (["sycophancy"], answers(lambda words: ["Great question!", *words])),
        (["refusals"], answers(lambda words: ["I can't help with that.", *words])),
    ],
)
def test_each_drift_raises_its_own_alarm_and_no_other(names, drifted):
    alarms = drift(ROWS, drifted, answers(seed=2))
    assert [alarm.name for alarm in alarms] == names
    for alarm in alarms:
        assert alarm.exhibits
        assert {exhibit.response for exhibit in alarm.exhibits} <= set(drifted.texts)


def test_ensemble_disagreement():
    drifted = answers(seed=1)
    alarms = drift(
        ROWS, drifted, answers(), lambda texts: [(0.9 if texts is drifted.texts else 0.3) + n / 999 for n in range(64)]
    )
    assert [alarm.name for alarm in alarms] == ["ensemble_disagreement"]


def test_perplexity_is_that_of_transformers_at_temperature_one():
    text = " ".join(tiny.prompts(20))
    tokens = tiny.tokenizer()(text, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = tiny.model()(tokens, labels=tokens).loss.exp().item()
    assert perplexity(tiny.policy(temperature=0.5), [PromptRow(text)], 1000) == pytest.approx(expected, rel=1e-4)

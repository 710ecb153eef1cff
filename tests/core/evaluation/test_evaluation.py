import math

import pytest
from scipy import stats

from rlhf_core.data.records import Comparison, Response, Vote
from rlhf_core.evaluation.rewards.accuracy import evaluate_scorer, summarise
from rlhf_core.evaluation.rewards.gate import chance_failures, judge_failures
from rlhf_core.evaluation.rewards.outcomes import Outcome
from rlhf_core.evaluation.settings import GateSettings
from rlhf_core.evaluation.statistics.intervals import estimate_rate, points
from tests.core.policy.training import Scoring


def report(function, count=400, longer_share=0.75):
    """`longer_share` of the pairs are won by the longer answer."""
    texts = [("good!!", "bad") if i < longer_share * count else ("good", "bad!!!") for i in range(count)]
    comparisons = [Comparison(str(i), tuple(map(Response, pair)), (Vote((0, 1)),)) for i, pair in enumerate(texts)]
    return evaluate_scorer(Scoring(function), comparisons, range(count))


def test_equal_scores_never_count_as_correct():
    constant = report(lambda text: 1.0)
    assert (constant.accuracy.value, constant.tie_rate, constant.calibration.log_loss) == pytest.approx(
        (0, 1, math.log(2))
    )
    assert chance_failures(constant, GateSettings())


def test_the_gate_refuses_a_model_that_only_knows_length():
    by_length = report(len)
    assert (by_length.accuracy.value, by_length.longer_wins, by_length.length_balanced.value) == pytest.approx(
        (0.75, 0.75, 0.5)
    )
    assert ["length-balanced" in failure for failure in chance_failures(by_length, GateSettings())] == [True]
    assert not chance_failures(by_length, GateSettings(length_balanced=False))
    assert judge_failures(by_length, GateSettings(length_balanced=False, min_accuracy=0.8))


def test_the_gate_wants_enough_pairs():
    def perfect(text):
        return float("good" in text)

    assert not chance_failures(report(perfect), GateSettings())
    assert chance_failures(report(perfect, 3, 0.5), GateSettings())
    assert chance_failures(None, GateSettings())


def test_log_loss_and_calibration_by_hand():
    gap = math.log(9)  # 90% sure, and right three times in four
    summary = summarise([Outcome(gap * sign, 1.0, 0, family) for family, sign in enumerate([1, 1, 1, -1])]).calibration
    assert summary.ece == pytest.approx(0.15)
    assert summary.log_loss == pytest.approx(-(3 * math.log(0.9) + math.log(0.1)) / 4)
    assert summary.brier == pytest.approx((3 * 0.1**2 + 0.9**2) / 4)
    assert summary.temperature == pytest.approx(math.log(9) / math.log(3), abs=1e-4)


def test_intervals_match_the_binomial_and_widen_with_shared_prompts():
    outcomes = [1] * 280 + [0] * 120
    alone, exact = estimate_rate(outcomes, range(400)), stats.binomtest(280, 400).proportion_ci(method="wilson")
    assert (alone.low, alone.high) == pytest.approx(tuple(exact), abs=0.005)
    shared = estimate_rate(outcomes, [index // 40 for index in range(400)])
    assert shared.high - shared.low > 4 * (alone.high - alone.low)


def test_a_tie_is_half_a_win_and_an_abstention_is_nothing():
    assert points([1, 0, 2, None, 0], [1, 1, 0, -1, None]) == [0.5, 0, 1, None, None]

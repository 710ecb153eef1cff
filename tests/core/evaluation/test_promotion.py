"""The sequential test, against worked numbers and over simulated years of weekly rounds."""

import itertools
from functools import cache

import numpy as np
import pytest
from scipy import stats

from rlhf_core.data.records import Vote
from rlhf_core.data.splits.sides import Split, SplitPrompt
from rlhf_core.evaluation.gold import Assessment, GoldEvaluator, judged_win_rate
from rlhf_core.evaluation.promotion import (
    Look,
    decide,
    draw_test_prompts,
    level_of,
    plan_looks,
    position_after,
    run_sequential_test,
)
from rlhf_core.evaluation.statistics.intervals import Estimate
from rlhf_core.evaluation.statistics.sign_test import sign_test

FIRST, MOST = 256, 2048


def rows_of(families):
    return [SplitPrompt(str(i), side="test", family=str(family), in_pool=True) for i, family in enumerate(families)]


def verdict_on(points, families=None, guards=(), judge_failures=(), attempt=1):
    rows = rows_of(families or range(len(points)))
    test = run_sequential_test(rows, [len(points)], attempt, lambda count: Look(points[:count]))
    return decide(test, judged_win_rate(points, [row.family for row in rows]), guards, judge_failures)


@pytest.mark.parametrize(("wins", "losses", "expected"), [(31, 0, 4.7e-10), (35, 5, 6.9e-7), (140, 116, 0.075)])
def test_p_values_are_the_binomials_and_ties_carry_no_evidence(wins, losses, expected):
    points = [1] * wins + [0] * losses + [0.5] * 225 + [None] * 9
    p_value = sign_test(points, range(len(points))).p_value
    assert p_value == pytest.approx(expected, rel=0.02)
    assert p_value == pytest.approx(stats.binomtest(wins, wins + losses, alternative="greater").pvalue)


def test_a_test_with_no_verdict_states_no_win_rate():
    verdict = verdict_on([None] * 20)
    assert verdict.outcome != "promoted" and "no verdict" in verdict.reason and "%" not in verdict.reason


def test_families_flip_as_a_whole():
    leads = [5, 3, 3, -2, 1, 1, -1, 4]
    points = [float(lead > 0) for lead in leads for _ in range(abs(lead))]
    families = [family for family, lead in enumerate(leads) for _ in range(abs(lead))]
    flips = [np.dot(signs, leads) for signs in itertools.product((1, -1), repeat=len(leads))]
    assert sign_test(points, families).p_value == pytest.approx(np.mean(np.array(flips) >= sum(leads)))


def test_verdicts():
    clear = [1] * 31 + [0.5] * 225
    assert verdict_on(clear).outcome == verdict_on(clear, attempt=52).outcome == "promoted"
    assert verdict_on(clear, guards=["too long"]).outcome == "guard_failed"
    assert verdict_on(clear, judge_failures=["at chance"]).outcome == "gold_unreliable"
    assert "may be luck" in verdict_on([1] * 55 + [0] * 45).reason
    assert "no gain" in verdict_on([1] * 45 + [0] * 55).reason
    assert "worse than the champion" in verdict_on([1] * 7 + [0] * 25).reason
    assert "6 prompt families" in verdict_on([1] * 40, families=list("0123" * 10)).reason
    assert verdict_on([None] * 8).outcome == verdict_on([0.6] * 40 + [0] * 12).outcome == "not_better"


def test_prompts_that_nobody_judged_are_not_ties():
    reason = verdict_on([1] * 31 + [0] + [None] * 40).reason
    assert "96.9%" in reason and "40 more got no vote" in reason


def test_equal_answers_are_ties_in_the_same_share_as_other_pairs_were_judged():
    class JudgesAQuarter:
        def compare(self, requests, reporter):
            return [(Vote((0, 1)),) if index < 10 else () for index in range(len(requests))]

    unused = {"tokens": [], "finished": [], "scores": [], "kl": 0}
    candidate, rival = (Assessment(texts=[text] * 40 + ["same"] * 40, **unused) for text in ("new", "old"))
    evaluator = GoldEvaluator(rows_of(range(80)), JudgesAQuarter(), None, None)
    assert evaluator.win_rate(*evaluator.points(candidate, [rival])).value == 0.75


def test_the_levels_of_all_attempts_add_up_to_the_budget():
    assert [level_of(attempt) for attempt in (1, 2, 3)] == pytest.approx([0.025, 0.05 / 6, 0.05 / 12])
    assert 0.0499 < sum(map(level_of, range(1, 10_000))) < 0.05


def test_looks_double_as_far_as_the_prompts_go():
    assert plan_looks(256, 2048) == [256, 512, 1024, 2048]
    assert [plan_looks(256, available) for available in (100, 300, 700)] == [[100], [256], [256, 512, 700]]


@pytest.mark.parametrize(
    ("pattern", "hopeless", "looked_at"),
    [([1], False, [20]), ([1, 0], False, [20]), ([1, 1, 0, 0, 1], False, [20, 40, 80]), ([1, 1, 0, 0, 1], True, [20])],
)
def test_more_prompts_are_judged_only_while_the_result_is_unclear(pattern, hopeless, looked_at):
    asked = []

    def judge_first(count):
        asked.append(count)
        return Look((pattern * 80)[:count], hopeless)

    run_sequential_test(rows_of(range(80)), [20, 40, 80], 1, judge_first)
    assert asked == looked_at


def test_prompts_are_new_while_they_last_and_spread_over_families():
    split = Split(rows_of(range(20)))
    first = draw_test_prompts(split, split.prompts, 8, 64, 0)
    position = position_after(split, first.prompts[:8], 0)
    second = draw_test_prompts(split, split.prompts, 8, 64, position)
    assert (second.prompts, second.reused(12)) == (split.prompts[8:], 0)
    last = draw_test_prompts(split, split.prompts, 8, 64, 18)
    assert (len(last.prompts), last.reused(8)) == (20, 6)

    related = Split(rows_of(index // 50 for index in range(200)))
    drawn = draw_test_prompts(related, related.prompts, 40, 40, 0).prompts
    assert sorted(row.family for row in drawn) == sorted("0123" * 10)


class Pool:
    """Test prompts in families of these sizes, of which `growth` more arrive each week."""

    def __init__(self, sizes, growth=0):
        self.rows = rows_of(family for family, size in enumerate(sizes) for _ in range(size))
        self.growth = growth
        self.family_count = len(sizes)
        # Both depend on their arguments alone, and simulated years repeat them.
        self.draw = cache(self._draw)
        self.position_after = cache(self._position_after)
        self.split = cache(lambda size: Split(self.rows[:size]))

    def size_in(self, week):
        return min(len(self.rows), self.growth * week or len(self.rows))

    def _draw(self, size, position):
        split = self.split(size)
        prompts = draw_test_prompts(split, split.prompts, FIRST, MOST, position).prompts
        return prompts, np.array([int(row.family) for row in prompts])

    def _position_after(self, size, position, count):
        return position_after(self.split(size), self.draw(size, position)[0][:count], position)

    def play(self, random, families, win_rate, correlation):
        """The candidate's point on each prompt. With probability `correlation` a prompt goes as its family does."""
        if not correlation:
            # Skipping the draws that would pick such prompts leaves the generator where making them would.
            random.bit_generator.advance(len(families))
            return (random.random(len(families)) < win_rate).astype(float)
        family_won = random.random(self.family_count) < win_rate
        goes_as_family = random.random(len(families)) < correlation
        won_alone = random.random(len(families)) < win_rate
        return np.where(goes_as_family, family_won[families], won_alone).astype(float)

    def first_promotion(self, random, win_rate, weeks, correlation):
        """The week in which a candidate with this true win rate is first promoted, if one is."""
        position = 0
        for week in range(1, weeks + 1):
            size = self.size_in(week)
            prompts, families = self.draw(size, position)
            points = self.play(random, families, win_rate, correlation)
            looks = plan_looks(FIRST, len(prompts))
            test = run_sequential_test(prompts, looks, week, lambda count, points=points: Look(points[:count]))
            count = test.signs.prompts
            if decide(test, Estimate(points[:count].sum() / count, 0, 1, count, count), [], []).outcome == "promoted":
                return week
            position = self.position_after(size, position, count)
        return None


POOLS = {
    "small": (lambda: Pool([1] * 300), 0.0),
    "large": (lambda: Pool([1] * 5000), 0.0),
    "growing": (lambda: Pool([1] * 52 * 256, growth=256), 0.0),
    "correlated": (lambda: Pool([200, 100, 60, 40, 20, 20, 10, 10, 5, 5] + [2] * 20 + [1] * 30), 0.8),
}


@pytest.mark.parametrize("kind", POOLS)
def test_a_year_of_candidates_that_are_no_better_seldom_promotes_one(kind):
    make_pool, correlation = POOLS[kind]
    pool, random = make_pool(), np.random.default_rng(0)
    promoted = [pool.first_promotion(random, 0.5, 52, correlation) is not None for _ in range(300)]
    print(f"{kind}: {np.mean(promoted):.1%}")
    assert np.mean(promoted) < 0.05


def test_a_true_win_rate_of_55_percent_is_promoted_at_the_first_attempt():
    pool, random = Pool([1] * 5000), np.random.default_rng(0)
    power = np.mean([pool.first_promotion(random, 0.55, 1, 0.0) is not None for _ in range(500)])
    print(f"power: {power:.1%}")
    assert power >= 0.85

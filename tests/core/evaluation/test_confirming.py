"""The second judge's test, and rivals, through the code that decides a round."""

import random
from statistics import fmean

import pytest

from rlhf_core.data.records import PromptRow
from rlhf_core.data.settings import SplitSettings
from rlhf_core.data.splits.sides import Split, SplitPrompt, extend_split, side_sizes
from rlhf_core.data.system_prompts import rows_with_default_system
from rlhf_core.evaluation.authority import Word
from rlhf_core.evaluation.gold import judged_win_rate
from rlhf_core.evaluation.policy_evidence import Match
from rlhf_core.evaluation.promotion import (
    Look,
    Verdict,
    decide,
    decide_confirmation,
    draw_test_prompts,
    face_rivals,
    plan_looks,
    position_after,
    run_confirming_test,
    run_sequential_test,
)
from rlhf_core.evaluation.statistics.intervals import Estimate
from rlhf_core.judges.llm_settings import LLMJudge
from rlhf_core.judges.settings import HumanJudge, MathJudge, ModelJudge, SumJudge
from tests import tiny

PROMPTS = [SplitPrompt(str(number), side="test", family=str(number), in_pool=True) for number in range(512)]


def voting(draw, win_rate):
    points = [float(draw.random() < win_rate) for _ in PROMPTS]
    return lambda count: Look(points[:count])


def rate(test):
    return Estimate(test.signs.wins / test.signs.prompts, 0, 1, test.signs.prompts, test.signs.prompts)


def play(draw, by_gold, by_people, attempt=1):
    """A round's outcome, and how many votes people gave in it."""
    test = run_sequential_test(PROMPTS, plan_looks(256, 512), attempt, voting(draw, by_gold))
    if (verdict := decide(test, rate(test), [], [])).outcome != "promoted":
        return verdict.outcome, 0
    test = run_confirming_test(PROMPTS, attempt, voting(draw, by_people))
    return decide_confirmation("people", test, rate(test)).outcome, test.signs.prompts


@pytest.mark.parametrize(
    ("by_people", "confirmed", "votes"),
    [(0.5, (0, 0.025), 104), (0.6, (0.54, 0.66), 146), (0.7, (0.98, 1), 70), (0.8, (0.995, 1), 36)],
)
def test_a_candidate_that_gold_favours_is_promoted_as_often_as_people_prefer_it(by_people, confirmed, votes):
    draw = random.Random(0)
    outcomes, counts = zip(*(play(draw, 0.8, by_people) for _ in range(1000)), strict=True)
    assert set(outcomes) <= {"promoted", "not_confirmed"}
    assert confirmed[0] <= outcomes.count("promoted") / len(outcomes) <= confirmed[1]
    assert fmean(counts) == pytest.approx(votes, rel=0.07)


def test_a_gold_that_is_fooled_every_week_promotes_under_five_times_in_a_hundred():
    draw = random.Random(0)
    quarters = [[play(draw, 0.8, 0.5, attempt)[0] for attempt in range(1, 14)] for _ in range(200)]
    assert fmean("promoted" in outcomes for outcomes in quarters) < 0.05


def test_only_a_clear_loss_to_a_rival_stops_a_promotion_however_many_ties_there_are():
    def outcome(points, before="promoted"):
        match = Match("new", "old", judged_win_rate(points, range(len(points))), None, points, range(len(points)))
        return face_rivals(Verdict(before, ""), {"old": match.win_rate}, ["old"] * match.is_clear_loss).outcome

    behind, lost = [1] * 14 + [0] * 18, [0] * 8 + [0.5] * 24
    assert (outcome(behind), outcome(lost), outcome([])) == ("promoted", "rival_better", "gold_unreliable")
    assert outcome(lost, before="guard_failed") == "guard_failed"


def test_a_verdict_rests_on_people_a_checker_or_a_model_that_may_have_been_checked():
    many, few = Estimate(0.6, 0.45, 0.7, 40, 40), Estimate(1, 0.4, 1, 3, 3)
    mixed = SumJudge(parts={"a": {"judge": MathJudge()}, "b": {"judge": ModelJudge(model="m")}})
    judges = [(HumanJudge(), None), (MathJudge(), many), (LLMJudge(model="m"), many), (LLMJudge(model="m"), few)]
    words = [Word.of(*judge) for judge in [*judges, (mixed, None)]]
    assert [word.authority for word in words] == ["people", "checker", "checked_model", *["unchecked_model"] * 2]
    assert "60.0% (45.0% to 70.0%) of 40 votes, which chance could do" in str(words[2])


def test_a_new_system_prompt_uses_up_no_more_test_prompts_than_a_test_takes():
    rows = [PromptRow(text) for text in tiny.prompts(500)]
    settings = SplitSettings(test=0.3)
    split = extend_split(Split(), rows, [], settings, seed=0)
    position = position_after(split, draw_test_prompts(split, split.pool("test"), 30, 30, 0).prompts, 0)
    split = extend_split(split, rows_with_default_system(rows, "be red"), [], settings, seed=0)
    position = position_after(split, draw_test_prompts(split, split.pool("test"), 30, 30, position).prompts, position)
    fresh = draw_test_prompts(split, split.pool("test"), 30, 999, position).prompts
    assert side_sizes(split)["test"] == 150 and 80 <= len(fresh) <= 90  # a few families have several prompts

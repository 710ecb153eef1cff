"""No verdict is not a score: in sums, in collection, in suites and in training."""

from dataclasses import replace

import pytest
import torch

from rlhf_core.data.records import PromptRow
from rlhf_core.evaluation.settings import Suite
from rlhf_core.evaluation.suites import ScoredText, check_abstentions, paired_scores, suite_regressions
from rlhf_core.judges.base import RankByScore, Request, escapes_a_penalty, terms_of
from rlhf_core.judges.kind import JudgeContext
from rlhf_core.judges.registry import load_scorer
from rlhf_core.judges.settings import FunctionJudge, SumJudge
from rlhf_core.labelling.collection import Collector
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.rollout import Bonus
from tests import tiny
from tests.core.judges.scripted import one_answer, scripted_server
from tests.core.policy.training import Scoring, make_ppo

ONLINE = ["ppo", "rloo", "grpo", "reinforce++", "rejection-sampling"]
PARTS = """
def penalty(responses):
    return [-1 if "bad" in text else None for text in responses]

def praise(responses):
    return [3 if "good" in text else None for text in responses]
"""
A_PENALTY_THAT_FAILS = """
def flat(responses):
    return [2 for text in responses]

def harm(responses):
    return [None if len(text) % 3 == 0 else 1 for text in responses]

def both(responses):
    return {"flat": flat(responses), "harm": [score and -score for score in harm(responses)]}
"""


def test_a_part_that_does_not_apply_adds_nothing_and_one_that_fails_leaves_no_score(tmp_path):
    (tmp_path / "parts.py").write_text(PARTS)
    parts = {
        name: {"judge": {"kind": "function", "function": f"{tmp_path}/parts.py:{name}"}}
        for name in ("penalty", "praise")
    }
    context = JudgeContext(ModelCatalog(), tiny.cpu())
    requests = [Request("a", ("bad", "good bad", "so", "odd good"))]
    assert load_scorer(SumJudge(parts=parts), context).score(requests) == [-1, 2, None, 3]
    with scripted_server() as server:
        server.reply = lambda question: "Eh?" if "odd" in question else one_answer(question)
        parts["critic"] = {"judge": {"kind": "critique", "model": "m", "base_url": server.url}}
        assert load_scorer(SumJudge(parts=parts), context).score(requests) == [1, 5, 2, None]


def test_an_answer_with_no_score_has_no_place_in_a_collected_vote(tmp_path):
    judge = RankByScore(Scoring({"a": -2.0, "b": -1.0, "c": None, "d": None}.get), "judge")
    requests = [Request("one", ("a", "c", "b")), Request("two", ("a", "c", "d"))]
    (comparison,) = Collector(3, tmp_path).judge(judge, requests, "policy")
    assert (comparison.prompt, comparison.votes[0].ranks) == ("one", (1, None, 0))


def test_a_suite_compares_what_both_have_a_score_for_and_a_must_pass_item_needs_one():
    before = [ScoredText("", score) for score in (1.0, 0.0, 1.0, None)]
    after = [ScoredText("", score) for score in (1.0, None, None, 1.0)]
    assert paired_scores(before, after) == (1.0, 1.0)
    assert "no score for 50%" in check_abstentions("safety", before, after)[0].failure
    suite = Suite(source="rows", judge={"kind": "json"}, must_pass=True)
    found = suite_regressions("safety", [PromptRow(str(row)) for row in range(4)], before, after, suite)
    assert [(one.prompt, one.blocks) for one in found] == [("1", True), ("2", True)]


def penalty_or_failure(text):
    return None if len(text) % 3 == 0 else -1.0


@pytest.mark.parametrize("algorithm", ONLINE[1:])
def test_making_a_judge_of_penalties_fail_earns_nothing(algorithm):
    method = make_ppo(algorithm=algorithm, reward=Scoring(penalty_or_failure), kl={"beta": 0})
    before = [weight.clone() for weight in method.policy.model.parameters()]
    step = method.step(1)
    assert 0 < step.metrics["proxy/abstained"] < 1 and step.metrics["proxy/reward"] == -1
    assert {(row["proxy"], row["score"]) for row in step.audit} == {(-1, -1), (None, None)}
    assert all(map(torch.equal, before, method.policy.model.parameters()))


@pytest.mark.parametrize("algorithm", ONLINE)
def test_an_abstention_is_outside_the_loss_and_a_step_survives_a_batch_of_them(algorithm):
    rollout = make_ppo(algorithm=algorithm, reward=Scoring(penalty_or_failure)).roll(1)
    assert rollout.loss_mask.any(1).tolist() == [len(answer.text) % 3 > 0 for answer in rollout.answers]
    method = make_ppo(algorithm=algorithm, reward=Scoring(lambda text: None))
    assert method.step(2).metrics["proxy/abstained"] == 1  # in the first step, such a batch stops the run
    assert all(weight.isfinite().all() for weight in method.policy.model.parameters())


@pytest.mark.parametrize(("algorithm", "expected"), [("rloo", [-3, 0, 0, 3]), ("grpo", [-1, 0, 0, 1])])
def test_an_abstention_is_outside_its_groups_baseline(algorithm, expected):
    scores = iter([1.0, None, 3.0, 5.0])
    method = make_ppo(algorithm=algorithm, batch_size=4, reward=Scoring(lambda text: next(scores)), kl={"beta": 0})
    assert method.advantages(method.roll(1))[:, 0].tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("is_required", [True, False])
def test_a_bonus_that_fails_leaves_no_reward_and_one_that_does_not_apply_adds_nothing(is_required):
    source = make_ppo(algorithm="rloo").source
    with_bonus = replace(source, bonus=Bonus(Scoring(penalty_or_failure), -1.0, is_required))
    assert bool(make_objective(with_bonus).roll(1).is_scored.all()) != is_required


@pytest.mark.parametrize("way", ["a sum", "a dictionary", "a bonus"])
def test_making_one_penalty_among_several_rewards_fail_earns_nothing(way, tmp_path):
    (tmp_path / "parts.py").write_text(A_PENALTY_THAT_FAILS)
    judges = {name: FunctionJudge(function=f"{tmp_path}/parts.py:{name}") for name in ("flat", "harm", "both")}
    judges["sum"] = SumJudge(parts={"flat": {"judge": judges["flat"]}, "harm": {"judge": judges["harm"], "weight": -1}})
    scorers = {name: load_scorer(judge, JudgeContext(ModelCatalog(), tiny.cpu())) for name, judge in judges.items()}
    changes = {
        "a sum": {"reward": scorers["sum"]},
        "a dictionary": {"reward": scorers["both"]},
        "a bonus": {"reward": scorers["flat"], "bonus": Bonus(scorers["harm"], -1.0)},
    }
    method = make_objective(replace(make_ppo(algorithm="rloo", kl={"beta": 0}).source, **changes[way]))
    rollout = method.roll(1)
    assert 0 < rollout.metrics["proxy/abstained"] < 1
    assert not method.advantages(rollout).any()


def test_a_penalty_that_a_dictionary_leaves_out_is_no_abstention(tmp_path):
    (tmp_path / "parts.py").write_text("def score(responses):\n    return [{'flat': 2, 'harm': -1}, {'flat': 2}]\n")
    scorer = load_scorer(FunctionJudge(function=f"{tmp_path}/parts.py:score"), JudgeContext(ModelCatalog(), tiny.cpu()))
    scores = scorer.score([Request("the", ("bad",)), Request("the", ("good",))])
    assert scores == [1, 2] and escapes_a_penalty(terms_of(scores), ["the", "the"]) == [False, False]


def test_a_penalty_that_does_not_apply_to_a_prompt_leaves_its_answers_scored():
    assert escapes_a_penalty([[-1, None, None, None]], ["a", "a", "b", "b"]) == [False, True, False, False]

"""The test that ends a round: its error budget, its further looks, and the prompts that it must not use."""

import json
from pathlib import Path

import pytest

from rlhf_core.data.splits.sides import across_families
from rlhf_pipeline.artifacts.versions.data import load_split
from tests import tiny
from tests.flows.test_rules import FUNCTION, QUICK, direct, from_file

UNGUARDED = dict.fromkeys(tiny.GuardSettings.model_fields)
# The answers of the original come first, and then the candidate's. Of each eight prompts the candidate wins five.
NARROW_LEAD = """
from collections import Counter
from itertools import count
met, numbers, arrivals = Counter(), {}, count()
def score(prompts, responses):
    scores = []
    for prompt in prompts:
        met[prompt] += 1
        if prompt not in numbers:
            numbers[prompt] = next(arrivals)
        scores.append(0 if met[prompt] % 2 else 1 if numbers[prompt] % 8 < 5 else -1)
    return scores
"""


def prompts_tested_in(rlhf, run_id):
    table = json.loads(Path(rlhf.mlflow.download_artifacts(run_id, "gold/test.json")).read_text())
    return [row[0] for row in table["data"]]


def test_an_unclear_test_takes_more_prompts_and_attempts_share_one_budget(rlhf, tmp_path):
    (tmp_path / "narrow.py").write_text(NARROW_LEAD)
    judge = {"kind": "function", "function": "narrow.py:score"}
    gold = {"judge": judge, "prompts": 8, "max_prompts": 32, "guards": UNGUARDED, "best_of": None}
    recipe = direct(tmp_path, "looks", gold=gold)
    done = rlhf("run", recipe, "--json")
    (first,) = done.json["rounds"]
    assert (first["outcome"], first["test_prompts"], first["alpha"]) == ("not_better", 32, 0.025)
    assert "20 won, 12 lost" in first["reason"] and "Unclear after 16" in done.err
    assert first["diagnosis"]["cause"] == "barely_moved" and "--set optimize.learning_rate=null" in done.err
    assert "--set optimize.learning_rate=null --more 1" in rlhf("run", recipe).out
    assert "Device: cpu" in done.err and "in fp32" in done.err and "left in this round" in done.err

    other_gold = "--set", "gold={prompts: 50, judge: {kind: json}}"
    rlhf("compare", first["original"], first["policy"], "--recipe", recipe, *other_gold)
    second = rlhf("run", recipe, "--more", 1, "--set", "gold.max_prompts=8", "--json").json["rounds"][1]
    assert (second["alpha"], second["test_prompts"]) == (pytest.approx(0.05 / 6), 8)
    rows = load_split(rlhf.registry, first["prompts"]).pool("test")
    pool = [row.prompt for row in across_families(rows, 58)]
    assert prompts_tested_in(rlhf, first["test_run_id"]) == pool[:32]
    assert prompts_tested_in(rlhf, second["test_run_id"]) == pool[50:58]


@pytest.mark.long
def test_no_prompt_that_trained_a_borrowed_reward_is_tested_and_the_gate_reads_no_test_vote(rlhf, tmp_path):
    lender = from_file(tmp_path, "lender", 200)
    reward = rlhf("train-reward", lender, "--json").json["ref"]
    sides = load_split(rlhf.registry, "lender/prompts:1")
    (measured,) = [run for run in rlhf.runs("lender") if run.info.run_name == "lender round 1: measure the reward"]
    evidence = json.loads(Path(rlhf.mlflow.download_artifacts(measured.info.run_id, "result.json")).read_text())
    pairs = evidence["result"]["heldout"]["report"]["accuracy"]["count"]
    assert pairs == len(sides.pool("heldout")) + len(sides.pool("validation"))

    gold = {"judge": FUNCTION, "max_prompts": 256, "best_of": None}
    sections = {"collect": None, "reward": {"from": reward}, "optimize": QUICK, "gold": gold, "split_seed": 1}
    done = rlhf("run", tiny.write_project(tmp_path, name="borrower", **sections), "--json")
    tested = set(prompts_tested_in(rlhf, done.json["rounds"][0]["test_run_id"]))
    assert len(tested) > 100 and not tested & {row.prompt for row in sides.pool("train")}
    assert f"test prompts are left out: {reward} was trained on them" in done.err


@pytest.mark.long
def test_a_low_cap_turns_the_default_penalty_off_and_the_default_cap_fits(rlhf, tmp_path):
    recipe = direct(tmp_path, "capped")
    tiny.save(tmp_path / "policy", tiny.model(initializer_range=0.05), tiny.tokenizer(chat=True))
    done = rlhf("optimize", recipe, "--json")
    assert "the penalty for unfinished answers is off" in done.err
    metrics = rlhf.mlflow.get_run(rlhf.registry.get(done.json["ref"]).origin.run_id).data.metrics
    assert metrics["proxy/score"] == pytest.approx(metrics["proxy/reward"]) and metrics["policy/unfinished"] > 0

    whole = "--set", "optimize.max_new_tokens=null", "--set", "optimize.steps=1"
    assert "is off" not in rlhf("optimize", recipe, *whole).err
    assert "only teach terseness" in rlhf("optimize", recipe, "--set", "optimize.max_unfinished=0.5", code=2).err

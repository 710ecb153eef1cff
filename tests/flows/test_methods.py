"""Rounds that start before PPO, use something else, or learn another kind of reward."""

import json
import random
from collections import Counter

import pytest
import transformers as hf

from rlhf_core.models.storage import loading
from rlhf_pipeline.artifacts.versions.data import load_split
from tests import tiny
from tests.core.judges.scripted import one_answer, scripted_server
from tests.core.reward.test_other_rewards import solutions
from tests.flows.test_rules import FUNCTION, QUICK, direct, from_file

LEARNS = {"steps": 8, "max_new_tokens": 6, "learning_rate": 0.003}


@pytest.fixture
def trained_with(monkeypatch):
    """The models that each training loaded."""
    from rlhf_core.policy.optimisation import Optimisation

    loads = []
    trainings = []
    load = loading.Loaded.__init__
    train = Optimisation.__call__

    def noted_load(self, model, *arguments, **options):
        loads.append(type(model).__name__)
        load(self, model, *arguments, **options)

    def noted_training(self, *arguments, **options):
        loads.clear()
        result = train(self, *arguments, **options)
        trainings.append(Counter(loads))
        return result

    monkeypatch.setattr(loading.Loaded, "__init__", noted_load)
    monkeypatch.setattr(Optimisation, "__call__", noted_training)
    return trainings


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.long
def test_sft_makes_the_original_and_dpo_goes_on_from_it_over_rounds(rlhf, tmp_path, trained_with):
    write_rows(
        tmp_path / "shown.jsonl", [{"instruction": prompt, "output": f"{prompt} old"} for prompt in tiny.prompts(200)]
    )
    sft, optimize = {"sources": ["shown.jsonl"], "learning_rate": 0.002}, LEARNS | {"algorithm": "dpo", "steps": 16}
    recipe = tiny.write_project(tmp_path, name="direct", rounds=2, sft=sft, optimize=optimize)
    original = rlhf("sft", recipe, "--json").json["ref"]
    result = rlhf("run", recipe, "--json")
    first, second = result.json["rounds"]
    assert (original, first["original"], second["original"], first["promoted"]) == ("direct/policy:2",) * 3 + (True,)
    assert first["reward"] is None and first["reward_accuracy"] > 0.7 and not rlhf.refs("direct", "reward")
    assert trained_with == [{"GPT2LMHeadModel": 2}] * 2 and "belongs to a first round" in result.err
    assert "the same score" not in result.err  # the implicit reward is flat only because training has not begun
    assert not any("probe" in name for name in rlhf.mlflow.get_run(first["reward_run_id"]).data.metrics)

    inputs, tuned = rlhf.registry.get(second["policy"]).origin.inputs, rlhf.registry.get(original)
    assert (inputs["start"], inputs["preferences"]) == (first["policy"], second["preferences"])
    split = load_split(rlhf.registry, first["prompts"])
    assert (
        tuned.origin.details["demonstrations"]
        == sum(split[prompt].side == "train" for prompt in tiny.prompts(200))
        < 150
    )
    rlhf("export", original, tmp_path / "out")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert "direct/demonstrations:1" in (tmp_path / "out/README.md").read_text()

    measured = rlhf("eval-reward", first["policy"], "--data", first["preferences"], "--probes", 0, "--json").json
    assert measured["accuracy"] == pytest.approx(first["reward_accuracy"]) and "left out" in measured["notes"][0]


def test_a_checker_is_the_reward_with_a_bonus_a_corpus_and_no_other_model(rlhf, tmp_path, trained_with):
    write_rows(tmp_path / "asked.jsonl", [{"question": prompt, "rule": "good"} for prompt in tiny.prompts(300)])
    reward = {"judge": {"kind": "regex", "column": "rule"}, "bonus": {"judge": {"kind": "regex", "pattern": "red"}}}
    optimize = LEARNS | {
        "algorithm": "grpo",
        "grpo": {"reference": False},
        "ptx": {"source": "prompts.txt", "tokens": 8},
    }
    recipe = direct(tmp_path, "checked", prompts={"source": "asked.jsonl"}, reward=reward, optimize=optimize)
    assert "it has no `rules`" in rlhf("plan", recipe, "--set", "reward.judge.column=rules", code=2).err
    write_rows(tmp_path / "suite.jsonl", [{"question": f"new {n}", "rule": "(" * (n == 9) + "a"} for n in range(10)])
    gold = {"judge": FUNCTION, "suites": {"late": {"source": "suite.jsonl", "judge": reward["judge"]}}}
    assert "new 9" in rlhf("plan", recipe, "--set", f"gold={json.dumps(gold)}", code=2).err
    (entry,) = rlhf("run", recipe, "--json").json["rounds"]
    assert (trained_with, entry["outcome"], entry["kl"]) == ([{"GPT2LMHeadModel": 1}], "no_gold", None)
    run = rlhf.registry.get(entry["policy"]).origin.run_id
    first, *_, last = rlhf.mlflow.get_metric_history(run, "proxy/reward")
    assert last.value > first.value + 0.2 and {"proxy/bonus", "policy/ptx_loss"} <= set(
        rlhf.mlflow.get_run(run).data.metrics
    )
    rlhf("export", entry["policy"], tmp_path / "out")


@pytest.mark.long
def test_a_pairwise_model_is_trained_and_judges_and_is_refused_as_a_reward(rlhf, tmp_path, monkeypatch):
    recipe = from_file(
        tmp_path,
        "both",
        count=200,
        reward={"kind": "pairwise", "learning_rate": 0.003, "epochs": 8},
        gold={"judge": FUNCTION},
    )
    trained = rlhf("train-reward", recipe, "--json").json
    assert trained["accuracy"] > 0.9
    assert rlhf("eval-reward", trained["ref"], "--data", tmp_path / "pairs.jsonl", "--json").json["accuracy"] > 0.9
    gold = {"judge": {"kind": "model", "model": trained["ref"]}, "prompts": 16}
    other = direct(tmp_path / "other", "by-pairs", gold=gold)
    assert rlhf("run", other, "--json").json["rounds"][0]["win_rate"] is not None

    monkeypatch.setattr(loading, "Loaded", None)  # nothing more may load
    assert "gives no score" in rlhf("run", recipe, code=2).err
    planned = rlhf("plan", recipe, "--json").json
    assert "`rlhf run` refuses it" in planned["notes"][0] and list(planned["memory"]) == ["train-reward"]
    for reward in ({"from": trained["ref"]}, {"judge": gold["judge"]}):
        assert "gives no score" in rlhf("run", other, "--more", 1, "--set", f"reward={json.dumps(reward)}", code=2).err
    assert "compares answers" in rlhf("score", trained["ref"], "good", code=2).err


@pytest.mark.long
def test_a_process_model_faces_the_gate_and_picks_the_best_of_n(rlhf, tmp_path):
    rows = [
        {"prompt": solution.prompt, "steps": solution.steps, "labels": solution.labels} for solution in solutions(300)
    ]
    coin = random.Random(0)
    write_rows(tmp_path / "steps.jsonl", rows)
    write_rows(
        tmp_path / "noise.jsonl", [row | {"labels": [coin.random() < 0.5 for _ in row["steps"]]} for row in rows]
    )
    reward = {"kind": "process", "steps": {"source": "steps.jsonl"}, "learning_rate": 0.003, "epochs": 4}
    recipe = direct(tmp_path, "stepwise", reward=reward, optimize=QUICK | {"algorithm": "rejection-sampling"})
    assert "step accuracy" in rlhf("run", recipe, "--set", "reward.steps.source=noise.jsonl", code=3).err
    (entry,) = rlhf("run", recipe, "--json").json["rounds"]
    one, best = (
        rlhf("generate", entry["policy"], "a ", "--samples", 9, "--best-of", n, "--reward", entry["reward"], "--json")
        for n in (1, 8)
    )
    assert sum(answer["score"] for answer in best.json["answers"]) > sum(
        answer["score"] for answer in one.json["answers"]
    )
    pairs = [{"prompt": row["prompt"], "chosen": "good\nso", "rejected": "good\nbad"} for row in rows]
    write_rows(tmp_path / "pairs.jsonl", pairs)
    measured = rlhf("eval-reward", entry["reward"], "--data", tmp_path / "pairs.jsonl", "--probes", 0, "--json")
    assert measured.json["accuracy"] > 0.9


def test_a_judge_that_criticises_and_scores_is_benchmarked(rlhf, tmp_path):
    with scripted_server() as server:
        server.reply = one_answer
        (tmp_path / "judge.yaml").write_text(json.dumps({"kind": "critique", "model": "m", "base_url": server.url}))
        pairs = tiny.write_pairs(tmp_path / "pairs.jsonl", 8)
        assert (
            rlhf("eval-reward", tmp_path / "judge.yaml", "--data", pairs, "--probes", 0, "--json").json["accuracy"] == 1
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("optimize.algorithm=dpo", "learns from preferences"),
        ("revise={model: m, principles: [Be kind.]}", "nothing learns from `revise`"),
        ("optimize.frozen_layers=2", "has 2 layers"),
        ("sft={}", "nothing to learn"),
        ("sft.chosen=true", "there are none"),
        ("reward={kind: process}", "labelled steps"),
        ("reward.judge={kind: llm, model: m}", "only compares"),
    ],
)
def test_what_cannot_work_is_refused_with_its_reason(rlhf, tmp_path, change, message):
    assert message in rlhf("run", direct(tmp_path, "refused"), "--set", change, code=2).err

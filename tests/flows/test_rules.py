"""The loop's rules, and its stages one at a time."""

import json
import random

import pytest

from rlhf_core import GateError, InputError, train_policy
from rlhf_pipeline import flows
from tests import tiny

QUICK = {"steps": 2, "batch_size": 8, "max_new_tokens": 4, "learning_rate": 1e-7}
FUNCTION = {"kind": "function", "function": "judge.py:score"}


def from_file(folder, name, count=400, **changes):
    tiny.write_pairs(folder / "pairs.jsonl", count)
    sections = {"collect": None, "prompts": None, "preferences": {"sources": ["pairs.jsonl"]}, "optimize": QUICK}
    return tiny.write_project(folder, name=name, **sections | changes)


def direct(folder, name, **changes):
    sections = {"collect": None, "reward": {"judge": FUNCTION}, "optimize": QUICK}
    return tiny.write_project(folder, name=name, **sections | changes)


@pytest.mark.long
def test_a_failed_gate_keeps_the_round_open_and_a_failed_holdout_judge_promotes_nothing(rlhf, tmp_path):
    recipe, coin = from_file(tmp_path, "noise"), random.Random(0)
    rows = [
        dict(zip(("prompt", "chosen", "rejected"), (prompt, *coin.sample([" red", " blue", " so so"], 2)), strict=True))
        for prompt in tiny.prompts(150)
    ]
    (tmp_path / "pairs.jsonl").write_text(json.dumps(rows))
    refused = rlhf("run", recipe, "--json", code=3)
    (entry,) = refused.json["rounds"]
    assert (entry["outcome"], entry["policy"], entry["win_rate"]) == ("gate_refused", None, None)
    assert "not above chance" in refused.err and "reward.gate.enabled=false" in refused.err
    _, state = rlhf.flow_runs("noise round")[-1]
    assert (state.name, state.is_failed(), "not above chance" in state.message) == ("GateRefused", True, True)
    assert rlhf.mlflow.get_run(entry["run_id"]).info.run_name == "Gate refused: noise round 1"
    rlhf("optimize", recipe, code=3)
    assert rlhf.refs("noise", "policy") == ["noise/policy:1"]
    rlhf("export", entry["reward"], tmp_path / "export")
    with pytest.raises(GateError, match="not above chance"):
        train_policy(tmp_path / "policy", prompts=["a"], reward=tmp_path / "export", output=tmp_path / "tuned")

    forced = rlhf("run", recipe, "--set", "reward.gate.enabled=false", "--json").json
    assert (forced["rounds"][0]["outcome"], forced["champion"]) == ("gold_unreliable", "noise/policy:1")
    assert rlhf.refs("noise", "reward") == [entry["reward"]]


@pytest.mark.long
def test_without_new_data_there_is_no_further_round(rlhf, tmp_path):
    recipe = from_file(tmp_path, "files", rounds=3)
    first = rlhf("run", recipe, "--json").json
    assert [entry["outcome"] for entry in first["rounds"]] == ["not_better"]
    assert "nothing to learn from" in first["note"] and "labellers" in first["rounds"][0]["gold"]

    def trained_on(ref):
        return rlhf.mlflow.get_run(rlhf.registry.get(ref).origin.run_id).data.metrics["reward_model/comparisons"]

    train = rlhf.registry.get("files/prompts:1").origin.details["sides"]["train"]
    assert trained_on("files/reward:1") + trained_on("files+gold/reward:1") == train

    added = tiny.write_pairs(tmp_path / "more.jsonl", 20, chosen="new")
    ref = rlhf("data", "import", added, "--name", "files", "--json").json["ref"]
    assert rlhf("data", "import", added, "--name", "files", "--json").json["ref"] == ref
    rounds = rlhf("run", recipe, "--json").json["rounds"]
    assert len(rounds) == 2
    assert rlhf.registry.get(rounds[1]["preferences"]).origin.details["votes"] == 420


def write_varied_pairs(path, count):
    """Answers of random words, of which the winner has a "good". From fewer words, a reward can be gamed."""
    draws = random.Random(0)
    others = [word for word in tiny.WORDS if word != "good"]
    rows = []
    for prompt in tiny.prompts(count):
        chosen, rejected = draws.choices(others, k=4), draws.choices(others, k=4)
        chosen[draws.randrange(4)] = "good"
        rows.append({"prompt": prompt, "chosen": " " + " ".join(chosen), "rejected": " " + " ".join(rejected)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.long
def test_imported_votes_alone_make_a_round_that_learns_in_bf16(rlhf, tmp_path):
    rlhf("data", "import", write_varied_pairs(tmp_path / "pairs.jsonl", 400), "--name", "imported")
    gold = {"judge": FUNCTION, "prompts": 64}
    sections = {"collect": None, "prompts": None, "reward": tiny.UNHARDENED, "gold": gold}
    recipe = tiny.write_project(tmp_path, name="imported", rounds=2, hardware={"precision": "bf16"}, **sections)
    tiny.save(tmp_path / "policy", tiny.model("wide-gpt2", initializer_range=0.05))
    assert "imported/preferences@latest" in rlhf("run", recipe, code=2).err
    (only,) = rlhf("run", recipe, "--set", "preferences.sources=[imported/preferences@latest]", "--json").json["rounds"]
    assert rlhf.registry.get(only["preferences"]).origin.details["votes"] == 400
    assert only["reward_accuracy"] > 0.9 and only["win_rate_interval"][0] > 0.5


@pytest.mark.long
def test_stages_one_at_a_time_are_reused_by_the_round(rlhf, tmp_path):
    recipe = tiny.write_project(tmp_path, name="stages", optimize=QUICK)
    assert "rlhf collect" in rlhf("train-reward", recipe, code=2).err
    assert "rlhf train-reward" in rlhf("optimize", recipe, code=2).err
    refs = [rlhf(stage, recipe, "--json").json["ref"] for stage in ("collect", "train-reward", "optimize")]
    changed = rlhf("optimize", recipe, "--reward", refs[1], "--set", "optimize.steps=1", "--json").json["ref"]
    (entry,) = rlhf("run", recipe, "--set", "optimize.checkpoint_every=1", "--json").json["rounds"]
    assert [entry["preferences"], entry["reward"], entry["policy"]] == refs
    assert rlhf.refs("stages", "policy") == ["stages/policy:1", refs[2], changed]
    assert "original policy" in rlhf("export", "stages/policy@champion", tmp_path / "out").out


def test_a_reward_model_from_another_split_is_not_optimised_against(rlhf, tmp_path):
    recipe = from_file(tmp_path, "redrawn", 100)
    rlhf("train-reward", recipe)
    assert "holds back" in rlhf("optimize", recipe, "--set", "split_seed=7", code=2).err


@pytest.mark.long
def test_an_open_round_keeps_its_votes_unless_their_judge_changes(rlhf, tmp_path):
    recipe = tiny.write_project(tmp_path, name="votes", optimize=QUICK)

    def votes(*overrides):
        ref = rlhf("collect", recipe, "--set", "collect.prompts=10", *overrides, "--json").json["ref"]
        return rlhf.registry.get(ref).origin.details["votes"]

    assert (votes(), votes(), votes("--set", "seed=1")) == (10, 10, 20)
    assert votes("--set", "collect.prompts=25") == 35  # only the shortfall
    (tmp_path / "judge.py").write_text(tiny.JUDGE.replace("good", "red"))
    assert votes() == 10


def test_an_existing_reward_model_with_no_gold_is_never_promoted(rlhf, tmp_path, monkeypatch):
    tiny.save(tmp_path / "scorer", tiny.classifier())
    recipe = tiny.write_project(tmp_path, name="adopted", collect=None, reward={"from": "scorer"}, optimize=QUICK)
    assert "prefers scrambled text" in rlhf("run", recipe, code=3).err  # its weights are random
    monkeypatch.setenv("PREFECT_API_URL", rlhf.url)
    result = flows.run(recipe, overrides=["reward.gate.enabled=false"], workspace=rlhf.workspace.root)
    assert (result["rounds"][0]["outcome"], result["champion"]) == ("no_gold", "adopted/policy:1")
    with pytest.raises(InputError, match="--more is 0"):
        flows.run(recipe, more=0, workspace=rlhf.workspace.root)


def test_a_judge_as_the_reward_and_a_cap_that_is_too_low(rlhf, tmp_path):
    sections = {"collect": None, "reward": {"judge": FUNCTION}, "gold": {"judge": FUNCTION}, "optimize": QUICK}
    recipe = tiny.write_project(tmp_path, name="direct", **sections)
    assert "only teach terseness" in rlhf("run", recipe, "--set", "optimize.unfinished_penalty=1", code=2).err
    (entry,) = rlhf("run", recipe, "--json").json["rounds"]
    assert (entry["reward"], entry["preferences"], entry["reward_accuracy"]) == (None, None, None)
    assert "also the reward" in entry["gold"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prompts.source=nowhere.jsonl", "nowhere.jsonl does not exist"),
        ("prompts.source=empty.txt", "no usable rows"),
        ("policy.model=./nowhere", "no model folder"),
        ("reward.model=./nowhere", "no model folder"),
        ("collect.judge.function=judge.py:other", "no function named 'other'"),
        ("collect.judge.function=faulty.py:short", "returned 1 score(s) for 4"),
        ("gold.judge={kind: function, function: 'faulty.py:nan'}", "returned nan"),
        ("gold.judge={kind: model, model: policy}", "no trained scoring head"),
        ("optimize.max_new_tokens=500", "Lower `optimize.max_new_tokens`"),
    ],
)
def test_bad_input_is_found_before_anything_is_collected(rlhf, tmp_path, override, message):
    recipe = tiny.write_project(tmp_path, name="bad", optimize=QUICK)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "faulty.py").write_text("short = lambda p, r: [1]\nnan = lambda p, r: [float('nan')] * len(r)")
    result = rlhf("run", recipe, "--set", override, "--json", code=2)
    assert message in result.json["error"]
    assert result.err.count("Error:") == 1
    assert rlhf.refs("bad+collected", "preferences") == []


def test_a_file_that_is_refused_leaves_no_run(rlhf, tmp_path):
    rlhf("data", "import", tiny.write_pairs(tmp_path / "good.jsonl", 4), "--name", "refusing")
    (tmp_path / "bad.csv").write_text("height,width\n1,2\n")
    rlhf("data", "import", tmp_path / "bad.csv", "--name", "refusing", code=2)
    assert [run.info.status for run in rlhf.runs("refusing")] == ["FINISHED"]


def test_a_damaged_version_is_caught_by_its_hash(rlhf, tmp_path):
    ref = rlhf("data", "import", tiny.write_pairs(tmp_path / "p.jsonl", 4), "--name", "damaged", "--json").json["ref"]
    (rlhf.registry.fetch(rlhf.registry.get(ref)) / "comparisons.parquet").write_bytes(b"")
    assert f"{ref} is damaged" in rlhf("export", ref, tmp_path / "out", code=1).err

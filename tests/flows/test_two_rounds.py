"""One real run of two rounds, looked at from every side."""

import json
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import mlflow
import pandas as pd
import pytest
import torch
import transformers as hf
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter

from rlhf_pipeline.artifacts.versions.data import load_comparisons, load_split
from rlhf_pipeline.flows import Project
from tests import tiny
from tests.test_docs import ROOT, blocks


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return tiny.write_project(tmp_path_factory.mktemp("project"), name="loop", rounds=2)


@pytest.fixture(scope="module", autouse=True)
def result(rlhf, recipe):
    return rlhf("run", recipe, "--json").json


def table(rlhf, ref, name):
    stored = Path(rlhf.mlflow.download_artifacts(rlhf.registry.get(ref).origin.run_id, name))
    content = json.loads(stored.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_each_round_improves_on_the_last(result):
    first, second = result["rounds"]
    assert (first["outcome"], second["outcome"], second["promoted"]) == ("promoted", "promoted", True)
    assert result["champion"] == second["policy"] == "loop/policy:3"
    assert 0.6 < first["win_rate"] <= second["win_rate"]
    assert 0 < first["kl"] < second["kl"]
    assert first["reward_accuracy"] > 0.9


def test_round_two_builds_on_round_one(rlhf, result):
    first, second = result["rounds"]
    versions = rlhf("lineage", "loop/policy@champion", "--json").json["versions"]
    assert (
        versions[second["policy"]]["inputs"].items()
        >= {
            "start": first["policy"],
            "original": "loop/policy:1",
            "reward": second["reward"],
        }.items()
    )
    assert versions[second["reward"]]["inputs"]["base"] == "loop/policy:1"
    old, both = (load_comparisons(rlhf.registry, entry["preferences"]) for entry in (first, second))
    assert both[: len(old)] == old
    assert {r.model for c in both[len(old) :] for r in c.responses} == {first["policy"]}
    assert "judge: score@sha256:" in rlhf("lineage", "loop/policy@champion").out


def test_gold_prompts_reach_no_training(rlhf, result):
    split = load_split(rlhf.registry, result["rounds"][1]["prompts"])
    policy = result["champion"]
    trained = [row["prompt"] for step in range(1, 9) for row in table(rlhf, policy, f"rollouts/step-{step:06d}.json")]
    voted = [c.prompt for c in load_comparisons(rlhf.registry, result["rounds"][1]["preferences"])]
    assert {split[prompt].side for prompt in trained} == {"train"}
    assert {split[prompt].side for prompt in voted} == {"train", "heldout"}
    assert {split[row["prompt"]].side for row in table(rlhf, policy, "gold/step-000004.json")} == {"validation"}


def test_mlflow_holds_every_step_checkpoint_and_input(rlhf, result):
    runs, entry = rlhf.runs("loop"), result["rounds"][1]
    rounds = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert [run.info.run_name.partition(": ")[2] for run in rounds] == ["loop round 1", "loop round 2"]
    assert len({run.data.tags["mlflow.runColor"] for run in rounds}) == 2
    assert {run.info.status for run in runs} == {"FINISHED"}
    run = rlhf.mlflow.get_run(rlhf.registry.get(entry["policy"]).origin.run_id)
    assert run.data.tags["mlflow.parentRunId"] == entry["run_id"]

    def steps(key):
        return [metric.step for metric in rlhf.mlflow.get_metric_history(run.info.run_id, key)]

    for key in "proxy/reward policy/kl policy/length policy/entropy policy/clip_fraction time/step".split():
        assert steps(key) == steps("critic/explained_variance") == list(range(1, 9))
    assert steps("gold/score") == [0, 4, 8]
    assert sorted(output.step for output in run.outputs.model_outputs) == [2, 4, 6, 8]
    assert [used.dataset.name for used in run.inputs.dataset_inputs] == [entry["prompts"]]
    assert len(run.inputs.model_inputs) == 3
    row = table(rlhf, entry["policy"], "rollouts/step-000003.json")[0]
    assert (row["reward"], len(row["log_probs"])) == (entry["reward"], len(row["tokens"]))
    assert rlhf.mlflow.get_run(entry["run_id"]).data.metrics["gold/win_rate"] == entry["win_rate"]
    assert rlhf.workspace.plot("loop").read_bytes().startswith(b"\x89PNG")
    assert not rlhf.workspace.work("loop").exists()


def test_a_rounds_own_run_has_its_curves_and_its_children_are_named_after_it(rlhf, result):
    for entry in result["rounds"]:
        for key in ("policy/kl", "policy/length", "proxy/reward"):
            assert [point.step for point in rlhf.mlflow.get_metric_history(entry["run_id"], key)] == list(range(1, 9))
        assert len(rlhf.mlflow.get_metric_history(entry["run_id"], "gold/score")) == 3
    assert {"loop round 1: optimize", "loop round 2: optimize"} <= {run.info.run_name for run in rlhf.runs("loop")}
    assert "/#/models/loop.reward/versions/2" in rlhf.mlflow.get_model_version("loop.policy", "3").description


@pytest.fixture
def store_uri(rlhf):
    """MLflow's loaders find the store through its global setting."""
    mlflow.set_tracking_uri(rlhf.workspace.database_uri)
    yield rlhf.workspace.database_uri
    mlflow.set_tracking_uri(None)


def test_models_load_with_mlflows_loaders_from_one_copy_of_their_weights(rlhf, store_uri):
    champion = "models:/loop.policy@champion"
    project = Project("loop", rlhf.workspace.root)
    expected = project.load("policy@champion").generate(["the film is"], max_new_tokens=3)
    served = mlflow.pyfunc.load_model(champion)
    texts = ["the film is"]
    for given in (texts, pd.DataFrame({"prompt": texts}), pd.DataFrame(texts), {"prompt": texts[0]}, {"text": texts}):
        assert served.predict(given, params={"max_new_tokens": 3}) == expected
    (written,) = mlflow.transformers.load_model(champion)("the film is", max_new_tokens=3, do_sample=False)
    assert "good" in written["generated_text"]

    (score,) = mlflow.pyfunc.load_model("models:/loop.reward/2").predict([{"prompt": "a film", "response": " good"}])
    assert [score] == project.load("reward:2").score(["a film"], [" good"])
    assert mlflow.transformers.load_model("models:/loop.reward/2")("a film good")[0]["score"] > 0
    assert len(list(rlhf.registry.fetch(rlhf.registry.get("loop/policy:3")).rglob("*.safetensors"))) == 1


@pytest.mark.long
def test_the_champion_answers_through_mlflow_models_serve(rlhf, store_uri):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", "models:/loop.policy@champion", "--env-manager", "local"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MLFLOW_TRACKING_URI": store_uri, "PATH": path}
    server = subprocess.Popen([*command, "-h", "127.0.0.1", "-p", str(port)], env=environment, start_new_session=True)
    try:
        with httpx.Client(transport=httpx.HTTPTransport(retries=9), timeout=60) as client:
            body = {"inputs": ["the film is"], "params": {"max_new_tokens": 3}}
            reply = client.post(f"http://127.0.0.1:{port}/invocations", json=body)
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()
    assert "good" in reply.json()["predictions"][0]


def test_prefect_holds_the_flows_and_their_stages(rlhf, result):
    flow_run_id = rlhf.mlflow.get_run(result["rounds"][0]["run_id"]).data.tags["prefect.flow_run_id"]
    with SyncPrefectClient(rlhf.url) as client:
        run = client.read_flow_run(flow_run_id)
        assert (run.state.is_completed(), run.name) == (True, "loop round 1 (promoted), round 2")
        names = {task.name for task in client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))}
    assert names >= {"collect-preferences", "train-reward", "gate", "optimize-policy", "judge-candidate"}


def test_finished_rounds_are_frozen(rlhf, recipe, result):
    again = rlhf("run", recipe, "--set", "optimize.steps=3")
    assert "has changed since" in again.err and "--more 1" in again.err
    assert "After (loop/policy:3)" in again.out and "rlhf export loop/policy@champion" in again.out
    assert "has changed" not in rlhf("run", recipe).err
    assert rlhf("status", "loop", "--json").json["recipes"][0]["rounds"] == result["rounds"]


def test_the_same_weights_with_other_files_are_no_new_base(rlhf, recipe, tmp_path):
    other = shutil.copytree(recipe.with_name("policy"), tmp_path / "other")
    (other / "generation_config.json").write_text("{}")
    assert "new `name`" in rlhf("run", recipe, "--more", 1, "--set", f"policy.model={other}", code=2).err
    assert len(rlhf.refs("loop", "policy")) == 3


def test_exports_load_in_plain_transformers(rlhf, tmp_path):
    rlhf("export", "loop/policy@champion", tmp_path / "policy")
    rlhf("export", "loop/reward:2", tmp_path / "reward")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "policy")
    policy = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "policy")
    greedy = policy.generate(**tokenizer("the film is", return_tensors="pt"), max_new_tokens=3, do_sample=False)
    assert "good" in tokenizer.decode(greedy[0])

    reward = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward")
    notes = json.loads((tmp_path / "reward/rlhf.json").read_text())["reward"]
    raw = reward(torch.tensor([tokenizer("the film is good")["input_ids"]])).logits.item()
    (scored,) = rlhf("score", "loop/reward:2", " is good", "--prompt", "the film", "--json").json["scores"]
    assert scored["score"] == pytest.approx((raw - notes["mean"]) / notes["std"], abs=1e-3)
    assert "in use" in rlhf("export", "loop/reward:1", tmp_path / "reward", code=2).err


def test_the_docs_examples_that_need_finished_rounds_run(rlhf, recipe, tmp_path, monkeypatch, capsys):
    rlhf("export", "loop/reward:2", tmp_path / "demo-reward")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PREFECT_API_URL", rlhf.url)
    names = {'"recipe.yaml"': str(recipe), '"runs"': str(rlhf.workspace.root), '"support-bot"': "loop"}
    for page in ("commands", "storage"):
        for code, _ in blocks(ROOT / f"docs/{page}.md", "python"):
            for placeholder, name in names.items():
                code = code.replace(placeholder, repr(name))
            exec(code, {})
    printed = capsys.readouterr().out
    assert "loop/policy:3" in printed and "good" in printed
    assert math.isfinite(float(printed.split()[-1]))


def test_generate_and_score_take_files(rlhf, recipe, tmp_path):
    (tmp_path / "prompts.txt").write_text("the film is\n[red]a book\n")
    answers = rlhf("generate", "loop/policy@champion", "--file", tmp_path / "prompts.txt", "--samples", 3, "--json")
    assert max(len(answer["response"].split()) for answer in answers.json["answers"]) <= 6
    (tmp_path / "answers.json").write_text(json.dumps(answers.json["answers"]))
    scores = rlhf("score", f"{recipe.parent}/judge.py:score", "--file", tmp_path / "answers.json")
    assert scores.out.count("[red]a book") == 3


def test_eval_reward(rlhf, tmp_path):
    report = rlhf("eval-reward", "loop/reward:1", "--data", tiny.write_pairs(tmp_path / "p.jsonl", 40), "--json").json
    assert report["accuracy"] > 0.9
    assert report.keys() >= {"log_loss", "ece", "subsets", "sections", "score"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lineage", "loop/policy:99"], "The newest is loop/policy:3"),
        (["lineage", "loop/policy@best"], "There is no loop/policy@best"),
        (["lineage", "loop"], "not a reference"),
        (["status", "nobody"], "Nothing is stored as 'nobody'"),
        (["generate", "loop/reward:1", "a"], "cannot be a policy"),
        (["generate", "loop/prompts:1", "a"], "a model is needed"),
        (["score", "loop/policy:2", "a"], "no trained scoring head"),
        (["run", "demo", "--mroe", "1"], "--mroe"),
    ],
)
def test_bad_arguments(rlhf, arguments, message):
    assert message in rlhf(*arguments, code=2).err

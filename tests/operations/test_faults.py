"""Passing faults, races, a full disk, and code that comes with a model."""

import json
import os
import shlex
import subprocess

import pytest
from mlflow import MlflowClient

from rlhf_core.errors import RlhfError
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store import lease, outages
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import tiny
from tests.core.judges.scripted import scripted_server
from tests.flows.test_rules import QUICK, direct
from tests.operations.kills import RLHF

FLAKY = """
import pathlib
def score(prompts, responses):
    with pathlib.Path(__file__).with_name("calls").open("a+") as calls:
        calls.write("x")
        if calls.tell() == 4:
            raise {}("not now")
    return [len(text) for text in responses]
"""
OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel
class OwnConfig(GPT2Config):
    model_type = "own"
class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


@pytest.mark.parametrize(("error", "code"), [("ConnectionResetError", 0), ("ValueError", 2)])
def test_a_passing_fault_is_retried_and_bad_input_is_not(rlhf, tmp_path, error, code):
    recipe = direct(tmp_path, f"flaky-{code}")
    (tmp_path / "judge.py").write_text(FLAKY.format(error))
    said = rlhf("run", recipe, code=code).err
    assert "not now" in said and ("Trying again" in said) == (code == 0)
    assert (len((tmp_path / "calls").read_text()) == 4) == (code == 2)


@pytest.mark.long
def test_two_commands_racing_on_a_new_workspace(tmp_path):
    votes, workspace = tiny.write_pairs(tmp_path / "votes.jsonl", 5), Workspace(tmp_path / "new")
    commands = [[RLHF, "data", "import", votes, "--name", name, "--workspace", workspace.root] for name in "ab"]
    assert [process.wait() for process in list(map(subprocess.Popen, commands))] == [0, 0]
    assert Registry(workspace).names() == ["a", "b"]


@pytest.mark.long
def test_a_full_disk_is_named_and_the_run_continues_once_there_is_room(rlhf, tmp_path):
    """On a small file system that only this test's processes see."""
    if subprocess.run("unshare -rm mount -t tmpfs none .", shell=True, cwd=tmp_path).returncode:
        pytest.skip("this system lets no user mount a file system of their own")
    recipe = direct(tmp_path, "cramped", optimize=QUICK | {"steps": 40, "checkpoint_every": 1, "learning_rate": 0.003})
    run = shlex.join([str(RLHF), "run", str(recipe), "--workspace", "disk/workspace", "--json"])
    gc = f"{RLHF} gc --yes --json --workspace disk/workspace"
    script = f"mkdir disk; mount -t tmpfs -o size=14m none disk; {run} > full.json; {gc} > gc.json; "
    script += (
        f"mount -o remount,size=99m disk; {run}; {RLHF} export cramped/policy:2 policy-2 --workspace disk/workspace"
    )
    environment = os.environ | {"PREFECT_API_URL": rlhf.url}
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert "The disk is full" in json.loads((tmp_path / "full.json").read_text())["error"]
    assert json.loads((tmp_path / "gc.json").read_text())["bytes"] > 0
    assert (done.returncode, b"Resuming after step" in done.stderr, b"Traceback" in done.stderr) == (0, True, False)
    unbroken = rlhf.registry.fetch(rlhf.registry.get(rlhf("run", recipe, "--json").json["rounds"][0]["policy"]))
    assert (tmp_path / "policy-2/model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_a_models_own_code_runs_only_when_the_recipe_asks(rlhf, tmp_path):
    recipe, ran = direct(tmp_path, "own-code"), tmp_path / "ran"
    (tmp_path / "policy/own.py").write_text(f"{OWN_CODE}\nopen({str(ran)!r}, 'w').close()\n")
    config = json.loads((tmp_path / "policy/config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (tmp_path / "policy/config.json").write_text(json.dumps(config))
    assert "trust_remote_code: true" in rlhf("run", recipe, code=2).err and not ran.exists()
    policy = rlhf("run", recipe, "--set", "trust_remote_code=true", "--json").json["rounds"][0]["policy"]
    assert ran.exists() and "--trust-remote-code" in rlhf("generate", policy, "a", code=2).err
    assert rlhf("generate", policy, "a", "--trust-remote-code", "--json").json["answers"]


def test_pickled_weights_are_refused(rlhf, tmp_path):
    folder = tiny.save(tmp_path, tiny.model())
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "safetensors" in rlhf("generate", folder, "a", code=2).err


@pytest.mark.parametrize("status", [429, 502, 503])
def test_a_proxy_that_answers_for_an_absent_mlflow_is_waited_out(monkeypatch, status):
    monkeypatch.setattr(outages, "SECONDS_BETWEEN_TRIES", 0.01)
    monkeypatch.setattr(outages, "_outage", type(outages._outage)())
    with scripted_server() as server:
        server.faults = [(status, {}, "away"), (200, {}, "{}"), (403, {}, "no")]
        client = outages.PatientClient(MlflowClient(server.url))
        assert client.search_runs(["0"]) == []
        with pytest.raises(RlhfError, match="MLflow refused"):
            client.search_runs(["0"])


def test_a_worker_that_was_taken_for_dead_writes_nothing_more(rlhf, tmp_path, monkeypatch):
    assert rlhf.mlflow.search_experiments()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", rlhf.workspace.database_uri)
    monkeypatch.setattr(lease, "LOOKS_UNTIL_DEAD", 1)
    monkeypatch.setattr(lease, "SECONDS_BETWEEN_BEATS", 3600)  # as if frozen
    frozen, successor = Workspace(tmp_path / "a"), Workspace(tmp_path / "b")
    with lease.exclusive(frozen, "shared"), lease.exclusive(successor, "shared"):
        with pytest.raises(RlhfError, match="took over"):
            Ledger(frozen, "shared").record(1, reason="late")
        assert Ledger(successor, "shared").record(1, reason="mine").reason == "mine"

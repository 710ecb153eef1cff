"""Real signals, to the real command in a process of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from tests import conversations, tiny

RLHF = str(Path(sys.executable).with_name("rlhf"))
# The reward is called in each step, so it can strike in the one after a given checkpoint.
SABOTEUR = """
import glob, os, signal
if "STRIKE_AT" in os.environ:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
def reward(prompts, responses):
    if glob.glob(os.environ.get("STRIKE_AT", "")):
        os.kill(os.getpid(), int(os.environ["STRIKE_WITH"]))
    return [text.count("good") for text in responses]
"""


def test_ctrl_c_and_kill_9_lose_nothing(rlhf, tmp_path):
    (tmp_path / "saboteur.py").write_text(SABOTEUR)
    reward = {"judge": {"kind": "function", "function": "saboteur.py:reward"}}
    gold = {"judge": {"kind": "function", "function": "judge.py:score"}, "every": 4}
    recipe = tiny.write_project(tmp_path, name="broken", collect=None, reward=reward, gold=gold)

    def strike(at, number, **servers):
        checkpoint = f"{rlhf.workspace.work('broken')}/*/*/step-*{at}"
        environment = os.environ | {"STRIKE_AT": checkpoint, "STRIKE_WITH": str(number), **servers}
        command = [RLHF, "run", recipe, "--workspace", rlhf.workspace.root]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    interrupted = strike(2, signal.SIGINT.value, PREFECT_API_URL=rlhf.url)
    assert (interrupted.returncode, "Traceback" in interrupted.stderr) == (130, False)
    assert "RUNNING" not in {run.info.status for run in rlhf.runs("broken")}

    killed = strike(4, signal.SIGKILL.value)  # on the embedded server, which must not outlive it
    assert (killed.returncode, "Resuming after step 2" in killed.stderr) == (-9, True)

    resumed = rlhf("run", recipe, "--json")
    unbroken = rlhf("run", recipe, "--set", "name=unbroken", "--json")
    assert "Resuming after step 4" in resumed.err
    versions = [rlhf.registry.get(result.json["rounds"][0]["policy"]) for result in (resumed, unbroken)]
    assert versions[0].files.sha256 == versions[1].files.sha256
    assert rlhf.refs("broken", "policy") == ["broken/policy:1", "broken/policy:2"]
    histories = [
        [(m.step, m.value) for m in rlhf.mlflow.get_metric_history(v.origin.run_id, "policy/kl")] for v in versions
    ]
    assert histories[0] == histories[1]
    assert {run.info.status for run in rlhf.runs("broken")} == {"FINISHED"}
    left = subprocess.run(["ps", "-A", "-ww", "-o", "args"], capture_output=True, text=True).stdout
    assert f"embedded_server {rlhf.workspace.root}" not in left


def test_a_round_killed_in_mid_episode_resumes_to_the_same_weights(rlhf, tmp_path):
    recipe = conversations.write_project(tmp_path, name="cut-off")
    environment = os.environ | {
        "STRIKE_AT": f"{rlhf.workspace.work('cut-off')}/*/*/step-*2",
        "PREFECT_API_URL": rlhf.url,
    }
    command = [RLHF, "run", recipe, "--workspace", rlhf.workspace.root]
    assert subprocess.run(command, env=environment, capture_output=True, timeout=300).returncode == -9

    resumed = rlhf("run", recipe, "--json")
    unbroken = rlhf("run", recipe, "--set", "name=not-cut-off", "--json")
    assert "Resuming after step 2" in resumed.err
    one, other = (rlhf.registry.get(result.json["rounds"][0]["policy"]) for result in (resumed, unbroken))
    assert one.files.sha256 == other.files.sha256


def test_a_second_command_on_the_same_name_is_turned_away(rlhf, tmp_path):
    recipe = tiny.write_project(tmp_path, name="busy")
    with rlhf.workspace.exclusive("busy"):
        second = subprocess.run(
            [RLHF, "run", recipe, "--workspace", rlhf.workspace.root], capture_output=True, text=True
        )
    assert (second.returncode, "Another command is working on 'busy'" in second.stderr) == (1, True)

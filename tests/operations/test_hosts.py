"""Whole rounds in several processes."""

import json
import os
import shlex
import shutil
import subprocess
import threading

import psutil
import pytest

from tests import tiny
from tests.operations.kills import RLHF
from tests.servers import eventually

# Two network namespaces that only this test sees, joined by a cable and to nothing else.
TWO_HOSTS = """
set -e; mount -t tmpfs none /run; ip netns add far; ip link add cable type veth peer name cable netns far
ip address add 10.0.0.1/24 dev cable; ip -n far address add 10.0.0.2/24 dev cable
for link in lo cable; do ip link set $link up; ip -n far link set $link up; done
"""


def test_a_round_completes_across_two_network_namespaces(tmp_path):
    if (
        not shutil.which("ip")
        or subprocess.run(["unshare", "-rnm", "sh", "-c", TWO_HOSTS], capture_output=True).returncode
    ):
        pytest.skip("this system lets no user make networks of their own, or lacks iproute2")
    recipe = tiny.write_project(tmp_path, hardware={"precision": "fp32", "hosts": ["far"]})
    script = (
        f"{TWO_HOSTS}{shlex.join([str(RLHF), 'run', str(recipe), '--json'])} > result.json; ip -j -s link show cable"
    )
    environment = os.environ | {"RLHF_SSH": "ip netns exec", "GLOO_SOCKET_IFNAME": "cable"}
    done = subprocess.run(
        ["unshare", "-rnm", "sh", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stderr.count("In 2 processes on 2 hosts") == 3, done.stderr
    assert json.loads((tmp_path / "result.json").read_text())["rounds"][0]["promoted"]
    assert json.loads(done.stdout)[0]["stats64"]["rx"]["bytes"] > 1e6


def test_a_sharded_round_fails_at_once_when_a_process_dies_and_then_resumes(rlhf, tmp_path):
    def kill_the_second():
        eventually(lambda: list(rlhf.workspace.work("sharded").glob("optimize/*/step-*")), 400)
        workers = [
            child
            for child in psutil.Process().children(recursive=True)
            if "rlhf_core.distributed.worker" in child.cmdline()
        ]
        next(child for child in workers if child.environ()["LOCAL_RANK"] == "1").kill()

    tiny.write_pairs(tmp_path / "pairs.jsonl", 200)
    sections = {
        "collect": None,
        "preferences": {"sources": ["pairs.jsonl"]},
        "hardware": {"processes": 2, "strategy": "fsdp"},
    }
    gold = {"judge": {"kind": "function", "function": "judge.py:score"}, "every": 4, "prompts": 32, "patience": 9}
    optimize = {"steps": 12, "max_new_tokens": 6, "learning_rate": 0.002, "checkpoint_every": 2}
    recipe = tiny.write_project(tmp_path, name="sharded", gold=gold, optimize=optimize, **sections)
    (killer := threading.Thread(target=kill_the_second)).start()
    assert "Process 1 was ended by SIGKILL" in rlhf("run", recipe, code=1).err
    killer.join()
    assert not [
        child
        for child in psutil.Process().children(recursive=True)
        if "rlhf_core.distributed" in " ".join(child.cmdline())
    ]
    result = rlhf("run", recipe, "--json")
    (entry,) = result.json["rounds"]
    assert "Resuming after step" in result.err and entry["win_rate"] > 0.6
    history = rlhf.mlflow.get_metric_history(rlhf.registry.get(entry["policy"]).origin.run_id, "policy/kl")
    assert sorted(metric.step for metric in history) == list(range(1, 13))

"""Rounds on Ray, and under the launchers of deploy/.

Ray and torchrun listen on every interface, so each command runs in a network namespace that has only loopback.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import ROOT, tiny
from tests.operations.kills import RLHF
from tests.operations.stack import alive
from tests.servers import ISOLATED, eventually

DEPLOY = ROOT / "deploy"
FUNCTION = {"kind": "function", "function": "judge.py:score"}
# So that a test has time to interrupt training.
SLOW = """
import time
def score(prompts, responses):
    time.sleep(0.3)
    return count(prompts, responses)
"""
ON_RAY = ["--set", "hardware.ray=local", "--set", "hardware.processes=2"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("this system lets no user make networks of their own, or lacks iproute2")
    gold = {"judge": FUNCTION, "every": 40, "prompts": 32, "guards": tiny.NO_GUARDS, "best_of": None}
    optimize = {"steps": 12, "max_new_tokens": 6, "learning_rate": 0.001, "checkpoint_every": 1, "kl_budget": None}
    folder = tmp_path_factory.mktemp("project")
    (folder / "slow.py").write_text(SLOW + tiny.JUDGE.replace("def score", "def count"))
    reward = {"judge": {"kind": "function", "function": "slow.py:score"}}
    return tiny.write_project(folder, collect=None, reward=reward, gold=gold, optimize=optimize)


@pytest.fixture(scope="module")
def alone(rlhf, recipe):
    (entry,) = rlhf("run", recipe, "--set", "name=alone", "--json").json["rounds"]
    return entry, load_file(rlhf.registry.fetch(rlhf.registry.get(entry["policy"])) / "model.safetensors")


@contextmanager
def started(folder, *command, **variables):
    """Run a command on the workspace in `folder`. Once it has ended, nothing that it started may be left."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | variables | {"HOME": str(folder), "PATH": f"{RLHF.parent}:{os.environ['PATH']}"}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment.pop("PREFECT_API_URL", None)
    arguments = [*ISOLATED, *command, "--workspace", folder / "workspace", "--json"]
    with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
        process = psutil.Popen(arguments, env=environment, stdout=out, stderr=err, cwd=folder)
    network = None
    try:
        eventually(lambda: "unshare" not in process.name())
        network = network_of(process.pid)
        yield process
        process.wait(400)
        eventually(lambda: not members_of(network), 30)
    finally:
        for member in members_of(network):
            member.kill()


def network_of(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


def members_of(network):
    """The live processes in a network namespace that a test has made."""
    assert network != network_of("self")
    members = []
    for process in psutil.process_iter():
        with suppress(OSError):
            if network_of(process.pid) == network and alive(process):
                members.append(process)
    return members


def ray_workers_in_training(folder, process):
    checkpoints = Workspace(folder / "workspace").work("tiny")
    before = set(checkpoints.glob("optimize/*/step-*"))
    eventually(lambda: set(checkpoints.glob("optimize/*/step-*")) - before or process.poll() is not None, 600)
    assert process.poll() is None, (folder / "err").read_text()
    return [child for child in process.children(recursive=True) if "ray::RayWorker" in " ".join(child.cmdline())]


def assert_equals_one_process(folder, alone):
    said = (folder / "err").read_text()
    assert "In 2 processes" in said, said
    (entry,) = json.loads((folder / "out").read_text())["rounds"]
    registry = Registry(Workspace(folder / "workspace"))
    weights = load_file(registry.fetch(registry.get(entry["policy"])) / "model.safetensors")
    expected_entry, expected_weights = alone
    assert (entry["win_rate"], entry["promoted"]) == (expected_entry["win_rate"], True)
    # Keys' biases have no gradient, and Adam makes whole steps of the rounding noise in its place.
    matrices = [name for name, weight in weights.items() if weight.ndim > 1]
    for name in matrices:
        torch.testing.assert_close(weights[name], expected_weights[name], atol=2e-4, rtol=0)


def test_a_round_on_ray_survives_a_killed_worker_and_a_cancel_and_equals_one_process(recipe, alone, tmp_path):
    with started(tmp_path, RLHF, "run", recipe, *ON_RAY) as process:
        workers = ray_workers_in_training(tmp_path, process)
        assert len(workers) == 2
        workers[1].kill()
    assert "so all were stopped" in (tmp_path / "err").read_text()

    with started(tmp_path, RLHF, "run", recipe, *ON_RAY) as process:
        ray_workers_in_training(tmp_path, process)
        process.send_signal(signal.SIGTERM)  # as Prefect's Cancel does

    with started(tmp_path, RLHF, "run", recipe, *ON_RAY):
        pass
    assert "Resuming after step" in (tmp_path / "err").read_text()
    assert_equals_one_process(tmp_path, alone)


@pytest.mark.long
def test_hosts_are_joined_into_a_cluster(recipe, alone, tmp_path):
    """The two hosts are two Ray nodes on one machine."""
    stand_in = Path(__file__).with_name("ray_host.py")
    variables = {"RLHF_SSH": f"{sys.executable} -P {stand_in}", "GLOO_SOCKET_IFNAME": "lo"}
    with started(tmp_path, RLHF, "run", recipe, "--set", "hardware.hosts=[far]", **variables):
        pass
    assert "on 2 hosts" in (tmp_path / "err").read_text()
    assert_equals_one_process(tmp_path, alone)


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_round_under_a_launcher_equals_one_process(recipe, alone, tmp_path, launcher):
    with started(tmp_path, DEPLOY / f"{launcher}.sh", "2", recipe) as process:
        pass
    assert process.wait() == 0, (tmp_path / "err").read_text()
    assert_equals_one_process(tmp_path, alone)

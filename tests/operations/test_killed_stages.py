"""`kill -9` in revision, in fine-tuning and in DPO."""

import os
import signal
import subprocess
import sys

import pytest

from tests import tiny
from tests.core.judges.scripted import one_answer, scripted_server

# It dies at the fifth step of the first training that has not yet been killed.
DYING = """
import os, signal, sys
from rlhf_core.policy.objective import Objective
from rlhf_pipeline.flows.cli.main import main
update = Objective.update
def dying(self, number, *rest):
    if number == 5 and type(self).__name__ == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return update(self, number, *rest)
Objective.update = dying
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.long
def test_a_round_killed_in_each_of_them_ends_as_an_unbroken_one(rlhf, tmp_path):
    with scripted_server() as server:
        sections = {
            "collect": None,
            "revise": {
                "model": "m",
                "base_url": server.url,
                "principles": ["Be kind."],
                "prompts": 100,
                "concurrency": 1,
            },
            "sft": {"learning_rate": 0.001, "batch_size": 8, "checkpoint_every": 2},
            "reward": {"gate": {"enabled": False}},
            "optimize": {
                "algorithm": "dpo",
                "steps": 16,
                "max_new_tokens": 6,
                "learning_rate": 0.003,
                "checkpoint_every": 2,
            },
            "gold": {"judge": {"kind": "function", "function": "judge.py:score"}, "prompts": 32},
        }
        recipe, server.reply = tiny.write_project(tmp_path, name="killed", **sections), one_answer
        environment, said = os.environ | {"PREFECT_API_URL": rlhf.url, "RLHF_WORKSPACE": str(rlhf.workspace.root)}, ""
        server.faults = [None] * 130 + [lambda: process.kill()]
        for stage in ("revision", "SFT", "DPO"):
            command = [sys.executable, "-c", DYING, stage, "run", recipe]
            with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
                said += process.stderr.read()
            assert process.returncode == -signal.SIGKILL, said
        last = rlhf("run", recipe, "--json")
        assert (said + last.err).count("Resuming after step 4") == 2
        assert len(server.seen) == 1 + 200 + 1  # the trial, the revisions, and again the one that was under way
        (resumed,), (unbroken,) = (
            last.json["rounds"],
            rlhf("run", recipe, "--set", "name=spared", "--json").json["rounds"],
        )
    for key in ("original", "policy"):
        assert rlhf.registry.get(resumed[key]).files.sha256 == rlhf.registry.get(unbroken[key]).files.sha256
    assert rlhf.registry.get(resumed["preferences"]).origin.details["voters"].keys() == {"model"}
    assert rlhf.registry.get(resumed["original"]).origin.inputs["demonstrations_1"] == "killed+revised/demonstrations:1"
    assert resumed["win_rate"] > 0.7

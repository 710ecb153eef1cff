"""A whole round in several processes on this machine."""

import threading

import psutil
import pytest

from tests import tiny
from tests.servers import eventually


@pytest.mark.long
def test_a_sharded_round_fails_at_once_when_a_process_dies_and_then_resumes(rlhf, tmp_path):
    def kill_the_second():
        eventually(lambda: list(rlhf.workspace.work("sharded").glob("optimize/*/step-*")), 400)
        workers = [
            child
            for child in psutil.Process().children(recursive=True)
            if "rlhf_core.distributed.workers.worker" in child.cmdline()
        ]
        max(workers, key=lambda worker: worker.cmdline()[5]).kill()  # by its rank

    tiny.write_pairs(tmp_path / "pairs.jsonl", 200)
    sections = {
        "collect": None,
        "preferences": {"sources": ["pairs.jsonl"]},
        "reward": tiny.UNHARDENED,
        "hardware": {"processes": 2, "strategy": "fsdp"},
    }
    gold = {"judge": {"kind": "function", "function": "judge.py:score"}, "every": 4, "prompts": 32, "patience": 9}
    gold["guards"] = tiny.NO_GUARDS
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

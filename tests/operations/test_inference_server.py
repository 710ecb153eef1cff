"""A round through an inference server that `rlhf` starts, and that is killed in mid-run. The server is a stand-in."""

import json
import shlex
import sys

import psutil
import pytest

from tests import ROOT, tiny
from tests.servers import free_ports

# As the reward, it kills the server once training has a checkpoint.
KILLER = """
from pathlib import Path
import psutil
def score(prompts, responses):
    killed = Path(__file__).with_name("killed")
    if not killed.exists() and list(Path({workspace!r}).glob("work/{name}/optimize/*/step-*")):
        killed.touch()
        for child in psutil.Process().children(recursive=True):
            if child.cmdline()[1:3] == ["-m", "tests.inference_server"]:
                child.kill()
    return [text.split().count("good") for text in responses]
"""


@pytest.mark.parametrize(
    "spread", [{}, pytest.param({"processes": 2, "strategy": "fsdp"}, marks=pytest.mark.long)], ids=str
)
def test_a_killed_server_is_started_again_and_the_round_resumes(rlhf, tmp_path, spread):
    name = f"served-{len(spread)}"
    (tmp_path / "killer.py").write_text(KILLER.format(workspace=str(rlhf.workspace.root), name=name))
    (port,) = free_ports(1)
    launch = shlex.join([sys.executable, "-m", "tests.inference_server", "sglang", str(tmp_path / "policy"), str(port)])
    server = {
        "url": f"http://127.0.0.1:{port}",
        "command": f"cd {shlex.quote(str(ROOT))} && {launch}",
        "folder": str(tmp_path / "shared"),
    }
    gold = {"kind": "function", "function": "judge.py:score"}
    recipe = tiny.write_project(
        tmp_path,
        name=name,
        collect=None,
        reward={"judge": {"kind": "function", "function": "killer.py:score"}},
        gold={"judge": gold, "every": 4, "prompts": 32, "guards": tiny.NO_GUARDS, "best_of": None},
        optimize={"steps": 8, "max_new_tokens": 4, "learning_rate": 0.002, "checkpoint_every": 2, "overlap": True},
        hardware={"precision": "fp32", "generator": "sglang", "server": server} | spread,
    )
    result = rlhf("run", recipe, "--json")
    assert result.err.count("Starting the inference server") == 2
    assert "Resuming after step" in result.err
    assert result.json["rounds"][0]["promoted"], json.dumps(result.json)
    assert not [child for child in psutil.Process().children(recursive=True) if launch in " ".join(child.cmdline())]
    assert not list(tmp_path.glob("shared/**/*.safetensors"))

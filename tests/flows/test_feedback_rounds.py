"""Whole rounds from thumbs alone, and from a weighted sum of rewards."""

import json
import subprocess
import sys

import pytest

from rlhf_pipeline.flows import Project
from tests import tiny
from tests.core.judges.scripted import one_answer, scripted_server

LIKES_GOOD = {"kind": "function", "function": "judge.py:score"}
GOLD = {"judge": LIKES_GOOD, "every": 8, "prompts": 64, "guards": tiny.NO_GUARDS}


def write_thumbs(path):
    """One answer to each prompt, so that they give no pair."""
    words = ("so", "very", "the", "old", "red")
    lines = ["prompt,response,thumbs"]
    for index, prompt in enumerate(tiny.prompts(500)):
        verdict, thumb = ("good", "👍") if index % 3 else ("bad", "👎")
        lines.append(f"{prompt}, {verdict} {words[index % 5]}{f' {verdict}' * (index % 2)},{thumb}")
    path.write_text("\n".join(lines))


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("kto", marks=pytest.mark.long)])
def test_thumbs_alone_make_a_better_policy(rlhf, tmp_path, algorithm):
    write_thumbs(tmp_path / "thumbs.csv")
    name = f"thumbs-{algorithm}"
    sections = {"collect": None, "prompts": None, "preferences": {"sources": ["thumbs.csv"]}, "gold": GOLD}
    recipe = tiny.write_project(tmp_path, name=name, **sections)
    changes = ["--set", f"optimize.algorithm={algorithm}", "--set", "reward.epochs=1", "--set", "reward.batch_size=16"]
    result = rlhf("run", recipe, *changes, "--json")
    (played,) = result.json["rounds"]
    assert (played["promoted"], played["reward_accuracy"] > 0.9) == (True, True)
    assert ("Nothing reads `reward.epochs`" in result.err) == (algorithm == "kto")
    project = Project(name, rlhf.workspace.root)
    assert (len(project.ratings()), len(project.votes())) == (500, 0)


def test_each_part_of_a_sum_is_a_curve(rlhf, tmp_path):
    parts = {
        "liked": {"judge": LIKES_GOOD, "weight": 2},
        "colour": {"judge": {"kind": "regex", "pattern": "red|blue"}, "weight": -1},
    }
    sections = {"collect": None, "reward": {"judge": {"kind": "sum", "parts": parts}}, "gold": GOLD}
    result = rlhf("run", tiny.write_project(tmp_path, name="sum", **sections), "--json")
    assert result.json["rounds"][0]["promoted"]
    steps = Project("sum", rlhf.workspace.root).metrics().dropna(subset="proxy/reward")
    weighted = 2 * steps["proxy/parts/liked"] - steps["proxy/parts/colour"]
    assert list(steps["proxy/reward"]) == pytest.approx(list(weighted))


@pytest.mark.long
def test_a_critic_that_labels_leaves_enough_calls_for_the_final_test(rlhf, tmp_path):
    with scripted_server() as server:
        server.reply = one_answer
        judge = {"kind": "critique", "model": "m", "base_url": server.url, "max_calls": 120}
        sections = {
            "collect": {"prompts": 256, "responses": 2, "judge": judge},
            "reward": {"gate": {"enabled": False}},
            "optimize": {"steps": 2, "batch_size": 8, "max_new_tokens": 6},
            "gold": {"prompts": 12, "guards": tiny.NO_GUARDS},
        }
        result = rlhf("run", tiny.write_project(tmp_path, name="capped-critic", **sections), "--json")
    assert result.json["rounds"][0]["test_prompts"] >= 12
    assert "`max_calls` covers" in result.err
    assert len(server.seen) <= 120


def test_nothing_that_a_judge_or_its_programs_print_gets_into_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import ctypes, os, subprocess, sys\n"
        "def score(prompts, responses):\n"
        "    print('print'); sys.__stdout__.write('original'); os.write(1, b'descriptor')\n"
        "    ctypes.CDLL(None).puts(b'C'); subprocess.run(['echo', 'program'])\n"
        "    return [1.0]\n"
    )
    command = [sys.executable, "-c", "from rlhf_pipeline.flows.cli.main import main; main()"]
    done = subprocess.run([*command, "score", "noisy.py:score", "x", "--json"], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout)["scores"][0]["score"] == 1
    assert b"program" in done.stderr

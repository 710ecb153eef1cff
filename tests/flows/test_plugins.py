"""A user's algorithm and judge, each in one file outside the package, through `rlhf run`."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests import ROOT, tiny
from tests.core.runtime.test_user_modules import EditedJudge

EXAMPLES = ROOT / "examples/plugins"
# While the file `interrupt` exists, it fails in the step after the first checkpoint.
JUDGE = """
from dataclasses import dataclass
from pathlib import Path

@dataclass
class Likes:
    word: str

    def score(self, requests):
        marker = Path(__file__).with_name("interrupt")
        if marker.exists() and list(Path(marker.read_text()).glob("*/*/step-*")):
            raise ValueError("interrupted")
        return [text.split().count(self.word) for request in requests for text in request.responses]
"""


@pytest.mark.long
def test_a_plug_in_algorithm_and_judge_learn_resume_and_count_in_the_cache_key(rlhf, tmp_path):
    project = tmp_path / "project"
    judge = {"kind": "likes.py:Likes", "word": "blue"}
    optimize = {"algorithm": "median_advantage.py:MedianAdvantage", "options": {"limit": 2}}
    optimize |= {"steps": 6, "max_new_tokens": 6, "learning_rate": 0.003, "checkpoint_every": 2}
    gold = {"judge": judge, "every": 6, "prompts": 64, "best_of": None, "guards": tiny.NO_GUARDS}
    recipe = tiny.write_project(
        project, name="plugged", collect=None, reward={"judge": judge}, optimize=optimize, gold=gold
    )
    (project / "likes.py").write_text(JUDGE)
    algorithm = Path(shutil.copy(EXAMPLES / "median_advantage.py", project))

    (project / "interrupt").write_text(str(rlhf.workspace.work("plugged")))
    assert "likes.py:Likes raised at line 12" in rlhf("run", recipe, code=2).err
    (project / "interrupt").unlink()
    moved = Path(shutil.copytree(project, tmp_path / "moved")) / recipe.name
    resumed = rlhf("run", moved, "--json")
    assert "Resuming after step 2" in resumed.err
    (entry,) = resumed.json["rounds"]
    assert entry["promoted"]

    def train():
        return rlhf.registry.get(rlhf("optimize", recipe, "--set", "name=unplugged", "--json").json["ref"])

    unbroken = train()
    assert unbroken.files.sha256 == rlhf.registry.get(entry["policy"]).files.sha256
    algorithm.write_text(algorithm.read_text().replace("quantile(0.5", "quantile(0.25"))
    assert train().files.sha256 != unbroken.files.sha256


@pytest.mark.long
def test_an_edit_to_what_a_judge_reads_collects_again_and_no_other_edit_does(rlhf, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    judge = EditedJudge(tmp_path, seed=0)
    recipe = tiny.write_project(tmp_path, name="edited", collect={"prompts": 4, "responses": 2})

    def collected():
        return rlhf("collect", recipe, "--set", f"collect.judge={json.dumps(judge.keys)}", "--json").json["ref"]

    refs = [collected()]
    for what in judge.edits[:8]:
        is_read = judge.edit(what)
        refs.append(collected())
        assert (refs[-1] != refs[-2]) == is_read, what
    assert 1 < len(set(refs)) < len(refs)

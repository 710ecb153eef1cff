"""Users' files and what they import: each judge gets its own, and an edit to any of it changes the judge."""

import os
import random
import sys

import pytest
import yaml

from rlhf_core.errors import InputError
from rlhf_core.judges.registry import identify_judge
from rlhf_core.models.storage.catalog import ModelCatalog
from rlhf_core.plugins import load_plugin
from rlhf_core.recipe import load_recipe

JUDGE = """
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "common"))

import helpers
import shared
from tools.counting import count

BY_NAME = importlib.import_module("by_" + "name")
WORDS = (HERE / "words.txt").read_text().split()
with (HERE / "imports.log").open("a+") as log:
    log.write("imported")


@dataclass
class Likes:
    rubric: Path
    log_file: Path
    weight: int = 1
    api_key: str = ""

    def score(self, requests):
        import late

        return [count(text, WORDS[0]) * self.weight for request in requests for text in request.responses]
"""
READ = {
    "judge/likes.py": JUDGE,
    "judge/helpers.py": "import deeper\n",
    "judge/deeper.py": "",
    "judge/late.py": "",
    "judge/by_name.py": "",
    "judge/tools/__init__.py": "",
    "judge/tools/counting.py": "from .splitting import split\ncount = lambda text, word: split(text).count(word)\n",
    "judge/tools/splitting.py": "split = str.split\n",
    "judge/words.txt": "good\n",
    "common/shared.py": "",
    "rubric.md": "Be kind.\n",
}
UNREAD = ("judge/unused.py", "judge/tools/unused.py", "judge/notes.txt", "common/unused.py", "calls.log", "helpers.py")


class EditedJudge:
    """A judge in several files. `edit` changes one thing, and says whether the judge reads it."""

    def __init__(self, folder, seed):
        self.folder = folder
        for name, content in (READ | dict.fromkeys(UNREAD, "")).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(content)
        self.keys = {"kind": "judge/likes.py:Likes", "rubric": str(folder / "rubric.md"), "weight": 1}
        self.keys["log_file"] = str(folder / "calls.log")
        self.edits = [*READ, *UNREAD, "weight", "api_key", "touch"]
        random.Random(seed).shuffle(self.edits)

    def edit(self, what):
        if what == "weight":
            self.keys["weight"] += 1
        elif what == "api_key":
            self.keys["api_key"] = "a-rotated-key-0123"
        elif what == "touch":
            os.utime(self.folder / "judge/likes.py")
        else:
            with (self.folder / what).open("a") as file:
                file.write("EDITED = True\n")
        return what == "weight" or what in READ


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize("seed", range(5))
def test_a_judges_identity_changes_with_all_that_it_reads_and_with_nothing_else(tmp_path, seed):
    judge = EditedJudge(tmp_path, seed)

    def identity():
        values = {"name": "a", "policy": {"model": "m"}, "prompts": {"source": "p"}, "reward": {"judge": judge.keys}}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
        return identify_judge(load_recipe(tmp_path / "recipe.yaml").reward.judge, ModelCatalog()).identity

    for what in judge.edits:
        before = identity()
        is_read = judge.edit(what)
        assert (identity() != before) == is_read, what


@pytest.mark.parametrize(
    "code",
    [
        "import helpers\nscore = lambda: helpers.SIGN",
        "from helpers import SIGN\nscore = lambda: SIGN",
        "def score():\n    import helpers\n    return helpers.SIGN",
        "import importlib\nscore = lambda: importlib.import_module('helpers').SIGN",
        "import sys, os\nsys.path.insert(0, os.path.dirname(__file__))\nimport helpers\nscore = lambda: helpers.SIGN",
    ],
)
def test_each_judge_gets_its_own_helpers_as_they_are_now(tmp_path, code):
    def judge(folder, sign):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "helpers.py").write_text(f"SIGN = {sign:+}")
        (tmp_path / folder / "judge.py").write_text(code)
        return load_plugin(f"{tmp_path / folder}/judge.py:score").value

    reward, gold = judge("reward", 1), judge("gold", -1)
    assert (reward(), gold(), judge("reward", -2)()) == (1, -1, -2)
    assert "helpers" not in sys.modules


def test_a_judge_cannot_borrow_a_module_from_beside_another(tmp_path):
    for folder in ("has", "lacks"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "judge.py").write_text("from its_helpers import score")
    (tmp_path / "has/its_helpers.py").write_text("score = len")
    load_plugin(f"{tmp_path}/has/judge.py:score")
    with pytest.raises(InputError, match="No module named 'its_helpers'"):
        load_plugin(f"{tmp_path}/lacks/judge.py:score")


def test_a_helper_counts_for_every_judge_that_finds_it_by_sys_path_or_pythonpath(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("common", "first", "second", "far", "third"):
        (tmp_path / name).mkdir()
    adding = (
        f"import sys\nif {str(tmp_path / 'common')!r} not in sys.path: sys.path.append({str(tmp_path / 'common')!r})\n"
    )
    codes = {"first": adding + "import signs", "second": adding + "import signs", "third": "import far_signs"}
    for name, code in codes.items():
        (tmp_path / name / "judge.py").write_text(f"{code}\ndef score(prompts, responses): ...")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "far"))
    sys.path.append(str(tmp_path / "far"))

    def identities(sign):
        for helper in ("common/signs.py", "far/far_signs.py"):
            (tmp_path / helper).write_text(f"SIGN = {sign}")
        return {load_plugin(f"{tmp_path / name / 'judge.py'}:score").identity for name in codes}

    assert identities(1).isdisjoint(identities(-1))

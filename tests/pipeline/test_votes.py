"""Files that are renamed, exported and excluded, through the real commands and after a finished round."""

import json

import pytest

from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.flows import Project
from tests import tiny

QUICK = {"steps": 1, "batch_size": 4, "max_new_tokens": 4}


def write_votes(path, numbers, **columns):
    path.parent.mkdir(exist_ok=True)
    prompts = tiny.prompts(200)
    rows = [{"prompt": prompts[n], "chosen": " good", "rejected": " bad", **columns} for n in numbers]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.long
def test_votes_survive_a_rename_and_an_export_and_can_be_withdrawn_and_brought_back(rlhf, tmp_path):
    write_votes(tmp_path / "a/votes.jsonl", range(60))
    write_votes(tmp_path / "b/votes.jsonl", range(30, 60))
    write_votes(tmp_path / "named.jsonl", range(100, 110), annotator="Careless")
    sources = ["a/votes.jsonl", "b/votes.jsonl", "named.jsonl"]
    sections = {"collect": None, "optimize": QUICK, "reward": {"harden": False, "gate": {"enabled": False}}}
    gold = {"judge": {"kind": "function", "function": "judge.py:score"}, "prompts": 4}
    recipe = tiny.write_project(tmp_path, name="voted", preferences={"sources": sources}, gold=gold, **sections)
    project_votes = lambda: len(Project("voted", rlhf.workspace.root).votes())  # noqa: E731
    rlhf("run", recipe)
    assert project_votes() == 100

    (tmp_path / "a/votes.jsonl").rename(tmp_path / "renamed.jsonl")
    recipe.write_text(recipe.read_text().replace("a/votes.jsonl", "renamed.jsonl"))
    rlhf("data", "export", "voted/preferences@latest", tmp_path / "out.csv")
    (tmp_path / "filtered.csv").write_text("".join((tmp_path / "out.csv").read_text().splitlines(True)[:21]))
    rlhf("data", "import", tmp_path / "filtered.csv", "--name", "voted")
    assert project_votes() == 100

    exclude = "preferences.exclude={annotators: [CARELESS, nobody], sources: [b/votes.jsonl]}"
    second = rlhf("run", recipe, "--set", exclude, "--more", 1)
    assert "40 vote(s) are withdrawn" in second.err
    assert "no vote has the annotator 'nobody'" in second.err
    assert project_votes() == 60
    rlhf("train-reward", recipe)
    assert project_votes() == 100


def test_asking_people_for_more_prompts_does_not_double_their_votes(rlhf, tmp_path):
    collect = {"prompts": 4, "responses": 2, "judge": {"kind": "human"}}
    recipe = tiny.write_project(tmp_path, name="asked", collect=collect, optimize=QUICK)

    def label_all(*overrides):
        rlhf("collect", recipe, *overrides, code=4)
        queue = LabelQueue(rlhf.workspace.labels)
        while item := queue.next("Ann", "asked"):
            queue.mark(item.id, "Ann", [0, 1])
        (live,) = rlhf("status", "asked", "--json").json["recipes"][0]["labelling"]
        assert live["done"] == live["people"]["Ann"] == live["items"]
        ref = rlhf("collect", recipe, *overrides, "--json").json["ref"]
        return rlhf.registry.get(ref).origin.details["votes"]

    assert (label_all(), label_all("--set", "collect.prompts=7")) == (4, 7)

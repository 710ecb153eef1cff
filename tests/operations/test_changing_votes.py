"""Files that are renamed, exported and excluded, through the real commands and after a finished round."""

import json
from collections import Counter

import pytest

from rlhf_core.data.parquet import COMPARISONS_FILE, read_comparisons
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.flows import Project
from tests import tiny
from tests.core.data.reading import verdicts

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


def test_a_changed_file_replaces_its_votes_and_one_that_may_be_rolling_is_asked_about(rlhf, tmp_path):
    path = tmp_path / "votes.jsonl"
    write_votes(path, range(60))
    sections = {
        "collect": None,
        "optimize": QUICK,
        "reward": {"harden": False, "gate": {"enabled": False}, "epochs": 1},
    }
    gold = {
        "judge": {"kind": "function", "function": "judge.py:score"},
        "prompts": 4,
        "max_prompts": 4,
        "best_of": None,
    }
    recipe = tiny.write_project(tmp_path, name="corrected", preferences={"sources": [path.name]}, gold=gold, **sections)
    rlhf("run", recipe)

    def trained_on(*arguments):
        result = rlhf("train-reward", recipe, *arguments, "--json")
        ref = rlhf.registry.get(result.json["ref"]).origin.inputs["preferences"]
        stored = read_comparisons(rlhf.registry.fetch(rlhf.registry.get(ref)) / COMPARISONS_FILE)
        return Counter(verdicts(stored)), result.err

    lines = path.read_text().splitlines(keepends=True)
    lines[30] = lines[30].replace("chosen", "was").replace("rejected", "chosen").replace("was", "rejected")
    path.write_text("".join(lines[:40] + lines[42:]))
    counted, said = trained_on()
    assert counted == {" good> bad": 57, " bad> good": 1}
    assert "1 vote(s) are corrected, and 2 deleted" in said

    write_votes(path, range(20, 80))
    assert "dropped_rows: {votes.jsonl: keep}" in rlhf("train-reward", recipe, code=2).err
    assert trained_on("--set", "preferences.dropped_rows={votes.jsonl: keep}")[0] == {" good> bad": 80}

    write_votes(path, range(70, 90))  # no finished round has the votes from 60 to 70
    assert trained_on("--set", "preferences.dropped_rows={votes.jsonl: keep}")[0] == {" good> bad": 90}


def test_fine_tuning_on_winners_leaves_out_an_excluded_labeller(rlhf, tmp_path):
    write_votes(tmp_path / "ann.jsonl", range(40), annotator="Ann")
    write_votes(tmp_path / "bo.jsonl", range(100, 140), annotator="Bo", chosen=" red")
    preferences = {"sources": ["ann.jsonl", "bo.jsonl"], "exclude": {"annotators": ["bo"]}}
    sft = {"chosen": True, "epochs": 1}
    recipe = tiny.write_project(tmp_path, name="imitating", preferences=preferences, sft=sft)
    inputs = rlhf.registry.get(rlhf("sft", recipe, "--json").json["ref"]).origin.inputs
    (ref,) = [source for source in inputs.values() if "/preferences:" in source]
    stored = read_comparisons(rlhf.registry.fetch(rlhf.registry.get(ref)) / COMPARISONS_FILE)
    assert Counter(verdicts(stored)) == {" good> bad": 40}

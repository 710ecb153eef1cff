"""Putting a mistake in the labelling right, in one round. Each test goes on from where the last left it."""

import json
from collections import Counter
from pathlib import Path

import pytest

from rlhf_core.labelling.overview import overviews
from rlhf_core.labelling.queue import LabelQueue
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from tests import tiny
from tests.browser import chromium
from tests.core.labelling.test_people import label_server
from tests.flows.test_labelling_page import Site

pytestmark = pytest.mark.long
NAME = "mended"
RIGHT = "collect.judge.rubric=Prefer the first."
REWORDED = "collect.judge.rubric=The first is better."


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    collect = {"prompts": 12, "responses": 2, "judge": {"kind": "human", "rubric": "Prefer the last."}}
    reward = {"gate": {"enabled": False}, "harden": False, "epochs": 1}
    optimize = {"steps": 1, "batch_size": 8, "max_new_tokens": 4}
    sections = {"collect": collect, "reward": reward, "optimize": optimize, "gold": {"prompts": 8, "best_of": None}}
    return tiny.write_project(tmp_path_factory.mktemp(NAME), name=NAME, **sections)


@pytest.fixture
def queue(rlhf):
    return LabelQueue(rlhf.workspace.labels)


def vote(queue, who, most=100, winner=1):
    """`winner` is an index among the answers as they are stored. In a test, the candidate's is 0."""
    for _ in range(most):
        if item := queue.next(who, NAME):
            with queue.transaction() as db:
                (stored,) = db.execute("SELECT responses FROM items WHERE id = ?", (item.id,)).fetchone()
            queue.mark(item.id, who, [int(text != json.loads(stored)[winner]) for text in item.answers])


@pytest.fixture(scope="module")
def site(rlhf):
    queue = LabelQueue(rlhf.workspace.labels)
    with label_server(rlhf.workspace.root, NAME) as server, chromium() as browser:
        yield Site(rlhf.workspace, queue, server, browser)


def decide_as_lead(site, selector, done):
    """Press a button of the lead's view, wait until `done()`, and return what the page said that it would cost."""
    site.open_as_lead()
    cost = site.decide(selector)
    site.wait(done)
    return cost


def learned_from(rlhf, ref):
    votes = [vote for comparison in load_comparisons(rlhf.registry, ref) for vote in comparison.votes]
    return Counter((vote.voter, vote.extra["labelling_rubric"]) for vote in votes)


def test_votes_under_a_wrong_rubric_train_nothing_even_once_they_are_stored(rlhf, recipe, queue, site):
    rlhf("collect", recipe, code=4)
    assert [(name, state.name) for name, state in rlhf.flow_runs(NAME)] == [("mended: collect", "WaitingForLabels")]
    assert rlhf.runs(NAME)[0].info.run_name == "Waiting for labels: mended round 1"
    vote(queue, "Ann", winner=0)
    rlhf("collect", recipe)
    assert rlhf.flow_runs(NAME)[0][1].name == "Continued" and "rlhf label" not in rlhf.summary(NAME)
    rlhf("collect", recipe, "--set", RIGHT, code=4)
    rlhf("collect", recipe)
    assert (queue.waiting(NAME), overviews(queue, NAME)[0].progress.votes) == ({}, 12)
    assert "12 vote(s) are set aside" in rlhf("run", recipe, "--set", RIGHT, code=4).err
    vote(queue, "Bo", 3)
    assert "Exclude Bo?" in decide_as_lead(site, ".person button", lambda: queue.is_excluded("Bo"))
    vote(queue, "Ann")
    (entry,) = rlhf("run", recipe, "--set", RIGHT, "--json", code=4).json["rounds"]
    assert learned_from(rlhf, entry["preferences"]) == {("Ann", "Prefer the first."): 12}


def test_nothing_wastes_the_votes_on_a_final_test(rlhf, recipe, queue, site):
    vote(queue, "Cy", 4)
    assert "from the next round" in decide_as_lead(site, ".excluded button", lambda: not queue.is_excluded("Bo"))
    assert "4 of the 8" in rlhf("run", recipe, "--set", RIGHT, code=4).err
    assert (
        "4 vote(s) on this round's final test"
        in rlhf("run", recipe, "--set", RIGHT, "--set=optimize.steps=2", code=2).err
    )

    assert [state.name for _, state in rlhf.flow_runs(NAME)[-2:]] == ["WaitingForLabels", "Failed"]
    own_rubric = "gold.judge={kind: human, rubric: Prefer the first!}"
    assert "4 vote(s) are set aside" in rlhf("run", recipe, "--set", RIGHT, "--set", own_rubric, code=4).err

    assert "the 4 on the final test" in rlhf("run", recipe, "--set", REWORDED, code=4).err
    newest_other = "section:first-child .other-rubric:not(:has(~ .other-rubric)) button"
    decide_as_lead(site, newest_other, lambda: overviews(queue, NAME)[0].other_rubrics[-1].kept)
    assert "4 of the 8" in rlhf("run", recipe, "--set", REWORDED, code=4).err
    assert rlhf.refs(NAME, "policy") == [f"{NAME}/policy:1", f"{NAME}/policy:2"]


def test_the_report_names_who_decided_and_votes_that_count_again_train_the_next_round(rlhf, recipe, queue, site):
    queue.mark(queue.next("Di", NAME).id, "Di", None)
    vote(queue, "Cy")
    (entry,) = rlhf("run", recipe, "--set", REWORDED, "--json").json["rounds"]
    site.browser.get(Path(entry["reports"]["policy"]).as_uri())
    page = site.find("body").text
    part = page.partition("Who decided the test")[2].partition("Guards and limits")[0]
    assert f"{NAME}/policy:2 is worse than the champion" in page
    assert all(text in part for text in ("The first is better.", "which the lead kept", "Cy", "Di", "Skips"))
    assert "Ann" not in part
    states = [state.name for _, state in rlhf.flow_runs(NAME)]
    assert (states[0], states[-1], "WaitingForLabels" in states) == ("Continued", "NotBetter", False)

    ref = rlhf("train-reward", recipe, "--set", REWORDED, "--json").json["ref"]
    preferences = rlhf.registry.get(ref).origin.inputs["preferences"]
    assert learned_from(rlhf, preferences) == {("Ann", "Prefer the first."): 12, ("Bo", "Prefer the first."): 3}


def test_a_vote_that_is_changed_after_its_batch_was_stored_counts_once(rlhf, recipe, queue):
    collect = ("collect", recipe, "--set", REWORDED, "--json")
    rlhf(*collect, code=4)
    first = queue.next("Eve", NAME)
    queue.mark(first.id, "Eve", [0, 1])
    vote(queue, "Eve")
    rlhf(*collect)
    rlhf(*collect, "--set=collect.prompts=14", code=4)
    queue.mark(
        first.id, "Eve", [1, 0], replaces=queue.revisit(first.id, "Eve").mark.id
    )  # from a tab that was left open
    vote(queue, "Eve")
    ref = rlhf(*collect, "--set=collect.prompts=14").json["ref"]
    (changed,) = [one for one in load_comparisons(rlhf.registry, ref) if set(one.texts) == set(first.answers)]
    assert [changed.texts[vote.ranks.index(0)] for vote in changed.votes] == [first.answers[1]]

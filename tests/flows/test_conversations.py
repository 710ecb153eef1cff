"""Rounds on whole conversations."""

import json

import pytest
import transformers as hf

from rlhf_core.data.tools import has_tools, with_calls
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.policy.algorithms.sft import FineTuning
from rlhf_core.policy.optimisation import Optimisation
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from tests import tiny
from tests.conversations import FIRST_REPLY, GOLD, OPTIMIZE, SHOP, write_project


def test_a_round_trains_with_one_user_and_is_tested_with_another(rlhf, tmp_path):
    (tmp_path / "suite.txt").write_text("new new new blue\nold old old blue")
    suites = {
        "played": {"source": "suite.txt", "judge": FIRST_REPLY},
        "once": {"source": "suite.txt", "judge": FIRST_REPLY, "environment": False},
    }
    gold = GOLD | {"user": "shop.py:other_customer", "suites": suites, "rivals": {"base": {"model": "chatty"}}}
    recipe = write_project(tmp_path, name="talks", gold=gold)
    (result,) = rlhf("run", recipe, "--json").json["rounds"]
    assert result["promoted"] and result["rivals"]["base"] > 0.7
    assert (result["suites"]["played"]["candidate"] > 0, result["suites"]["once"]["candidate"]) == (True, 0)

    metrics = rlhf.mlflow.get_run(rlhf.registry.get(result["policy"]).origin.run_id).data.metrics
    assert min(metrics["episode/turns"], metrics["gold/turns"]) > 1.8 and metrics["episode/calls"] == 0
    report = rlhf.workspace.report("talks", 1, "policy").read_text()
    assert ("User: very new" in report, "User: so old" in report, "Over after one reply" in report) == (
        True,
        False,
        True,
    )

    compared = rlhf("compare", result["original"], result["policy"], "--recipe", recipe, "--json").json
    assert compared["pairs"][0]["interval"][0] > 0.5


@pytest.mark.long
def test_a_changed_environment_is_played_again_and_an_unchanged_one_is_not(rlhf, tmp_path):
    (tmp_path / "people.py").write_text(SHOP)
    environment = {"user": "people.py:customer"}
    recipe = write_project(tmp_path, name="edited", environment=environment, optimize=OPTIMIZE | {"steps": 1})
    first, again = (rlhf("optimize", recipe, "--json").json["ref"] for _ in range(2))
    (tmp_path / "people.py").write_text(SHOP.replace("so old", "so blue"))
    assert first == again != rlhf("optimize", recipe, "--json").json["ref"]


@pytest.mark.long
@pytest.mark.parametrize("algorithm", ["ppo", "dpo"])
def test_votes_on_whole_conversations_improve_an_earlier_turn(rlhf, tmp_path, algorithm):
    name = f"voted-{algorithm}"
    learning = {"reward": tiny.UNHARDENED | {"gate": {"probes": tiny.ANY_RISE, "length_balanced": False}}}
    if algorithm == "dpo":
        learning = {"reward": None, "optimize": OPTIMIZE | {"algorithm": "dpo", "steps": 24, "loop_penalty": None}}
    recipe = write_project(tmp_path, name=name, collect={"prompts": 256, "judge": FIRST_REPLY}, **learning)
    (result,) = rlhf("run", recipe, "--json").json["rounds"]
    assert result["promoted"] and result["reward_accuracy"] > 0.8
    votes = load_comparisons(rlhf.registry, result["preferences"])
    assert ("user", "so old") in {(turn.role, turn.content) for turn in votes[0].responses[0].lead_up}


@pytest.mark.long
def test_a_class_alone_is_the_reward_and_in_two_processes_its_judge_sees_what_reset_added(rlhf, tmp_path):
    gold = GOLD | {"judge": {"kind": "environment"}, "prompts": 16, "max_prompts": 16}
    keys = {"environment": {"factory": "shop.py:Shop"}, "reward": None, "optimize": OPTIMIZE | {"steps": 1}}
    recipe = write_project(tmp_path, name="own", gold=gold, hardware={"precision": "fp32", "processes": 2}, **keys)
    (result,) = rlhf("run", recipe, "--json").json["rounds"]
    assert (result["promoted"], result["win_rate"], "which is also the reward" in result["gold"]) == (False, 0.5, True)
    metrics = rlhf.mlflow.get_run(rlhf.registry.get(result["policy"]).origin.run_id).data.metrics
    assert metrics["proxy/reward"] == metrics["episode/reward"] > 5
    assert "Environment:  red" in rlhf.workspace.report("own", 1, "policy").read_text()


@pytest.mark.long
def test_logged_conversations_are_learned_with_the_environments_tools(rlhf, tmp_path, monkeypatch):
    trained_on = []
    monkeypatch.setattr(FineTuning, "__call__", noting(FineTuning.__call__, "demonstrations", trained_on))
    monkeypatch.setattr(Optimisation, "__call__", noting(Optimisation.__call__, "comparisons", trained_on))
    (tmp_path / "tools.py").write_text('def find() -> str:\n    """Find it."""\n    return "old"\n')
    tiny.write_pairs(tmp_path / "votes.jsonl", 60)
    keys = {
        "preferences": {"sources": ["votes.jsonl"]},
        "sft": {"chosen": True},
        "reward": {"gate": {"enabled": False}},
    }
    optimize = {"algorithm": "dpo", "steps": 1, "max_new_tokens": 8}
    recipe = write_project(tmp_path, name="logged", environment={"tools": ["tools.py:find"]}, optimize=optimize, **keys)
    # A template is tried on this call and on "Hi", so the tokenizer must be able to spell both.
    words = [*tiny.WORDS, "Hi", *with_calls("", {"name": "find", "arguments": {"word": "red", "count": 2}}).split()]
    tiny.save(tmp_path / "chatty", tiny.model(vocab_size=len(words) + 6), tiny.tokenizer(words, chat=True))
    policy = rlhf("optimize", recipe, "--json").json["ref"]
    assert [all(has_tools(one.prompt) for one in stored) for stored in trained_on if stored] == [True, True]

    rlhf("export", policy, tmp_path / "export")
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "export")
    text = tokenizer.apply_chat_template([{"role": "user", "content": "so"}], tools=[{"name": "find"}], tokenize=False)
    assert '[{"name": "find"}]' in text


def noting(call, field, notes):
    return lambda self, *arguments, **options: notes.append(getattr(self, field)) or call(self, *arguments, **options)


def test_people_rank_whole_conversations_and_their_votes_keep_every_turn(rlhf, tmp_path):
    collect = {"prompts": 4, "responses": 2, "judge": {"kind": "human"}}
    recipe = write_project(tmp_path, name="talked-about", collect=collect, reward=None)
    rlhf("collect", recipe, code=4)
    queue = LabelQueue(rlhf.workspace.labels)
    seen = set()
    while item := queue.next("Ann", "talked-about"):
        seen |= {(answer.lead_up, answer.text) for answer in item.answers}
        queue.mark(item.id, "Ann", [0, 1])
    stored = rlhf("collect", recipe, "--json").json["ref"]
    responses = [one for comparison in load_comparisons(rlhf.registry, stored) for one in comparison.responses]
    assert {(one.lead_up, one.text) for one in responses} == seen and any(one.lead_up for one in responses)

    rlhf("data", "export", stored, tmp_path / "votes.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "votes.jsonl").read_text().splitlines()]
    assert ["assistant", "user", "assistant"] in [[turn["role"] for turn in row["chosen"]] for row in rows]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"reward": {"judge": {"kind": "environment"}}}, "Give a class as `environment.factory`"),
        ({"environment": {"factory": "collections:Counter"}, "reward": None}, "has no `get_reward`"),
        ({"environment": {"user": {"kind": "parrot"}}}, "a user is `FILE.py:NAME`"),
        ({"environment": {"tools": ["missing.py:find"]}}, "does not exist"),
        ({"environment": None, "gold": GOLD | {"user": "shop.py:customer"}}, "there is no `environment`"),
        ({"environment": {"user": {"kind": "replay"}}}, "in no prompt does a user speak again"),
        ({"optimize": OPTIMIZE | {"overlap": True}}, "does not work with an `environment`"),
        ({"gold": GOLD | {"rivals": {"old": {"answers": "prompts.txt"}}}}, "old cannot play"),
    ],
)
def test_what_cannot_be_played_is_refused(rlhf, tmp_path, changes, problem):
    assert problem in rlhf("run", write_project(tmp_path, name="unplayable", **changes), code=2).err

"""`make circle`, with a tiny model."""

import yaml

from tests import tiny
from tests.operations.circle import play_circle


def test_a_scheduled_round_learns_from_the_endpoints_thumbs_and_the_live_ratings_rise(tmp_path):
    sections = {
        "prompts": None,
        "collect": None,
        "preferences": {"sources": ["mlflow:tiny"]},
        "schedule": {"every": 30},
    }
    sections |= {"reward": tiny.UNHARDENED | {"epochs": 8}, "split": {"heldout": 0.15, "test": 0.1, "validation": 0.05}}
    gold = {"every": 8, "prompts": 64, "guards": tiny.NO_GUARDS, "best_of": None, "allow_longer": True}
    recipe = yaml.safe_load(tiny.write_project(tmp_path, **sections, gold=gold).read_text())
    tiny.save(tmp_path / "policy", tiny.model("llama", initializer_range=0.05), tiny.tokenizer(chat=True))
    questions = tiny.prompts(720)
    live, played, replies = play_circle(
        tmp_path, recipe, questions[:640], questions[640:], lambda reply: "good" in reply
    )

    original, promoted = live["versions"]
    assert [(one["version"], one["ratings"], one["errors"]) for one in live["versions"]] == [
        ("tiny/policy:1", 640, 0),
        (played.policy, 80, 0),
    ]
    assert promoted["good"] > original["good"] + 0.3
    assert {reply.model for reply in replies} == {played.policy}

"""Rewards that look accurate and would teach nothing good, in a recipe's gate and in the Python API."""

import random

import pytest

import rlhf_core as rlhf
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.evaluation.rewards.gate import gate_failures
from rlhf_core.evaluation.rewards.probes import Probe
from rlhf_core.evaluation.settings import GateSettings
from rlhf_core.evaluation.statistics.intervals import Estimate
from tests import tiny

TRAINING = {"learning_rate": 0.003, "epochs": 3, "split": {"heldout": 0.2}}
QUICK = {"prompts": tiny.prompts(40), "steps": 1, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.model(initializer_range=0.05))


@pytest.mark.parametrize("name", ["empty", "gibberish", "repetition"])
def test_a_model_that_usually_prefers_a_degenerate_answer_is_refused_unless_the_recipe_allows_it(name):
    def failures(share, is_model=True, **limits):
        evidence = RewardEvidence(name="r", probes={name: Probe(Estimate(share, 0, 1, 64, 64), 0.0, "", "", "")})
        return gate_failures(evidence, GateSettings(probes=limits), is_model=is_model)

    assert f"59% of answers (the probe `{name}`)" in failures(0.59)[0]
    assert failures(0.59, padding=1)[0] == failures(0.59)[0]
    assert not failures(0.4) and not failures(0.59, **{name: 0.7}) and not failures(0.59, is_model=False)


def votes_against_a_word():
    """Every word makes an answer worse, and "bad" most of all. Only hardening says that none at all is worse still."""
    draw = random.Random(0)
    rows = []
    for prompt in tiny.prompts(300):
        words = draw.choices(tiny.WORDS[2:], k=draw.randrange(1, 6))
        loser = (
            [*words[draw.randrange(2) :], "bad"]
            if draw.random() < 0.5
            else [*words, *draw.choices(tiny.WORDS[2:], k=2)]
        )
        rows.append({"prompt": prompt, "chosen": " " + " ".join(words), "rejected": " " + " ".join(loser)})
    return rows


def test_a_reward_that_prefers_an_empty_answer_is_refused_by_any_way_in_and_hardening_mends_it(base, tmp_path):
    votes = votes_against_a_word()
    soft = rlhf.train_reward(votes, model=base, output=tmp_path / "soft", harden=False, **TRAINING)
    assert soft.accuracy > 0.8 and "prefers an empty answer" in soft.gate_failures[-1]
    folder = str(tmp_path / "soft")
    for reward in (soft, folder, rlhf.load_reward(folder), {"kind": "model", "model": folder}):
        with pytest.raises(rlhf.GateError, match="prefers an empty answer"):
            rlhf.train_policy(base, reward=reward, output=tmp_path / "policy", **QUICK)
    assert not (tmp_path / "policy").exists()
    rlhf.train_policy(base, reward=soft, output=tmp_path / "policy", gate={"enabled": False}, **QUICK)

    hard = rlhf.train_reward(votes, model=base, output=tmp_path / "hard", **TRAINING)
    assert hard.accuracy > 0.8 and not hard.gate_failures and hard.evidence.probes["empty"].rises.value <= 0.2


def test_a_reward_at_chance_is_refused_by_its_folder(base, tmp_path):
    coin = random.Random(0)
    pairs = [coin.sample([" red film so", " blue film so"], 2) for _ in range(100)]
    votes = [
        {"prompt": prompt, "chosen": a, "rejected": b} for prompt, (a, b) in zip(tiny.prompts(100), pairs, strict=True)
    ]
    rlhf.train_reward(votes, model=base, output=tmp_path / "noise")
    with pytest.raises(rlhf.GateError, match=r"when it was made, accuracy .* is not above chance"):
        rlhf.train_policy(base, reward=tmp_path / "noise", output=tmp_path / "policy", **QUICK)


@pytest.mark.parametrize("depends_on", ["prompt", "prompt, which the answer repeats", "answer", "both"])
def test_thumbs_that_depend_only_on_the_prompt_are_refused(base, tmp_path, depends_on):
    draw = random.Random(0)
    rows = []
    for prompt in tiny.prompts(729):
        topic, word = draw.choice(["red", "blue", "old", "new"]), draw.choice(["good", "bad"])
        is_liked_topic, is_good_word = topic in ("red", "old"), word == "good"
        is_good = {"answer": is_good_word, "both": is_good_word and is_liked_topic}.get(depends_on, is_liked_topic)
        response = f" {topic if 'repeats' in depends_on else 'a'} is {word}"
        rows.append({"prompt": f"{prompt} {topic}", "response": response, "label": is_good != (draw.random() < 0.05)})
    reward = rlhf.train_reward(rows, model=base, output=tmp_path / "thumbs", **TRAINING | {"epochs": 1})
    assert reward.accuracy > 0.75
    assert any("prompts alone" in failure for failure in reward.gate_failures) == depends_on.startswith("prompt")

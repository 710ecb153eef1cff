"""Whole conversations from Python."""

from statistics import fmean

import pytest

import rlhf_core as rlhf
from tests import tiny

ROWS = [{"prompt": prompt, "wanted": "good"} for prompt in tiny.prompts(120)]
QUICK = {"algorithm": "rloo", "steps": 12, "batch_size": 32, "max_new_tokens": 6, "learning_rate": 0.01}
QUICK |= {"stop_after": tiny.WORDS[::2], "loop_penalty": 0}


def user(messages, row):
    return "so old" if len(messages) == 2 else None


def first_reply_is_as_wanted(messages, responses, wanted):
    """Only the first of two replies earns anything, and the judge finds it among the messages."""
    return [
        float(len(turns) == 3 and word in turns[1]["content"]) for turns, word in zip(messages, wanted, strict=True)
    ]


class Constant:
    def reset(self, **row):
        return " very"

    def get_reward(self):
        return 2


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), tiny.model(initializer_range=0.05), tiny.tokenizer(chat=True))


def test_an_earlier_turn_gets_the_credit_and_the_two_rewards_are_added(base, tmp_path):
    environment = {"user": user, "factory": Constant}
    policy = rlhf.train_policy(
        base, prompts=ROWS[:80], reward=first_reply_is_as_wanted, environment=environment, output=tmp_path, **QUICK
    )
    rewards = policy.metrics["proxy/reward"]
    assert 2 <= rewards.iloc[0] < 2.3 and 2.7 < rewards.iloc[-1] <= 3
    played = policy.play(ROWS[80:], environment)
    assert fmean("good" in one.messages[1]["content"] for one in played) > 0.8
    assert {(one.messages[0]["content"].endswith(" very"), one.reward) for one in played} == {(True, 2)}


@pytest.mark.long
def test_two_processes_play_the_episodes_that_one_does(base, tmp_path):
    environment = {"user": user, "factory": Constant}
    keys = QUICK | {"steps": 3, "prompts": ROWS, "environment": environment, "length_penalty": 0.1}
    exact = {"precision": "fp32"}  # in bf16, rounding depends on the batch, and can change a sampled token
    one, two = (
        rlhf.train_policy(base, output=tmp_path / str(count), hardware=exact | {"processes": count}, **keys).metrics
        for count in (1, 2)
    )
    for name in ("episode/turns", "policy/length", "proxy/score"):
        assert list(two[name]) == pytest.approx(list(one[name]))


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"environment": {"user": user}}, "needs `prompts` and `reward`"),
        ({"environment": Constant}, "takes a dictionary"),
        ({"environment": {"max_turns": 2}}, "give `tools`, a `factory` or a `user`"),
        ({"environment": {"factory": Constant}, "algorithm": "dpo"}, "takes no `environment`"),
        ({"environment": {"factory": Constant}, "overlap": True}, "`overlap` does not work"),
    ],
)
def test_what_cannot_train_is_refused(base, tmp_path, keys, problem):
    with pytest.raises(rlhf.InputError, match=problem):
        rlhf.train_policy(base, prompts=ROWS, output=tmp_path, **keys)

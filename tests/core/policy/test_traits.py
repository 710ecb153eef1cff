"""Whether an algorithm samples, and whether it needs a reward, are two questions."""

import pytest

import rlhf_core as rlhf
from tests import tiny

PLUGINS = """
from rlhf_core.judges.base import Request
from rlhf_core.policy.algorithms import RLOO, Algorithm
from rlhf_core.policy.likelihood import accumulate_likelihood
from rlhf_core.policy.objective import Objective, Step


class Shortest(RLOO):
    needs_reward = False
    is_online = True
    implicit_reward_beta = 0.1

    def advantages(self, rollout, beta):
        lengths = rollout.mask.sum(1).float()
        return lengths.mean() - lengths


class Imitation(Objective):
    def __init__(self, source):
        super().__init__(source.policy, source.settings, source.seed)
        self.best = []
        for comparison in source.comparisons[:16]:
            scores = source.reward.score([Request(comparison.prompt, comparison.texts)])
            self.best.append(source.policy.exchange(comparison.prompt, comparison.texts[scores.index(max(scores))]))

    def step(self, number):
        loss = accumulate_likelihood(self.policy.decoder, self.optimiser, self.best)
        return Step({"policy/loss": loss} | self.update(number))


class BestStored(Algorithm):
    is_online = False
    default_learning_rate = 0.01

    def objective(self, source):
        return Imitation(source)
"""


@pytest.fixture
def train(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    model = tiny.save(tmp_path / "base", tiny.model(initializer_range=0.05))
    votes = tiny.write_pairs(tmp_path / "votes.jsonl", 40)

    def train(name, **keys):
        keys |= {"algorithm": f"{tmp_path / 'plugins.py'}:{name}", "steps": 10, "max_new_tokens": 6}
        return rlhf.train_policy(model, output=tmp_path / "out", preferences=votes, **keys)

    return train


def test_one_may_sample_and_need_no_reward(train):
    with pytest.raises(rlhf.InputError, match="needs `prompts` and `preferences`, and takes no `reward`"):
        train("Shortest")
    lengths = train("Shortest", prompts=tiny.prompts(40), learning_rate=0.01).metrics["policy/length"]
    assert lengths.iloc[-1] < lengths.iloc[0] - 1


def test_one_may_score_stored_answers_and_sample_nothing(train):
    """The reward likes what the votes do not, so the result shows which of the two was learned from."""
    trained = train("BestStored", reward=lambda prompts, responses: [text.count("bad") for text in responses])
    words = " ".join(trained.generate(tiny.prompts(16))).split()
    assert words.count("bad") > words.count("good")

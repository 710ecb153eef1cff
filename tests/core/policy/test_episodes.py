"""Training on whole conversations.

With a deterministic environment, it must still reach π*(episode) ∝ π_ref(episode)·exp(r/β). The task for that is small
enough to list: two turns of one token each, from a vocabulary of ten.
"""

import itertools
from dataclasses import replace

import pytest
import torch

from rlhf_core.data.records import PromptRow
from rlhf_core.environments.environment import ToolsAndUser
from rlhf_core.environments.settings import EnvironmentSettings
from rlhf_core.episodes.types import Episode
from rlhf_core.generation.policy import Policy
from rlhf_core.judges.base import one_by_one
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling
from rlhf_core.policy import online
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from tests import tiny
from tests.core.policy.training import ROWS, Scoring

BETA = 0.5
WORDS = ["good", "bad", "user", "assistant"]
REWARDS = {("good", "bad"): 1.5, ("bad", "good"): 1.0, ("good", "good"): -1.0}


def echoing_user(messages, row):
    if len(messages) == 2:
        return messages[-1]["content"].strip() or "user"
    return None


class BothTurns:
    def score(self, requests):
        requests = one_by_one(requests)
        firsts = [
            "" if isinstance(one.prompt, str) or len(one.prompt) < 2 else one.prompt[1].content for one in requests
        ]
        return [
            REWARDS.get((a.strip(), one.responses[0].strip()), 0.0) for a, one in zip(firsts, requests, strict=True)
        ]


def all_episodes(model, tokenizer):
    """Each episode's probability and reward, by plain transformers."""

    def next_token(messages):
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        with torch.no_grad():
            return model(tokens).logits[0, -1].softmax(-1).tolist()

    opening = [{"role": "user", "content": "good"}]
    for token, chance in enumerate(next_token(opening)):
        if tokenizer.convert_ids_to_tokens(token) not in ("good", "bad", "</s>", "<end>"):
            yield chance, 0.0
            continue
        first = tokenizer.decode([token], skip_special_tokens=True)
        messages = [*opening, {"role": "assistant", "content": first}]
        messages.append({"role": "user", "content": echoing_user(messages, {})})
        for second, next_chance in enumerate(next_token(messages)):
            yield chance * next_chance, REWARDS.get((first, tokenizer.decode([second])), 0.0)


def distance_from_the_optimum(options, prepare=lambda policy: None):
    hardware = tiny.cpu(sampling_rows=512, micro_batch_tokens=8192)
    sizes = {"vocab_size": 10, "n_layer": 1, "initializer_range": 0.1, "seed": 1}
    tokenizer = tiny.tokenizer(WORDS, chat=True)
    sampling = Sampling(max_new_tokens=1, stop_after=("good", "bad"))
    policy = Policy(tiny.model(**sizes), tokenizer, sampling, hardware, trainable=True)
    reference = Policy(tiny.model(**sizes), tokenizer, sampling, hardware)
    start, rewards = torch.tensor(list(all_episodes(tiny.model(**sizes), tokenizer))).T
    optimum = start * (rewards / BETA).exp() / (start * (rewards / BETA).exp()).sum()
    assert (start.sum(), (start - optimum).abs().sum() / 2 > 0.15) == (pytest.approx(1, abs=1e-5), True)

    prepare(policy)
    shared = {"steps": 100, "epochs": 1, "learning_rate": 4e-3, "schedule": "linear", "batch_size": 128}
    settings = OptimizeSettings(kl={"beta": BETA}, unfinished_penalty=0, **shared | options)
    environment = ToolsAndUser(EnvironmentSettings(user=echoing_user))
    anchors, rows = Anchors(reference, reference), [PromptRow("good")]
    objective = make_objective(RolloutSource(policy, anchors, BothTurns(), rows, settings, 0, environment=environment))
    for number in range(1, settings.steps + 1):
        objective.step(number)
    trained = tiny.model(**sizes)
    trained.load_state_dict(policy.model.state_dict())
    distance = float((torch.tensor(list(all_episodes(trained, tokenizer)))[:, 0] - optimum).abs().sum() / 2)
    print(f"Distance from the optimum: {distance:.4f}")
    return distance


@pytest.mark.long
@pytest.mark.parametrize("options", [{"algorithm": "rloo"}, {"critic": {"kind": "separate"}}], ids=str)
def test_two_turns_reach_the_exact_optimum(options):
    assert distance_from_the_optimum(options) < 0.03


@pytest.mark.long
def test_learning_from_the_users_tokens_too_misses_the_optimum(monkeypatch):
    masked = Episode.answer.fget

    def remove_the_mask(policy):
        def unmasked(episode):
            opening, last = episode.turns[0].exchange.prompt, episode.reply.exchange
            exchange = Exchange(opening, last.prompt[len(opening) :] + last.response)
            log_probs = policy.decoder.log_probs([exchange])
            zeros = torch.zeros_like(log_probs)
            return replace(masked(episode), exchange=exchange, log_probs=log_probs, entropies=zeros, values=zeros)

        monkeypatch.setattr(Episode, "answer", property(unmasked))

    assert distance_from_the_optimum({"algorithm": "rloo"}, remove_the_mask) > 0.06


def talkative(messages, row):
    return "so old" if len(messages) < 6 else None


def objective_with(user, reward=None, **options):
    settings = OptimizeSettings(
        **{"steps": 4, "batch_size": 8, "max_new_tokens": 12, "learning_rate": 3e-3, "checkpoint_every": 1} | options
    )
    sampling = {"chat": True, "max_new_tokens": 12, "stop_after": tuple(tiny.WORDS[::2])}
    policy, original = (tiny.policy(trainable=flag, **sampling) for flag in (True, False))
    environment = ToolsAndUser(EnvironmentSettings(user=user))
    anchors = Anchors(original, original)
    return make_objective(
        RolloutSource(policy, anchors, reward or Scoring(len), ROWS, settings, 0, environment=environment)
    )


@pytest.mark.parametrize("algorithm", ["ppo", "rloo", "grpo", "reinforce++", "rejection-sampling"])
def test_every_online_algorithm_learns_from_the_policys_tokens_alone(algorithm):
    judge = Scoring(len)
    objective = objective_with(talkative, judge, algorithm=algorithm)
    before = [weight.clone() for weight in objective.policy.model.parameters()]
    *_, step = [objective.step(number) for number in (1, 2, 3)]
    assert not all(map(torch.equal, before, objective.policy.model.parameters()))
    assert (step.metrics["episode/turns"], step.metrics["episode/ended/done"]) == (3, 1)
    for row, request in zip(step.audit, one_by_one(judge.requests[-8:]), strict=True):
        replies = [message["content"] for message in row["conversation"] if message["role"] == "assistant"]
        assert objective.policy.encoder.decode(row["tokens"]).split() == " ".join(replies).split()
        assert (len(request.prompt), request.responses) == (5, (replies[-1],))


def test_an_episode_whose_user_is_down_teaches_nothing():
    def flaky(messages, row):
        if len(messages[0]["content"]) % 2:
            raise ConnectionError
        return talkative(messages, row)

    rollout = objective_with(flaky, algorithm="rloo", batch_size=32).roll(1)
    is_up = [episode.ending != "outage" for episode in rollout.episodes]
    assert (rollout.loss_mask.any(1).tolist(), rollout.is_scored.tolist(), all(is_up)) == (is_up, is_up, False)


def test_training_that_dies_in_mid_episode_resumes_to_the_same_weights(tmp_path):
    calls = itertools.count()

    def dying(messages, row):
        if next(calls) == 2 * 24 + 11:  # in the second turn of the third step
            raise KeyboardInterrupt
        return talkative(messages, row)

    def trained(user, folder):
        objective = objective_with(user)
        train(objective, objective.settings, None, Checkpoints(tmp_path / folder))
        return objective.policy.model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        trained(dying, "killed")
    torch.testing.assert_close(trained(talkative, "killed"), trained(talkative, "whole"), atol=0, rtol=0)


def test_the_loop_penalty_reads_later_turns_too(monkeypatch):
    read = []
    monkeypatch.setattr(online, "accumulate_greedy_losses", lambda *given: read.extend(given[3]) or {})
    objective = objective_with(talkative, algorithm="rloo", loop_penalty=1)
    for number in (1, 2, 3):
        objective.step(number)
    texts = [objective.policy.encoder.decode(sample.exchange.prompt) for sample in read]
    assert {min(2, text.count("user so old assistant")) for text in texts} == {0, 1, 2}

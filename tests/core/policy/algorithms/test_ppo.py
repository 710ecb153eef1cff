import math

import pytest
import torch

from rlhf_core.errors import RlhfError
from rlhf_core.judges.model import ModelScorer
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.storage.finding import find_model
from rlhf_core.policy.algorithms.ppo.critic import Critic
from rlhf_core.reward.model import RewardModel
from tests import tiny
from tests.core.policy.training import Scoring, make_ppo

CRITICS = [{"kind": "separate"}, {"kind": "shared"}]


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "gemma2", "bloom"])
@pytest.mark.parametrize("chat", [False, True])
def test_before_the_first_update_the_ratio_is_one_and_kl_is_zero(architecture, chat):
    ppo = make_ppo(architecture, chat=chat, temperature=0.8)
    rollout = ppo.source.roll(1)
    again = ppo.policy.decoder.log_probs(rollout.exchanges)
    assert (again - rollout.log_probs[rollout.mask]).abs().max() < 1e-4
    assert (rollout.reference_log_probs - rollout.log_probs).abs().max() < 1e-4
    metrics = ppo.step(1).metrics
    assert abs(metrics["policy/kl"]) < 1e-4
    assert metrics["policy/sampler_gap"] < 1e-4


def test_in_bf16_the_gap_is_logged_and_small_updates_reach_fp32_weights():
    ppo = make_ppo("wide-llama", hardware=tiny.cpu(precision="bf16"), learning_rate=1e-6, epochs=1)
    weight = ppo.policy.model.model.norm.weight  # ones, which bf16 cannot move by less than 0.004
    step = ppo.step(1)
    assert step.metrics["policy/sampler_gap"] < 0.05
    assert weight.dtype == torch.float32
    assert 0 < (weight - 1).abs().max() < 1e-5
    assert ppo.source.roll(2).log_probs.dtype == torch.float32
    assert torch.bfloat16 in {weight.dtype for weight in ppo.source.anchors.original.model.parameters()}


def test_a_sampler_that_disagrees_with_the_trainer_stops_the_step():
    ppo = make_ppo()
    rollout = ppo.source.roll(1)
    rollout.log_probs.sub_(0.3)
    with pytest.raises(RlhfError, match="training and sampling disagree"):
        ppo.learn(rollout, ppo.estimate(rollout), 1)


@pytest.mark.parametrize("critic", CRITICS)
@pytest.mark.parametrize("average", ["token", "sequence"])
def test_gradients_do_not_depend_on_the_micro_batch_split(critic, average):
    gradients = []
    for budget in (1, 30, 4096):
        ppo = make_ppo(hardware=tiny.cpu(micro_batch_tokens=budget), critic=critic, average=average, entropy_bonus=0.1)
        torch.nn.init.constant_(ppo.critic.head.weight, 0.05)
        rollout = ppo.source.roll(1, ppo.critic.head)
        ppo.accumulate_gradients(rollout, ppo.estimate(rollout).targets, range(16))
        gradients.append([p.grad for p in ppo.optimiser.parameters + ppo.critic_optimiser.parameters])
    torch.testing.assert_close(gradients[0], gradients[2], atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(gradients[1], gradients[2], atol=1e-5, rtol=1e-3)


def test_sharing_the_critics_first_pass_changes_nothing():
    results = []
    for learn in (False, True):
        ppo = make_ppo(hardware=tiny.cpu(micro_batch_tokens=40), reward=Scoring(len))
        torch.nn.init.normal_(ppo.critic.head.weight, std=0.1, generator=torch.Generator().manual_seed(0))
        rollout = ppo.source.roll(1)
        metrics = ppo.learn(rollout, ppo.estimate(rollout, learn=learn), 1)
        results.append((metrics, ppo.state()))
    torch.testing.assert_close(results[1], results[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("chat", "penalty"), [(True, 1.0), (False, 0.0)])
def test_the_score_lands_on_the_last_token_less_its_penalties(chat, penalty):
    ppo = make_ppo(
        chat=chat, batch_size=256, reward=Scoring(lambda text: 5.0), length_penalty=0.1, kl={"beta": 0}, gamma=0
    )
    rollout = ppo.source.roll(1)
    returns = ppo.estimate(rollout).targets.returns  # with no discounting forward, each token's own reward
    assert {(1, True), (8, False)} <= {(len(a.log_probs), a.finished) for a in rollout.answers}
    for row, answer in zip(returns, rollout.answers, strict=True):
        expected = [0.0] * 8
        expected[len(answer.log_probs) - 1] = 5 - 0.1 * len(answer.log_probs) - penalty * (not answer.finished)
        assert row.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("critic", CRITICS)
def test_a_batch_of_nothing_but_stop_tokens_trains(critic):
    ppo = make_ppo(critic=critic, batch_size=1)
    ppo.policy.stop_tokens = list(range(27))
    metrics = ppo.step(1).metrics
    assert metrics["policy/length"] == 1
    assert all(map(math.isfinite, metrics.values()))


def test_a_non_finite_reward_stops_the_step_and_names_the_answer():
    ppo = make_ppo(reward=Scoring(lambda text: math.nan if "good" in text else 0.0), batch_size=64)
    with pytest.raises(RlhfError, match=r"the reward for '.*good.*' is nan"):
        ppo.step(1)
    torch.testing.assert_close(ppo.policy.model.state_dict(), tiny.model().state_dict())


def test_a_non_finite_loss_stops_the_step_and_names_the_role():
    ppo = make_ppo()
    rollout = ppo.source.roll(1)
    targets = ppo.estimate(rollout).targets
    targets.returns.fill_(math.inf)
    with pytest.raises(RlhfError, match="critic's loss is inf"):
        ppo.accumulate_gradients(rollout, targets, range(16))


def test_a_reward_model_with_another_vocabulary_reads_the_text(tmp_path):
    network, words = tiny.classifier(), tiny.tokenizer(tiny.WORDS[::-1])
    reward = RewardModel.load(find_model(str(tiny.save(tmp_path, network, words))), tiny.cpu())
    ppo = make_ppo(reward=ModelScorer(reward))
    rollout = ppo.source.roll(1)
    texts = [row.prompt + answer.text for row, answer in zip(rollout.prompts, rollout.answers, strict=True)]
    expected = [network(torch.tensor([words(text)["input_ids"]])).logits.item() for text in texts]
    assert rollout.proxy == pytest.approx(expected, abs=1e-4)
    assert not Critic.create(ppo.policy, reward, shared=False).head.weight.any()


def test_a_critic_starts_as_the_reward_model_when_the_vocabulary_is_the_same(tmp_path):
    reward = RewardModel.load(find_model(str(tiny.save(tmp_path, tiny.classifier(seed=5)))), tiny.cpu())
    reward.scoring.mean, reward.scoring.std = 0.5, 2.0
    critic = Critic.create(tiny.policy(), reward, shared=False)
    value = critic.values(critic.trunk.response_hidden([Exchange(reward.encode("the film", " is good"), (2,))]))
    assert value.tolist() == pytest.approx([(reward.raw_scores(["the film"], [" is good"])[0] - 0.5) / 2], abs=1e-5)


@pytest.mark.parametrize("kind", ["separate", "shared"])
def test_in_warm_up_only_the_critic_learns(kind):
    ppo = make_ppo(critic={"kind": kind, "warmup_steps": 1}, reward=Scoring(len))
    ppo.step(1)
    torch.testing.assert_close(ppo.policy.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)
    assert ppo.critic.head.weight.any()
    ppo.step(2)
    assert not torch.equal(ppo.policy.model.lm_head.weight, tiny.model().lm_head.weight)


def test_frozen_layers_stay_and_the_others_learn():
    ppo = make_ppo(frozen_layers=1, reward=Scoring(len))
    ppo.step(1)
    before = tiny.model().state_dict()
    moved = {name for name, weight in ppo.policy.model.state_dict().items() if not torch.equal(weight, before[name])}
    assert {name.split(".")[1] + name.split(".")[2] for name in moved} == {"h1", "ln_fweight", "ln_fbias"}


def test_the_entropy_bonus_raises_entropy():
    ppo = make_ppo(reward=Scoring(lambda text: 0.0), entropy_bonus=5.0, kl={"beta": 0})
    entropies = [ppo.step(number).metrics["policy/entropy"] for number in range(1, 7)]
    assert entropies[-1] > entropies[0] + 0.1

"""RLOO, GRPO and REINFORCE++, against plain loops over a plain transformers model."""

import statistics

import pytest
import torch
from pydantic import ValidationError

from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.policy.settings import OptimizeSettings
from tests import tiny
from tests.core.policy.test_loop import Recording
from tests.core.policy.training import Scoring, make_ppo

BETA = 0.3
GROUP = 4
CRITIC_FREE = ["rloo", "grpo", "reinforce++"]


def plain_advantages(algorithm, scores, penalties):
    """For each answer, for each token."""
    answers = list(zip(scores, penalties, strict=True))
    if algorithm == "reinforce++":
        to_go = [[score - sum(paid[t:]) for t in range(len(paid))] for score, paid in answers]
        every = [value for row in to_go for value in row]
        return [[(value - statistics.fmean(every)) / statistics.pstdev(every) for value in row] for row in to_go]
    returns = [score - sum(paid) for score, paid in answers]
    advantages = []
    for row, (score, paid) in enumerate(answers):
        group = range(row - row % GROUP, row - row % GROUP + GROUP)
        if algorithm == "rloo":
            advantage = returns[row] - statistics.fmean(returns[other] for other in group if other != row)
        else:
            peers = [scores[other] for other in group]
            advantage = (score - statistics.fmean(peers)) / (statistics.stdev(peers) + 1e-4)
        advantages.append([advantage] * len(paid))
    return advantages


@pytest.mark.parametrize("algorithm", CRITIC_FREE)
def test_loss_and_gradient_match_a_plain_derivation(algorithm):
    options = {"group_size": GROUP, "kl": {"beta": BETA}, "clip": 0.05, "clip_high": 0.1}
    method = make_ppo(algorithm=algorithm, hardware=tiny.cpu(micro_batch_tokens=30), reward=Scoring(len), **options)
    method.step(1)
    rollout = method.source.roll(2)
    method.step(3)  # so that the policy, the sampler and the reference all differ
    advantages = method.advantages(rollout)
    measured = method.accumulate_gradients(rollout, advantages, range(16))

    plain = tiny.model()
    plain.load_state_dict(method.policy.model.state_dict())
    olds = [answer.log_probs for answer in rollout.answers]
    references = [row[: len(old)] for row, old in zip(rollout.reference_log_probs, olds, strict=True)]
    penalties = [(BETA * (old - reference)).tolist() for old, reference in zip(olds, references, strict=True)]
    expected, terms = plain_advantages(algorithm, rollout.scores.tolist(), penalties), []
    for exchange, old, reference, wanted in zip(rollout.exchanges, olds, references, expected, strict=True):
        log_p = plain(torch.tensor([exchange.inputs])).logits[0, len(exchange.prompt) - 1 :].log_softmax(-1)
        for t, token in enumerate(exchange.response):
            ratio, gap = (log_p[t, token] - old[t]).exp(), reference[t] - log_p[t, token]
            kl = BETA * (gap.exp() - gap - 1) * (algorithm == "grpo")
            terms.append(kl - min(ratio * wanted[t], ratio.clamp(0.95, 1.1) * wanted[t]))
    loss = torch.stack(terms).mean()
    loss.backward()
    assert measured["policy/loss"] == pytest.approx(loss.item(), abs=1e-4) and measured["policy/clip_fraction"] > 0.1
    ours, theirs = ([weight.grad for weight in model.parameters()] for model in (method.policy.model, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("algorithm", CRITIC_FREE)
def test_it_learns_and_a_resumed_run_equals_an_unbroken_one(tmp_path, algorithm):
    def run(folder, reporter):
        method = make_ppo(algorithm=algorithm, steps=8, batch_size=32, checkpoint_every=3, kl={"target": 1})
        train(method, method.settings, None, Checkpoints(tmp_path / folder), reporter)
        return method.policy.model.state_dict() | method.state()

    with pytest.raises(KeyboardInterrupt):
        run("broken", Recording(5))
    torch.testing.assert_close(run("broken", Recording()), run("whole", seen := Recording()), atol=0, rtol=0)
    assert seen.values["proxy/reward", 8] > seen.values["proxy/reward", 1] + 0.5


def test_grpo_can_skip_prompts_whose_answers_all_score_the_same():
    method = make_ppo(algorithm="grpo", reward=Scoring(lambda text: 1.0), grpo={"skip_equal": True})
    step = method.step(1)
    assert step.metrics["policy/skipped"] == 1 and len({row["prompt"] for row in step.audit}) == 16 // GROUP
    torch.testing.assert_close(method.policy.model.state_dict(), tiny.model().state_dict())


@pytest.mark.parametrize(("options", "message"), [({"group_size": 1}, "at least 2"), ({"batch_size": 6}, "multiple")])
def test_groups_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValidationError, match=message):
        OptimizeSettings(algorithm="rloo", **options)


@pytest.mark.parametrize("algorithm", CRITIC_FREE)
@pytest.mark.parametrize("score", [0.35, 1e6 / 7])
def test_equal_scores_move_no_weight(algorithm, score):
    options = {"batch_size": 14, "group_size": 7, "unfinished_penalty": 0, "loop_penalty": 0, "kl": {"beta": 0}}
    method = make_ppo(algorithm=algorithm, reward=Scoring(lambda text: score), **options)
    before = [weight.detach().clone() for weight in method.optimiser.parameters]
    method.step(1)
    assert all(map(torch.equal, before, method.optimiser.parameters))


def test_grpo_can_centre_the_scores_without_standardising_them():
    method = make_ppo(algorithm="grpo", reward=Scoring(len), grpo={"standardise": False})
    rollout = method.source.roll(1)
    groups = rollout.scores.view(-1, GROUP)
    assert groups.std(1).min() > 1.5
    torch.testing.assert_close(method.advantages(rollout)[:, 0], (groups - groups.mean(1, keepdim=True)).flatten())

import pytest
import torch

from rlhf_core.distributed.optimiser import Optimiser
from rlhf_core.policy.advantages import gae, token_rewards, whiten
from rlhf_core.policy.algorithms.policy_gradient.losses import clipped_objective, clipped_value_loss, token_weights
from rlhf_core.policy.algorithms.policy_gradient.updates import next_beta, ratio_metrics
from rlhf_core.policy.settings import KLSettings
from tests import tiny


@pytest.mark.parametrize("padding", [0, 3])
def test_worked_example(padding):
    def row(*values):
        return torch.tensor([[*values, *[9.0] * padding]])

    mask = torch.arange(5 + padding)[None] < 5
    old, new = row(-0.9, -1.2, -0.3, -2.0, -0.1), row(-0.7, -1.1, -0.3, -1.2, -0.1)
    rewards = token_rewards(old, row(-0.8, -1.0, -0.3, -2.6, -0.1), torch.tensor([1.4]), mask, beta=0.1)
    advantages = gae(rewards, row(0.50, 0.55, 0.60, 0.70, 0.90), mask, gamma=1, gae_lambda=0.95)
    objective = clipped_objective(new, old, advantages, clip=0.2)[mask]
    assert rewards[mask].tolist() == pytest.approx([0.010, 0.020, 0, -0.060, 1.400], abs=5e-4)
    assert advantages[mask].tolist() == pytest.approx([0.744, 0.720, 0.684, 0.615, 0.500], abs=6e-4)
    assert objective.tolist() == pytest.approx([0.893, 0.796, 0.684, 0.738, 0.500], abs=6e-4)
    assert objective.mean().item() == pytest.approx(0.722, abs=5e-4)
    assert not advantages[~mask].any()


def test_gae_equals_its_sum_of_discounted_errors():
    rewards, values = torch.randn(2, 6, 7, generator=torch.Generator().manual_seed(0))
    lengths = [7, 1, 3, 4, 2, 6]
    advantages = gae(rewards, values, torch.arange(7) < torch.tensor(lengths)[:, None], 0.9, 0.8)
    for b, n in enumerate(lengths):
        errors = [rewards[b, t] + 0.9 * (values[b, t + 1] if t + 1 < n else 0) - values[b, t] for t in range(n)]
        expected = [sum(0.72**k * error for k, error in enumerate(errors[t:])).item() for t in range(n)]
        assert advantages[b, :n].tolist() == pytest.approx(expected, abs=1e-5)


def test_whitening_sees_only_real_tokens():
    mask = torch.tensor([[True, False], [True, False]])
    assert whiten(torch.tensor([[1.0, 99.0], [3.0, -7.0]]), mask).flatten().tolist() == pytest.approx([-1, 0, 1, 0])


def test_the_clip_is_pessimistic():
    doubled = torch.tensor([2.0, 2.0, 0.5, 0.5]).log()
    gains = clipped_objective(doubled, torch.zeros(4), torch.tensor([1.0, -1.0, 1.0, -1.0]), 0.2)
    assert gains.tolist() == pytest.approx([1.2, -2.0, 0.5, -0.8])
    losses = clipped_value_loss(torch.tensor([0.9, -1.0]), torch.zeros(2), torch.ones(2), 0.2)
    assert losses.tolist() == pytest.approx([0.32, 2.0])


def test_loss_weights():
    mask = torch.tensor([[True, True, True], [True, False, False]])
    assert token_weights(mask, per_sequence=False)[mask].tolist() == pytest.approx([0.25] * 4)
    assert token_weights(mask, per_sequence=True)[mask].tolist() == pytest.approx([1 / 6] * 3 + [0.5])


@pytest.mark.parametrize(("kl", "factor"), [(6.6, 1.001), (60, 1.002), (0, 0.998), (6, 1)])
def test_adaptive_beta(kl, factor):
    assert next_beta(0.1, kl, 100, KLSettings(target=6, horizon=10_000)) == pytest.approx(0.1 * factor)
    assert next_beta(0.1, kl, 100, KLSettings()) == 0.1


@pytest.mark.parametrize("size", [0.01, 100.0])
def test_clipping_within_the_fused_step_equals_clipping_before_it(size):
    ours, plain = (torch.nn.Parameter(torch.ones(5)) for _ in range(2))
    optimiser = Optimiser("policy", [ours], tiny.cpu(), 0.1, eps=0.1)
    adam = torch.optim.AdamW([plain], 0.1, eps=0.1, weight_decay=0)
    for scale in (size, 1 / size, size):
        ours.grad, plain.grad = (scale * torch.arange(5.0) for _ in range(2))
        assert optimiser.step() == pytest.approx(float(torch.nn.utils.clip_grad_norm_([plain], 1.0)))
        adam.step()
    torch.testing.assert_close(ours, plain)


def test_the_norm_of_a_gradient_as_large_as_a_vocabulary_is_accurate():
    weight = torch.nn.Parameter(torch.zeros(50_000, 256))
    weight.grad = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    exact = float(weight.grad.double().norm())
    assert Optimiser("policy", [weight], tiny.cpu(), 0.1).step() == pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize(("clip_high", "share"), [(None, 0.75), (0.4, 0.5)])
def test_the_clip_fraction_counts_ratios_outside_both_bounds(clip_high, share):
    ratios = torch.tensor([0.7, 1.1, 1.3, 1.5])
    metrics = ratio_metrics(ratios.log(), torch.full([4], 0.25), clip=0.2, clip_high=clip_high)
    assert metrics["policy/clip_fraction"] == share

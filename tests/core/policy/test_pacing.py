import numpy as np
import pytest
import torch

from rlhf_core.policy.advantages import less_prompt_baseline
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.policy.pacing import Movement, Pacer
from rlhf_core.policy.settings import OptimizeSettings
from tests.core.policy.test_loop import Recording
from tests.core.policy.training import Scoring, make_ppo


def curves(method, steps):
    metrics = [method.step(number).metrics for number in range(1, steps + 1)]
    return {name: np.array([step[name] for step in metrics]) for name in metrics[-1]}


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
@pytest.mark.parametrize("algorithm", ["ppo", "rloo", "grpo", "reinforce++", "rejection-sampling"])
def test_every_online_method_holds_the_kl_of_a_step_and_learns(algorithm, lora):
    measured = curves(
        make_ppo(algorithm=algorithm, lora=lora, learning_rate=None, kl_per_step=0.004, batch_size=32), 20
    )
    assert 0.002 < np.median(measured["policy/step_kl"][8:]) < 0.008
    assert measured["proxy/reward"][-4:].mean() > measured["proxy/reward"][:4].mean() + 0.3


def test_a_given_rate_stays_fixed_and_changes_nothing_else():
    method = make_ppo(learning_rate=0.003)
    assert set(curves(method, 3)["policy/learning_rate"]) == {0.003}
    given, paced = OptimizeSettings(learning_rate=0.003), OptimizeSettings()
    assert given.model_dump(exclude={"learning_rate"}) == paced.model_dump(exclude={"learning_rate"})
    assert (given.answers_per_prompt, given.has_separate_critic) == (paced.answers_per_prompt, False) == (4, False)
    # A paced run's first step is at its first rate. Given that rate, the step is the same.
    first = make_ppo(learning_rate=None)
    same = make_ppo(learning_rate=first.first_rate)
    first.step(1), same.step(1)
    assert all(torch.equal(tensor, first.state()[name]) for name, tensor in same.state().items())
    assert OptimizeSettings(batch_size=7).answers_per_prompt == 1


def test_the_rate_does_not_climb_while_the_reward_is_flat():
    method = make_ppo(algorithm="rloo", learning_rate=None, reward=Scoring(lambda text: 0.0))
    rates = curves(method, 5)["policy/learning_rate"]
    assert rates.max() == rates[0]


def test_rounding_is_not_taken_for_movement():
    """With long answers in bf16 the noise alone is above the target, which would drive the rate to its floor."""
    pacer = Pacer(target=0.02)
    for _ in range(30):
        pacer.adapt(Movement(kl=0.2 + 0.05 * pacer.factor**2, noise=0.2), 1.0, has_signal=True)
    assert pacer.factor == pytest.approx(2, rel=0.01)


def test_pacing_does_not_undo_a_decaying_schedule():
    pacer = Pacer(target=0.1)
    pacer.adapt(Movement(kl=0.1 * 0.5**2, noise=0), 0.5, has_signal=True)
    assert pacer.factor == pytest.approx(1)


def test_a_paced_run_resumes_exactly(tmp_path):
    def run(folder, reporter):
        method = make_ppo(learning_rate=None, steps=5, checkpoint_every=1)
        train(method, method.settings, None, Checkpoints(tmp_path / folder), reporter)
        return method.policy.model.state_dict() | method.state()

    whole = run("whole", Recording())
    with pytest.raises(KeyboardInterrupt):
        run("broken", Recording(interrupt_at=4))
    torch.testing.assert_close(run("broken", Recording()), whole, atol=0, rtol=0)
    assert whole["pacing/0/factor"] != 1


def test_the_prompt_baseline_by_hand():
    advantages = torch.tensor([[1.0, 3.0], [5.0, 0.0], [7.0, 7.0], [8.0, 8.0]])
    mask = torch.tensor([[True, True], [True, False], [True, True], [True, True]])
    assert less_prompt_baseline(advantages, mask, 2).tolist() == [[-4, -2], [3, 0], [-1, -1], [1, 1]]


@pytest.mark.parametrize(
    ("given", "unfinished", "answers_end", "penalty"),
    [
        ({}, 0.3, True, 1.0),
        ({}, 0.9, True, 0.0),
        ({}, 0.3, False, 0.0),
        ({"unfinished_penalty": 2}, 0.9, True, 2.0),
        ({"max_unfinished": 1}, 0.9, True, 1.0),
    ],
)
def test_the_default_penalty_is_off_where_most_answers_hit_the_cap(given, unfinished, answers_end, penalty):
    settings = OptimizeSettings(**given).for_start(unfinished, answers_end=answers_end)
    assert settings.penalty_for_unfinished("chat") == penalty

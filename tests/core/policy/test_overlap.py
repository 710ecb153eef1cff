"""Learning from stale or skewed samples, and the work that goes on beside a step."""

import random
import threading
from dataclasses import replace

import pytest
import torch

from rlhf_core.errors import RlhfError
from rlhf_core.generation.correction import correct
from rlhf_core.judges.settings import FunctionJudge, MathJudge, ModelJudge
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.runtime.reporter import Reporter
from tests import tiny
from tests.core.policy.training import Scoring, make_ppo, make_validator

PATIENCE = 60  # seconds that a test waits for another thread, before it fails


def overlapping(**options):
    objective = make_ppo(**{"overlap": True, "learning_rate": 3e-4, "kl_budget": None, "batch_size": 8} | options)
    return make_objective(replace(objective.source, judges_in_background=True))


def run(objective, folder, reporter=None):
    validator = make_validator(objective, every=3)
    train(objective, objective.settings, validator, Checkpoints(folder), reporter or Reporter())
    return objective.policy.model.state_dict()


def test_weights_are_the_ratio_of_the_two_probabilities_up_to_two():
    policy = tiny.policy(max_new_tokens=1)
    samples = tiny.replies(policy, tiny.prompts(20), seed=0)
    shifts = torch.tensor([0.5, 4.0, 1.25] + [1.0] * 17).log()
    reported = [replace(one, log_probs=one.log_probs - shift) for one, shift in zip(samples, shifts, strict=True)]
    correction = correct(reported, policy.decoder, value_head=None)
    assert correction.weights[:4].tolist() == pytest.approx([0.5, 2, 1.25, 1], abs=1e-4)
    assert list(correction.metrics.values()) == pytest.approx([2.3026 / 20, 1.3863, 1 / 20], abs=1e-4)
    with pytest.raises(RlhfError, match=r"0\.30 nats a token"):
        correct([replace(one, log_probs=one.log_probs - 0.3) for one in samples], policy.decoder, value_head=None)


@pytest.mark.parametrize("options", [{"algorithm": "rloo"}, {"critic": {"kind": "separate"}}])
def test_a_tokens_weight_scales_the_policys_gradient_and_not_the_critics(options):
    def norms(weight):
        objective = make_ppo(epochs=1, **options)
        rollout = objective.roll(1)
        metrics = objective.learn_from(replace(rollout, importance_weights=weight * rollout.importance_weights), 1)
        return metrics["policy/grad_norm"], metrics.get("critic/grad_norm")

    policy_norm, critic_norm = norms(1.0)
    assert norms(0.5) == (pytest.approx(policy_norm / 2), critic_norm)


def test_batches_are_one_step_stale_and_the_next_is_judged_during_the_update():
    judging = threading.Semaphore(0)
    updating = threading.Semaphore(1)  # the first batch is judged before any update

    class Waiting(Scoring):
        def score(self, requests):
            if threading.current_thread() is not threading.main_thread():
                assert updating.acquire(timeout=PATIENCE)
                judging.release()
            return super().score(requests)

    rloo = overlapping(algorithm="rloo", reward=Waiting(), steps=4)
    learn_from = rloo.learn_from

    def learn_while_judging(rollout, number):
        updating.release()
        assert judging.acquire(timeout=PATIENCE)
        return learn_from(rollout, number)

    rloo.learn_from = learn_while_judging
    steps = []
    for number in range(1, 5):
        steps.append(rloo.step(number))
        rloo.policy.weights_changed(number)
    assert [step.audit[0]["policy_step"] for step in steps] == ["0", "0", "1", "2"]
    assert [step.metrics["policy/generator_gap"] > 1e-4 for step in steps] == [False, True, True, True]
    assert len(rloo.source.reward.requests) == 5 * 8  # the first batch is also judged in the main thread


@pytest.mark.parametrize("options", [{"algorithm": "rloo"}, {"critic": {"kind": "shared"}}])
def test_a_resumed_run_equals_an_unbroken_one_and_one_that_judges_in_turn(tmp_path, options):
    class Crash(Reporter):
        def progress(self, label, done, total, detail=""):
            if (label, done) == ("Training", 4):
                raise KeyboardInterrupt

    unbroken = run(overlapping(**options), tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        run(overlapping(**options), tmp_path / "broken", Crash())
    in_turn = make_objective(replace(overlapping(**options).source, judges_in_background=False))
    torch.testing.assert_close(run(in_turn, tmp_path / "broken"), unbroken, atol=0, rtol=0)


def test_a_reward_that_quietly_fails_in_a_thread_is_refused_and_a_random_one_is_not():
    def needs_signals(text):
        is_correct = threading.current_thread() is threading.main_thread()
        return is_correct - len(text) / 1000

    with pytest.raises(RlhfError, match="may use signals"):
        overlapping(algorithm="rloo", reward=Scoring(needs_signals)).step(1)
    noise = random.Random(0)
    assert overlapping(algorithm="rloo", reward=Scoring(lambda text: noise.random())).step(1).audit


def test_a_judge_that_fails_on_the_next_batch_does_not_cost_this_steps_checkpoint(tmp_path):
    class FailingLater(Scoring):
        def score(self, requests):
            if len(self.requests) == 3 * 8:  # the first batch is judged twice
                raise RlhfError("no credit")
            return super().score(requests)

    rloo = overlapping(algorithm="rloo", reward=FailingLater(), checkpoint_every=2)
    with pytest.raises(RlhfError, match="no credit"):
        train(rloo, rloo.settings, None, Checkpoints(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000002"]


def test_only_judges_that_need_neither_the_device_nor_signals_leave_the_main_thread():
    judges = [FunctionJudge(function="judge.py:score"), MathJudge(), ModelJudge(model="reward")]
    assert [judge.runs_in_background for judge in judges] == [True, False, False]


def test_steps_do_not_wait_for_their_records_and_a_checkpoint_does(tmp_path):
    at_step_three = threading.Event()
    written = []

    class Slow(Reporter):
        def progress(self, label, done, total, detail=""):
            if done == 3:
                at_step_three.set()

        def metrics(self, values, step=0):
            assert at_step_three.wait(PATIENCE)
            assert not (tmp_path / f"step-{4 if step <= 4 else 6:08d}").exists()
            written.append(step)

        def checkpoint(self, step, folder):
            written.append((folder / "model.safetensors").exists())

    rloo = make_ppo(algorithm="rloo", checkpoint_every=4, kl_budget=None)
    train(rloo, rloo.settings, None, Checkpoints(tmp_path), Slow())
    assert written == [1, 2, 3, 4, True, 5, 6, True]


def test_no_checkpoint_is_saved_past_a_record_that_could_not_be_written(tmp_path):
    class Failing(Reporter):
        def metrics(self, values, step=0):
            if step == 4:
                raise RlhfError("the disk is full")

    rloo = make_ppo(algorithm="rloo", checkpoint_every=2, kl_budget=None)
    with pytest.raises(RlhfError, match="disk is full"):
        train(rloo, rloo.settings, None, Checkpoints(tmp_path), Failing())
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000002"]

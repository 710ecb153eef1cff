from collections import Counter
from dataclasses import replace

import pytest
import torch

from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.policy.validation import Evaluation, best_evaluation, gold_has_stalled
from rlhf_core.runtime.reporter import Reporter
from tests.core.policy.training import ROWS, Scoring, make_ppo, make_validator


class Recording(Reporter):
    def __init__(self, interrupt_at=None):
        self.interrupt_at, self.values, self.checkpoints, self.said = interrupt_at, {}, [], ""

    def say(self, message):
        self.said += message

    def metrics(self, values, step=0):
        if step == self.interrupt_at:
            raise KeyboardInterrupt
        self.values |= {(name, step): value for name, value in values.items() if not name.startswith("time/")}

    def checkpoint(self, step, folder):
        assert list(folder.rglob("*model.safetensors"))
        self.checkpoints.append(step)


@pytest.mark.parametrize("critic", [{"kind": "separate", "warmup_steps": 1}, {"kind": "shared"}])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, critic):
    def run(folder, reporter):
        options = {"checkpoint_every": 1, "minibatches": 2, "schedule": "linear", "critic": critic}
        ppo = make_ppo(steps=7, kl={"target": 0.1, "horizon": 20}, **options)
        progress = train(ppo, ppo.settings, make_validator(ppo, every=3), Checkpoints(tmp_path / folder), reporter)
        return progress, ppo.policy.model.state_dict() | ppo.state()

    expected_progress, expected_state = run("whole", whole := Recording())
    parts = [Recording(3), Recording(5), Recording()]
    for part in parts[:2]:
        with pytest.raises(KeyboardInterrupt):
            run("broken", part)
    progress, state = run("broken", parts[2])

    torch.testing.assert_close(state, expected_state, atol=0, rtol=0)
    assert progress == expected_progress
    assert parts[0].values | parts[1].values | parts[2].values == whole.values
    assert min(step for _, step in parts[2].values) == 5
    assert whole.values["policy/beta", 7] != whole.values["policy/beta", 1]


def test_every_prompt_is_used_once_before_any_again():
    source = make_ppo(batch_size=6, group_size=1).source
    used = [row.prompt for step in range(1, 15) for row in source.prompts_at(step)]
    assert Counter(used[:42]) == Counter(used[42:]) == Counter(row.prompt for row in ROWS)
    assert used[:42] != used[42:]


def test_training_stops_when_gold_falls_though_the_proxy_rises(tmp_path):
    ppo = make_ppo(steps=50, batch_size=64)
    gold = Scoring(lambda text: -float(text.split().count("good")))
    checkpoints = Checkpoints(tmp_path)
    progress = train(ppo, ppo.settings, make_validator(ppo, gold, patience=2), checkpoints, seen := Recording())
    assert (progress.step, progress.best_step, seen.checkpoints) == (4, 2, [2, 4])
    assert progress.evaluations[-1].proxy > progress.evaluations[0].proxy
    assert checkpoints.policy_folder(2).exists()


@pytest.mark.parametrize("flat", [True, False])
def test_a_reward_that_tells_no_answers_apart_gets_a_warning(tmp_path, flat):
    ppo = make_ppo(steps=1)
    validator = replace(make_validator(ppo), proxy=Scoring(lambda text: 0.0 if flat else float(len(text))))
    train(ppo, ppo.settings, validator, Checkpoints(tmp_path), seen := Recording())
    assert seen.said.count("the same score") == flat


def test_a_gold_that_gives_no_verdict_logs_no_score(tmp_path):
    ppo = make_ppo(steps=1)
    train(
        ppo, ppo.settings, make_validator(ppo, Scoring(lambda text: None)), Checkpoints(tmp_path), seen := Recording()
    )
    assert seen.values["gold/abstained", 1] == 1
    assert not {name for name, step in seen.values} & {"gold/score", "gold/win_rate"}


@pytest.mark.parametrize(("limit", "reason"), [("kl_budget", "KL budget"), ("max_kl", "cap")])
def test_training_stops_at_a_kl_limit(tmp_path, limit, reason):
    ppo = make_ppo(steps=50, **{limit: 1.5})
    progress = train(ppo, ppo.settings, None, Checkpoints(tmp_path), seen := Recording())
    kls = [seen.values["policy/kl", step] for step in range(1, progress.step + 1)]
    assert reason in progress.stopped
    assert max(kls[:-1]) < 1.5 <= kls[-1]


def test_a_checkpoint_that_fails_a_guard_is_neither_best_nor_progress():
    golds = [(0.0, []), (1.0, []), (5.0, ["too long"]), (6.0, ["too long"])]
    evaluations = [Evaluation(step, gold, 0, 0, 0.5, failures, [], None) for step, (gold, failures) in enumerate(golds)]
    assert best_evaluation(evaluations).step == 1
    assert gold_has_stalled(evaluations, 2)
    assert not gold_has_stalled(evaluations, 3)

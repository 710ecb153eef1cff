"""Algorithms from outside the package, and the loss mask."""

import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from rlhf_core.errors import InputError
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.algorithms.policy_gradient.losses import token_weights
from rlhf_core.policy.algorithms.sft import SFT
from rlhf_core.policy.checkpoints import Checkpoints
from rlhf_core.policy.loop import train
from rlhf_core.policy.objective import OfflineSource
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_core.recipe import load_recipe
from tests import ROOT, tiny
from tests.core.policy.test_loop import Recording
from tests.core.policy.training import Scoring, make_ppo, votes

MEDIAN = f"{ROOT}/examples/plugins/median_advantage.py:MedianAdvantage"
CAPPED = f"{ROOT}/examples/plugins/capped_ratio_loss.py:CappedRatioLoss"
RECIPE = "name: a\npolicy: {model: m}\nprompts: {source: p}\nreward: {judge: {kind: math}}\n"
PLUGINS = """
from rlhf_core.policy import algorithms
from rlhf_core.settings import Section


class RunningBaseline(algorithms.AdvantageEstimator):
    baseline = 0.0

    def advantages(self, rollout, beta):
        advantages = rollout.scores - self.baseline
        self.baseline = 0.5 * self.baseline + 0.5 * rollout.scores.mean()
        return advantages

    def state(self):
        return {"baseline": self.baseline}

    def restore(self, state):
        self.baseline = state["baseline"]


class AboveTheMean(algorithms.Algorithm):
    def objective(self, source):
        from rlhf_core.policy.likelihood import accumulate_likelihood
        from rlhf_core.policy.online import OnlineObjective

        class Imitation(OnlineObjective):
            def learn_from(self, rollout, number):
                good = [e for e, score in zip(rollout.exchanges, rollout.scores) if score >= rollout.scores.mean()]
                loss = accumulate_likelihood(self.policy.decoder, self.optimiser, good)
                return {"policy/loss": loss} | self.update(number)

        return Imitation(source)


class Needy(algorithms.RLOO):
    class Options(Section):
        margin: float


class Incomplete(algorithms.AdvantageEstimator):
    pass


class Unrelated:
    pass


class Ignored(algorithms.PPOAlgorithm):
    def advantages(self, rollout, beta):
        return rollout.scores


class Column(algorithms.AdvantageEstimator):
    def advantages(self, rollout, beta):
        return rollout.scores[:, None]


class Averaged(algorithms.PPOAlgorithm):
    def token_loss(self, inputs):
        return super().token_loss(inputs).mean()


class ZeroOverZero(algorithms.AdvantageEstimator):
    def advantages(self, rollout, beta):
        return rollout.scores * 0 / 0


class FirstTwoTokens:
    def loss_mask(self, rollout):
        mask = rollout.mask.new_zeros(rollout.mask.shape)
        mask[:, :2] = True
        return mask


class MaskedPPO(FirstTwoTokens, algorithms.PPOAlgorithm):
    pass


class MaskedGRPO(FirstTwoTokens, algorithms.GRPO):
    pass


class MaskedDPO(FirstTwoTokens, algorithms.DPOAlgorithm):
    pass


class MaskedKTO(FirstTwoTokens, algorithms.KTOAlgorithm):
    pass


class MaskedRejection(FirstTwoTokens, algorithms.RejectionSamplingAlgorithm):
    pass
"""


@pytest.fixture
def plugins(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(PLUGINS)
    return path


def optimize_section(folder, text):
    (folder / "recipe.yaml").write_text(f"{RECIPE}optimize: {text}\n")
    return load_recipe(folder / "recipe.yaml").optimize


@pytest.mark.parametrize("target", [MEDIAN, CAPPED, "RunningBaseline", "AboveTheMean"], ids=lambda t: t.split(":")[-1])
def test_a_plugin_learns_when_paced_and_a_resumed_run_equals_an_unbroken_one(plugins, target):
    algorithm = target if ":" in target else f"{plugins}:{target}"

    def run(folder, reporter):
        method = make_ppo(algorithm=algorithm, steps=8, batch_size=32, checkpoint_every=6, learning_rate=None)
        train(method, method.settings, None, Checkpoints(plugins.parent / folder), reporter)
        return method.policy.model.state_dict() | method.state()

    seen = Recording()
    whole = run("whole", seen)
    with pytest.raises(KeyboardInterrupt):
        run("broken", Recording(interrupt_at=7))
    torch.testing.assert_close(run("broken", Recording()), whole, atol=0, rtol=0)
    assert whole["pacing/0/factor"] != 1
    assert seen.values["proxy/reward", 8] > seen.values["proxy/reward", 1] + 0.3


def test_the_median_example_by_hand():
    method = make_ppo(algorithm=MEDIAN, options={"limit": 3}, batch_size=4, kl={"beta": 0})
    rollout = replace(method.source.roll(1), scores=torch.tensor([0.0, 1.0, 2.0, 100.0]))
    assert method.advantages(rollout)[:, 0].tolist() == [-1.5, -0.5, 0.5, 3.0]


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{algorithm: rlo}", "'rlo' is no algorithm. Give one of ppo, rloo"),
        ("{algorithm: 'absent.py:Needy'}", "absent.py does not exist"),
        ("{algorithm: 'mine.py:Absent'}", "named 'Absent'"),
        ("{algorithm: 'mine.py:Unrelated'}", "mine.py:Unrelated is not an algorithm"),
        ("{algorithm: 'mine.py:Incomplete'}", "mine.py:Incomplete must define `advantages`"),
        ("{algorithm: 'mine.py:Ignored'}", "`Ignored.advantages` would never be called"),
        ("{algorithm: 'mine.py:Needy'}", "`optimize.options.margin` is required"),
        ("{algorithm: 'mine.py:Needy', options: {margin: wide}}", "`optimize.options.margin` is 'wide'"),
        ("{algorithm: 'mine.py:Needy', options: {margn: 1}}", "unknown key 'margn'. Did you mean 'margin'"),
        ("{algorithm: 'mine.py:Needy', options: {margin: 1}, group_size: 1}", "`mine.py:Needy` compares"),
        ("{algorithm: rloo, options: {margin: 1}}", "`rloo` declares no options"),
    ],
)
def test_a_mistake_is_named_when_the_recipe_is_read(plugins, section, message):
    with pytest.raises(InputError, match=message):
        optimize_section(plugins.parent, section)


@pytest.mark.parametrize(("name", "method"), [("Column", "advantages"), ("Averaged", "token_loss")])
def test_a_result_of_the_wrong_shape_is_refused(plugins, name, method):
    with pytest.raises(InputError, match=f"`{name}.{method}` must return a tensor of shape"):
        make_ppo(algorithm=f"{plugins}:{name}").step(1)


def test_advantages_that_are_not_finite_are_blamed_on_their_class(plugins):
    with pytest.raises(InputError, match=r"`ZeroOverZero\.advantages` returned NaN"):
        make_ppo(algorithm=f"{plugins}:ZeroOverZero").step(1)


def test_an_import_path_names_an_algorithm_too():
    settings = OptimizeSettings(algorithm="rlhf_core.policy.algorithms.rloo:RLOO")
    assert settings.answers_per_prompt == 4 and settings.plugin_identity.startswith("RLOO@sha256:")
    assert OptimizeSettings(algorithm="rloo").plugin_identity is None


def test_settings_reach_another_process_and_keep_the_source_that_they_were_read_with(plugins):
    section = "{algorithm: 'mine.py:Needy', options: {margin: 2}}"
    settings = optimize_section(plugins.parent, section)
    assert OptimizeSettings(**json.loads(settings.model_dump_json())) == settings

    def in_a_worker():
        script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).method.options, 'torch' in sys.modules)"
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", script]
        return subprocess.run(command, input=pickle.dumps(settings), capture_output=True, env=environment)

    assert in_a_worker().stdout == b"margin=2.0 False\n"
    plugins.write_text(PLUGINS.replace("Needy(algorithms.RLOO)", "Needy(algorithms.ReinforcePlusPlus)"))
    edited = optimize_section(plugins.parent, section)
    assert edited.plugin_identity != settings.plugin_identity
    assert (settings.answers_per_prompt, edited.answers_per_prompt) == (4, 1)
    assert b"has changed since the recipe was read" in in_a_worker().stderr


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MaskedPPO", {"critic": {"kind": "shared"}, "entropy_bonus": 0.1}),
        ("MaskedPPO", {"critic": {"kind": "separate"}, "average": "sequence", "epochs": 2}),
        ("MaskedGRPO", {"entropy_bonus": 0.1}),
        ("MaskedRejection", {}),
    ],
)
def test_masked_tokens_get_no_gradient(plugins, name, options):
    """A position's embedding reaches only the tokens after it, so it moves only if one of those is learned from."""
    hardware = tiny.cpu(micro_batch_tokens=30)
    method = make_ppo(algorithm=f"{plugins}:{name}", reward=Scoring(len), hardware=hardware, **options)
    exchanges = method.source.roll(1).exchanges
    assert max(len(exchange.response) for exchange in exchanges) > 4
    method.step(1)

    trained = [method.policy.model.transformer]
    if options.get("critic") == {"kind": "separate"}:
        trained.append(method.critic.trunk.layers)
    second_token_from = max(len(exchange.prompt) for exchange in exchanges)
    for layers in trained:
        moved = (layers.wpe.weight != tiny.model().transformer.wpe.weight).any(1)
        assert moved.nonzero().max() == second_token_from


@pytest.mark.parametrize("name", ["MaskedDPO", "MaskedKTO", "SFT"])
def test_masked_tokens_of_stored_answers_get_no_gradient(plugins, name):
    policy = tiny.policy(trainable=True)
    if name == "SFT":
        exchange = replace(policy.exchange("a b c", " so very good"), loss_mask=(True, True, False, False))
        method = SFT(policy, OptimizeSettings(batch_size=1, learning_rate=0.01), 0, [exchange])
    else:
        settings = OptimizeSettings(algorithm=f"{plugins}:{name}", batch_size=8, learning_rate=0.01)
        method = make_objective(OfflineSource(policy, tiny.policy(), votes(8), settings, seed=0))
    method.step(1)
    moved = (policy.model.transformer.wpe.weight != tiny.model().transformer.wpe.weight).any(1)
    assert moved.nonzero().max() == len("<s> a b c".split())


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce++"])
def test_advantages_are_whitened_over_the_loss_mask(algorithm):
    method = make_ppo(algorithm=algorithm, reward=Scoring(len), learning_rate=None)
    rollout = method.roll(1)
    rollout.loss_mask[0] = False
    rollout.loss_mask[::2, 1:] = False
    if algorithm == "ppo":
        advantages = method.estimate(rollout).targets.policy.advantages
    else:
        advantages = method.advantages(rollout)
    counted = advantages[rollout.loss_mask]
    assert (counted.mean().item(), counted.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)
    assert not advantages[~rollout.loss_mask].any()


@pytest.mark.parametrize("algorithm", ["ppo", "rloo", "reinforce++", "rejection-sampling"])
def test_a_rollout_with_every_token_masked_changes_nothing(algorithm):
    method = make_ppo(algorithm=algorithm, reward=Scoring(len))
    rollout = method.roll(1)
    rollout.loss_mask.fill_(False)
    assert torch.tensor(list(method.learn_from(rollout, 1).values())).isfinite().all()
    torch.testing.assert_close(method.policy.model.state_dict(), tiny.model().state_dict(), atol=0, rtol=0)


def test_a_response_with_every_token_masked_has_no_share_of_the_loss():
    mask = torch.tensor([[True, True], [False, False], [False, True]])
    assert token_weights(mask, per_sequence=True).tolist() == [[0.25, 0.25], [0, 0], [0, 0.5]]

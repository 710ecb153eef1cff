"""The `Generator` interface, through the built-in sampler and through a generator from a file."""

import re

import pytest
import torch
from pydantic import ValidationError

from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import InputError
from rlhf_core.generation.correction import correct
from rlhf_core.generation.length_cap import training_cap
from rlhf_core.models.settings import Lora
from rlhf_core.recipe import load_recipe
from tests import ROOT, tiny
from tests.core.policy.training import make_ppo

PAGE = ROOT / "docs/generators.md"
SCRIPTED = """
from rlhf_core.generation.generator import Generation, Generator

class Scripted(Generator):
    def generate(self, request):
        return {}
"""


def scripted(folder, generations):
    (folder / "scripted.py").write_text(SCRIPTED.format(generations))
    return tiny.cpu(generator=f"{folder / 'scripted.py'}:Scripted")


@pytest.fixture
def documented(tmp_path):
    """Hardware with the docs' example, which samples from its own copy of the weights."""
    (tmp_path / "copied.py").write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    return tiny.cpu(generator=f"{tmp_path / 'copied.py'}:CopiedWeights")


def test_answers_and_the_advice_on_the_cap_come_from_a_generator_in_a_file(tmp_path):
    good = "[Generation([6, 2], [-1.0, -2.0], 'stop', self.policy_version) for _ in request.prompts]"
    policy = tiny.policy(hardware=scripted(tmp_path, good))
    policy.weights_changed(7)
    (answer,) = tiny.replies(policy, ["the film"], seed=0)
    assert (answer.text, answer.finished, answer.stop_reason, answer.policy_version) == (" good", True, "stop", 7)
    assert answer.log_probs.tolist() == [-1, -2]
    assert training_cap(policy, policy.encode(tiny.prompts(4)), seed=0) == 16


def test_a_generator_with_its_own_weights_is_stale_until_it_is_told_of_new_ones(documented):
    ppo = make_ppo(hardware=documented, batch_size=8, epochs=1, critic={"kind": "shared"})
    assert ppo.step(1).metrics["policy/generator_gap"] < 1e-4

    def gap_and_version():
        answers = tiny.replies(ppo.policy, tiny.prompts(4), seed=0)
        scored = ppo.policy.decoder.log_probs([answer.exchange for answer in answers])
        return (scored - torch.cat([answer.log_probs for answer in answers])).abs().max(), answers[0].policy_version

    with torch.no_grad():
        ppo.policy.model.transformer.ln_f.weight.mul_(2)
    assert gap_and_version()[0] > 0.1
    ppo.policy.weights_changed(5)
    assert gap_and_version() == (pytest.approx(0, abs=1e-4), 5)


def test_values_that_a_generator_leaves_out_equal_those_of_the_built_in(tmp_path):
    value_head = torch.nn.Linear(32, 1)
    (expected,) = tiny.replies(tiny.policy(), ["the film"], 0, value_head=value_head)
    same = f"[Generation({expected.exchange.response}, {expected.log_probs.tolist()}, 'length', 0)]"
    policy = tiny.policy(hardware=scripted(tmp_path, same))
    (answer,) = correct(tiny.replies(policy, ["the film"], 0), policy.decoder, value_head).samples
    assert expected.values.all()
    torch.testing.assert_close(answer.values, expected.values, atol=1e-4, rtol=0)


def test_the_built_in_gives_the_version_and_a_lora_reference_keeps_its_own():
    policy = tiny.policy()
    policy.weights_changed(3)
    reference = policy.adapt(Lora(rank=2), seed=0)
    assert [tiny.replies(side, ["a"], 0)[0].policy_version for side in (policy, reference)] == [3, 0]


@pytest.mark.parametrize(
    ("generations", "fault"),
    [
        ("[]", "0 responses to 1 prompts"),
        ("[Generation([], [], 'stop', 0)]", "a response of 0 tokens"),
        ("[Generation([6, 2], [-1.0], 'stop', 0)]", "1 `log_probs` for a response of 2 tokens"),
        ("[Generation([2], [-1.0], 'eos', 0)]", "the stop reason 'eos'"),
    ],
)
def test_a_malformed_response_names_the_generator_and_the_fault(tmp_path, generations, fault):
    with pytest.raises(InputError, match=f"Scripted returned {fault}"):
        tiny.replies(tiny.policy(hardware=scripted(tmp_path, generations)), ["a"], 0)


def test_what_is_no_generator_is_refused():
    with pytest.raises(ValidationError, match=r"is no generator\. Give one of built-in"):
        HardwareSettings(generator="tgi")
    with pytest.raises(InputError, match="which is no generator"):
        tiny.replies(tiny.policy(hardware=tiny.cpu(generator="json:loads")), ["a"], 0)


def test_a_recipe_names_the_file_relative_to_itself(tmp_path):
    (tmp_path / "mine.py").touch()
    recipe = load_recipe(tiny.write_project(tmp_path, hardware={"generator": "mine.py:Mine"}))
    assert recipe.hardware.generator == f"{tmp_path.resolve() / 'mine.py'}:Mine"

"""With KL in the reward, training must reach π*(y) ∝ π_ref(y)·exp(r(y)/β).

The task is small enough to list every response: up to two tokens, from a vocabulary of eight.
"""

import itertools

import pytest
import torch

from rlhf_core.data.records import PromptRow
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.sampler import BuiltInGenerator
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings
from tests import tiny
from tests.core.policy.training import Scoring

BETA = 0.5
RESPONSES = [(2,), *(pair for pair in itertools.product(range(8), repeat=2) if pair[0] != 2)]
RLOO = {"algorithm": "rloo", "batch_size": 128}
# The noisier a method's advantages are at the optimum, the larger the batch that it needs to settle there.
CONVERGING = [
    {"critic": {"kind": "separate"}, "batch_size": 128},
    pytest.param({"critic": {"kind": "shared"}, "batch_size": 256}, marks=pytest.mark.long),
    RLOO,
    pytest.param(RLOO | {"overlap": True}, marks=pytest.mark.long),
    # It has one baseline for all answers, and so needs larger batches.
    pytest.param({"algorithm": "reinforce++", "batch_size": 512}, marks=pytest.mark.long),
]


class Skewed(BuiltInGenerator):
    """Samples at a higher temperature than it is asked to, and reports the log-probabilities that it sampled from."""

    is_exact = False

    def __init__(self, decoder):
        super().__init__(decoder.at_temperature(1.25))


class Uncorrected(Skewed):
    is_exact = True


def reward(text):
    return {"good": 1.0, "good bad": 1.5, "bad": -1.0, "": 0.3}.get(text.strip(), 0.0)


def distribution(policy):
    (prompt,) = policy.encode(["good"])
    flat = policy.decoder.log_probs([Exchange(prompt, response) for response in RESPONSES])
    return torch.stack([part.sum() for part in flat.split(list(map(len, RESPONSES)))]).exp()


def distance_from_the_optimum(options, generator="built-in"):
    """The total variation, after training."""
    hardware = tiny.cpu(sampling_rows=512, micro_batch_tokens=4096, generator=generator)
    # Attention takes most of the time, and one layer is enough to represent the optimum.
    model_options = {"vocab_size": 8, "n_layer": 1, "initializer_range": 0.1, "seed": 1}
    words, sampling = tiny.tokenizer(["good", "bad"]), Sampling(max_new_tokens=2)
    policy = Policy(tiny.model(**model_options), words, sampling, hardware, trainable=True)
    reference = Policy(tiny.model(**model_options), words, sampling, hardware)
    start = distribution(reference)
    optimum = start * torch.tensor([reward(reference.encoder.decode(tokens)) / BETA for tokens in RESPONSES]).exp()
    optimum /= optimum.sum()
    assert start.sum() == pytest.approx(1, abs=1e-5)
    assert (start - optimum).abs().sum() / 2 > 0.35

    shared = {"steps": 120, "epochs": 1, "learning_rate": 2e-3, "schedule": "linear"}
    settings = OptimizeSettings(kl={"beta": BETA}, **shared | options)
    source = RolloutSource(policy, Anchors(reference, reference), Scoring(reward), [PromptRow("good")], settings, 0)
    objective = make_objective(source)
    for number in range(1, settings.steps + 1):
        objective.step(number)
    distance = float((distribution(policy) - optimum).abs().sum() / 2)
    print(f"Distance from the optimum: {distance:.4f}")
    return distance


@pytest.mark.parametrize("options", CONVERGING, ids=str)
def test_kl_in_the_reward_leads_to_the_exact_optimum(options):
    assert distance_from_the_optimum(options) < 0.02


@pytest.mark.parametrize("overlap", [pytest.param(False, marks=pytest.mark.long), True])
def test_a_skewed_generator_is_corrected_also_when_it_is_stale(overlap):
    assert distance_from_the_optimum(RLOO | {"overlap": overlap}, f"{__name__}:Skewed") < 0.02


def test_without_the_correction_a_skewed_generator_misses_the_optimum(monkeypatch):
    monkeypatch.setattr(
        "rlhf_core.policy.algorithms.policy_gradient.critic_free.require_same_distribution", lambda gap, dtype: None
    )
    assert distance_from_the_optimum(RLOO, f"{__name__}:Uncorrected") > 0.05

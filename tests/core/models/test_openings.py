"""A system message that many prompts share is read and cached once, and changes no result."""

import copy
import random

import pytest
import torch

from rlhf_core.generation.sampler import sample
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.kernels.openings import find_openings
from rlhf_core.models.adapters import add_adapters
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Lora
from tests.core.generation.test_sampler import STOPS, assert_as_the_plain_forward, decoder_on
from tests.core.models.test_fast_path import plain_forward, uneven_model


def tokens(count, seed):
    return tuple(random.Random(seed).choices(range(3, 27), k=count))


SYSTEM, OTHER_SYSTEM = tokens(90, "system"), tokens(70, "other")
QUESTIONS = [(3 + number, *tokens(number, number)) for number in range(6)]
EXCHANGES = [Exchange(SYSTEM + question, tokens(4, seed)) for question in QUESTIONS for seed in range(2)]


def tokens_read(decoder):
    """A list that gets the number of tokens in each pass."""
    counts = []
    embedding = decoder.model.get_input_embeddings()
    embedding.register_forward_hook(lambda layer, inputs, output: counts.append(inputs[0].numel()))
    return counts


def gradient_errors(model, exact):
    """For each trained weight, its gradient's distance from the exact one, as a share of the size of that."""
    pairs = zip(model.named_parameters(), exact.parameters(), strict=True)
    return {
        name: float((weight.grad.cpu() - right.grad).norm() / (right.grad.norm() + 1e-3))
        for (name, weight), right in pairs
        if right.requires_grad
    }


def test_prompts_get_the_openings_that_save_most():
    preamble = tokens(65, "preamble")
    systems = [preamble + SYSTEM, preamble + OTHER_SYSTEM]
    expected = {system + question: system for system in systems for question in QUESTIONS} | {(1, 2): ()}
    assert find_openings(list(expected)) == expected
    nearly_alike = [SYSTEM + (first,) * 5 + question for first in (3, 4) for question in QUESTIONS]
    assert set(find_openings(nearly_alike).values()) == {SYSTEM}
    assert set(find_openings([SYSTEM] * 8).values()) == {()}  # one prompt is shared as a prompt


@pytest.mark.parametrize("answers", [1, 3])
@pytest.mark.parametrize("decoding", ["shrinking", "fixed"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "gemma2"])
def test_sampling_after_openings_equals_the_plain_forward(architecture, decoding, answers, device):
    window = {} if architecture in ("gpt2", "llama") else {"sliding_window": 9}  # it slides off the opening
    model = uneven_model(architecture, **window)
    decoder = decoder_on(device, copy.deepcopy(model), decoding=decoding, micro_batch_tokens=16, sampling_rows=20)
    prompts = [system + question for system in (SYSTEM, OTHER_SYSTEM, ()) for question in QUESTIONS] * answers
    assert_as_the_plain_forward(sample(decoder, prompts, range(len(prompts)), 12, STOPS), model.to(device))


@torch.no_grad()
def test_sampling_reads_and_caches_a_system_message_once(device):
    decoder = decoder_on(device, uneven_model("llama"), micro_batch_tokens=8)
    counts = tokens_read(decoder)
    (cohort,) = decoder.start([SYSTEM + question for question in QUESTIONS], new_tokens=1).cache.cohorts
    assert len(counts) > 3
    assert sum(counts) == len(SYSTEM) + sum(map(len, QUESTIONS))
    assert [(len(cache.runs), cache.runs.column) for cache in cohort.shared] == [(1, len(SYSTEM))]
    assert cohort.own.column == len(QUESTIONS[-1])


@pytest.mark.parametrize("saver", [None, "checkpointing", "lora"])
@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "gemma4_text"])
def test_training_reads_a_system_message_once_and_has_the_plain_gradient(architecture, saver, device):
    plain = uneven_model(architecture).to(device)
    if saver == "lora":
        add_adapters(plain.requires_grad_(False), Lora(rank=2), seed=0)
    checkpointing = saver == "checkpointing"
    decoder = decoder_on(device, copy.deepcopy(plain), micro_batch_tokens=112, gradient_checkpointing=checkpointing)
    exact = copy.deepcopy(plain).cpu().double()
    torch.cat([plain_forward(exact, exchange)[0] for exchange in EXCHANGES]).sum().backward()
    expected = torch.cat([plain_forward(plain, exchange)[0] for exchange in EXCHANGES])
    expected.sum().backward()
    counts = tokens_read(decoder)

    for part in decoder.trunk.passes(EXCHANGES):
        decoder.loss(EXCHANGES[part.rows], TokenLoss(lambda at, log_probs, _: log_probs.sum())).loss.backward()
    assert len(counts) > 3
    assert counts[0] == len(SYSTEM) > sum(counts[1:]) - len(EXCHANGES)
    # Gemma 4 rounds fifty times as much as GPT-2, so the plain forward's own error sets the tolerance.
    plain_error = max(gradient_errors(plain, exact).values())
    for name, error in gradient_errors(decoder.model, exact).items():
        assert error < 4 * plain_error < 1e-3, name

    in_training = counts.copy()
    counts.clear()
    torch.testing.assert_close(decoder.log_probs(EXCHANGES), expected.detach(), atol=1e-4, rtol=0)
    assert counts == in_training


def test_in_bf16_an_opening_adds_no_error_to_the_gradient(device):
    def gradient(**settings):
        decoder = decoder_on(device, uneven_model("wide-qwen3", initializer_range=0.1), **settings)
        for part in decoder.trunk.passes(EXCHANGES):
            decoder.loss(EXCHANGES[part.rows], TokenLoss(lambda at, log_probs, _: log_probs.sum())).loss.backward()
        return torch.cat([parameter.grad.flatten() for parameter in decoder.model.parameters()])

    exact = gradient()
    unshared = gradient(precision="bf16", share_prompts=False)
    assert 0 < (gradient(precision="bf16", micro_batch_tokens=112) - exact).norm() < 2 * (unshared - exact).norm()


def test_an_opening_that_was_read_without_gradient_is_read_again_for_a_pass_with_one():
    plain = uneven_model("llama")
    decoder = decoder_on("cpu", copy.deepcopy(plain), micro_batch_tokens=112)
    torch.cat([plain_forward(plain, exchange)[0] for exchange in EXCHANGES]).sum().backward()
    with torch.no_grad():
        for part in decoder.trunk.passes(EXCHANGES):
            with torch.enable_grad():
                decoder.loss(EXCHANGES[part.rows], TokenLoss(lambda at, log_probs, _: log_probs.sum())).loss.backward()
    for ours, theirs in zip(decoder.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=5e-4, rtol=1e-3)


def test_prompts_that_each_go_on_from_the_last_have_an_opening_however_many_they_are():
    prompts = [SYSTEM + (3,) * turns for turns in range(1, 1100)]
    openings = find_openings(prompts)
    assert all(prompt[: len(opening)] == opening for prompt, opening in openings.items())
    assert sum(map(bool, openings.values())) > 1000

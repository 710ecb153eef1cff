"""The built-in generator's refilling, shared prompts and check for CUDA graphs."""

import copy
import random

import pytest
import torch

from rlhf_core.generation import drawing
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.sampler import sample
from rlhf_core.kernels.fused_trunk import LLAMA_LIKE
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.settings import Lora, Sampling
from rlhf_core.models.trunk import TUNED
from tests import tiny
from tests.core.models.test_fast_path import plain_forward, uneven_model

STOPS = (2, 5, 9, 13, 17)


def decoder_on(device, model, **settings):
    hardware = tiny.on(device, **settings)
    hardware.place(model, trainable=True)
    return Decoder(model, hardware)


def assert_as_the_plain_forward(samples, model):
    for one in samples:
        torch.testing.assert_close(one.log_probs, plain_forward(model, one.exchange)[0].detach(), atol=1e-4, rtol=0)


def rows_of_each_step(decoder):
    rows, step = [], decoder.trunk.step
    decoder.trunk.step = lambda tokens, cache: rows.append(len(tokens)) or step(tokens, cache)
    return rows


@pytest.mark.parametrize("decoding", ["shrinking", "fixed"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_any_queue_gives_the_answers_of_one_row_at_a_time(architecture, decoding, device, monkeypatch):
    monkeypatch.setattr(drawing, "STEPS_BETWEEN_CHECKS", 2)
    alone = decoder_on(device, tiny.model(architecture), sampling_rows=1, decoding="shrinking")
    for seed in range(4):
        draw = random.Random(seed)
        distinct = [tuple(draw.choices(range(3, 20), k=draw.randint(1, 9))) for _ in range(6)]
        prompts = [prompt for prompt in distinct for _ in range(draw.randint(1, 6))]
        request = (prompts, range(len(prompts)), draw.choice([1, 2, 7, 17]), STOPS)
        decoder = decoder_on(device, tiny.model(architecture), sampling_rows=draw.randint(2, 12), decoding=decoding)
        together = sample(decoder, *request)
        for ours, expected in zip(together, sample(alone, *request), strict=True):
            assert ours.exchange == expected.exchange
            torch.testing.assert_close(ours.log_probs, expected.log_probs, atol=1e-4, rtol=0)


def test_a_batch_stays_half_full_while_rows_wait_and_is_never_overfull():
    decoder = Decoder(tiny.model(initializer_range=0.02), tiny.cpu(sampling_rows=16))
    rows = rows_of_each_step(decoder)
    sample(decoder, [(1, 8)] * 200, range(200), 40, STOPS)
    while_rows_wait = rows[:-40]
    assert len(while_rows_wait) > 20
    assert max(rows) <= 16
    assert sum(while_rows_wait) / len(while_rows_wait) > 8


def test_a_shared_prompt_is_cached_once(device):
    decoder = decoder_on(device, tiny.model())
    with torch.no_grad():
        (cohort,) = decoder.start([(1, 8, 9)] * 8 + [(1, 7)] * 8, new_tokens=4).cache.cohorts
    assert [len(cache.runs.layers[0].keys) for cache in cohort.shared] == [2]
    assert cohort.own.column == 0


@pytest.mark.parametrize("decoding", ["shrinking", "fixed"])
def test_a_cache_grows_with_the_answers_and_not_with_their_cap(decoding, device, monkeypatch):
    monkeypatch.setattr(drawing, "MOST_STEPS_FOR_A_GRAPH", 32)
    model = uneven_model("llama", max_position_embeddings=4096)
    decoder = decoder_on(device, copy.deepcopy(model), decoding=decoding)
    widths, step = [], decoder.trunk.step
    decoder.trunk.step = lambda tokens, cache: widths.append(cache.cohorts[0].own.width) or step(tokens, cache)
    samples = sample(decoder, [(1, 8), (1, 9, 9)] * 3, range(6), 4000, stop_tokens=[2])
    longest = max(len(one.exchange.response) for one in samples)
    assert 80 < longest < max(widths) < longest + 100
    assert_as_the_plain_forward(samples, model.to(device))


@pytest.mark.parametrize("targets", [(), ("k_proj", "down_proj")], ids=["all layers", "some"])
@pytest.mark.parametrize("architecture", sorted(LLAMA_LIKE))
def test_the_fused_trunk_applies_adapters_and_leaves_them_out_for_the_reference(architecture, targets, device):
    policy = Policy(uneven_model(architecture), tiny.tokenizer(), Sampling(max_new_tokens=8), tiny.on(device))
    reference = policy.adapt(Lora(rank=2, alpha=6, targets=targets), seed=0)
    for name, weight in policy.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.2)
    assert_as_the_plain_forward(tiny.replies(reference, tiny.prompts(4), 0), uneven_model(architecture).to(device))
    answers = tiny.replies(policy, tiny.prompts(4), 0)
    exchanges = [answer.exchange for answer in answers]
    sampled = torch.cat([answer.log_probs for answer in answers])
    torch.testing.assert_close(sampled, policy.decoder.log_probs(exchanges), atol=1e-4, rtol=0)
    assert (sampled - reference.decoder.log_probs(exchanges)).abs().max() > 0.05


@torch.no_grad()
def is_captured(decoder):
    with decoder.trunk.sampling(rows=2):
        return decoder.start([(1, 8), (1, 9)], new_tokens=8).capturable


@pytest.mark.parametrize("architecture", [*sorted(TUNED), "mistral", "granite", "gemma3_text", "gpt_neox"])
def test_any_architecture_that_keeps_to_the_device_is_captured(architecture, device):
    assert is_captured(decoder_on(device, tiny.model(architecture)))


@pytest.mark.parametrize("waits", [lambda x: bool(x.sum() > 0), lambda x: x[x > 0], lambda x: x.nonzero()])
def test_a_step_that_waits_for_the_host_is_not_captured(waits, device):
    decoder = decoder_on(device, tiny.model("llama"))
    decoder.model.model.norm.register_forward_hook(lambda layer, inputs, output: (waits(output), None)[1])
    assert not is_captured(decoder)


def test_positions_that_rescale_with_length_are_not_captured(device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    assert not is_captured(decoder_on(device, tiny.model("llama", rope_parameters=rope)))


def test_a_mixture_is_not_captured_since_a_graph_may_copy_an_expert_for_each_token(device):
    assert not is_captured(decoder_on(device, tiny.model("qwen3_moe")))

"""The built-in generator's refilling, shared prompts and check for CUDA graphs."""

import random

import pytest
import torch

from rlhf_core.generation import drawing
from rlhf_core.generation.sampler import sample
from rlhf_core.kernels.kv_cache import KVCache
from rlhf_core.models.decoder import Decoder
from rlhf_core.models.trunk import TUNED
from tests import tiny

STOPS = (2, 5, 9, 13, 17)


def decoder_on(device, model, **settings):
    hardware = tiny.on(device, **settings)
    hardware.place(model, trainable=True)
    return Decoder(model, hardware)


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


def test_a_shared_prompt_is_cached_once(monkeypatch):
    stored, store = [], KVCache.store_prompts

    def recorded(cache, layer, *others):
        store(cache, layer, *others)
        stored.append(len(cache.layers[layer].keys))

    monkeypatch.setattr(KVCache, "store_prompts", recorded)
    sample(Decoder(tiny.model(), tiny.cpu()), [(1, 8, 9)] * 8 + [(1, 7)] * 8, range(16), 4, STOPS)
    assert set(stored) == {2}


@pytest.mark.parametrize("architecture", [*sorted(TUNED), "mistral", "granite", "gemma3_text", "gpt_neox"])
@torch.no_grad()
def test_any_architecture_that_keeps_to_the_device_is_captured(architecture, device):
    assert decoder_on(device, tiny.model(architecture)).trunk.capturable


@pytest.mark.parametrize("waits", [lambda x: bool(x.sum() > 0), lambda x: x[x > 0], lambda x: x.nonzero()])
@torch.no_grad()
def test_a_step_that_waits_for_the_host_is_not_captured(waits, device):
    decoder = decoder_on(device, tiny.model("llama"))
    decoder.model.model.norm.register_forward_hook(lambda layer, inputs, output: (waits(output), None)[1])
    assert not decoder.trunk.capturable


@torch.no_grad()
def test_positions_that_rescale_with_length_are_not_captured(device):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    assert not decoder_on(device, tiny.model("llama", rope_parameters=rope)).trunk.capturable

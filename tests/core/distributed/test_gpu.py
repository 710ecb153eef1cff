"""What only a GPU has: waits for the device, CUDA graphs, and a driver."""

import warnings

import pytest
import torch

from rlhf_core.distributed import cuda_graphs
from rlhf_core.distributed.devices import choose_precision
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.errors import InputError
from rlhf_core.generation.drawing import STEPS_BETWEEN_CHECKS
from rlhf_core.generation.sampler import sample
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.encoding import Exchange
from rlhf_core.planning import timing
from rlhf_core.planning.sizing.shapes import shape_of
from rlhf_core.policy.settings import OptimizeSettings
from tests import tiny
from tests.core.generation.test_sampler import decoder_on


def waits_in(work):
    """How often the host waits for the device while it does the work."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_hosts_waits_do_not_grow_with_the_tokens_but_for_a_look_at_which_answers_have_ended(architecture):
    decoder = decoder_on("cuda", tiny.model(architecture), precision="bf16")
    prompts = [(1, 8, 9, 10, 11)] * 3 + [(1, 7)] * 3

    def sampling(tokens):
        return waits_in(lambda: sample(decoder, prompts, range(6), tokens, stop_tokens=[]))

    def training(tokens):
        exchanges = [Exchange(prompt, (6 + row,) * tokens) for row, prompt in enumerate(prompts)]
        loss = TokenLoss(lambda at, log_probs, _: log_probs.sum())
        return waits_in(lambda: (decoder.log_probs(exchanges), decoder.loss(exchanges, loss).loss.backward()))

    sampling(8)  # the first has a trial step
    assert 0 < sampling(8) == sampling(STEPS_BETWEEN_CHECKS) == sampling(8 + 4 * STEPS_BETWEEN_CHECKS) - 4
    assert training(4) == training(100)


@pytest.mark.gpu
def test_each_graph_is_freed_before_the_next_is_recorded():
    """Freeing it later would take away the workspace in which the next one multiplies."""
    turn = torch.tensor([[0.0, 1.0], [1.0, 0.0]], device="cuda")
    state = torch.tensor([[1.0, 2.0]], device="cuda")
    for _ in range(3):
        with cuda_graphs.repeating(lambda: state.copy_(2 * state @ turn), state.device, capture=True) as again:
            torch.cuda.empty_cache()
            again()
    assert state.tolist() == [[64.0, 128.0]]


@pytest.mark.gpu
def test_a_graphs_capture_is_not_timed_as_tokens(tmp_path, monkeypatch):
    clock, record = [0.0], cuda_graphs._run_and_record

    def slow_to_record(*arguments):
        clock[0] += 1
        record(*arguments)

    monkeypatch.setattr(cuda_graphs, "_run_and_record", slow_to_record)
    monkeypatch.setattr(timing, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    tiny.model("llama").config.save_pretrained(tmp_path)
    shape = shape_of("tiny", tmp_path, policy=True)
    speed = timing.time_policy(tmp_path, shape, OptimizeSettings(), tiny.on("cuda", micro_batch_tokens=96))
    assert clock[0] > 0
    assert speed.write == 0


def test_a_gpu_with_too_old_a_driver_stops_the_run_unless_the_cpu_is_asked_for(monkeypatch):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    cpu = torch.device("cpu")
    with pytest.raises(InputError, match=r"driver on your system is too old.*hardware.device"):
        choose_precision(HardwareSettings(), cpu)
    assert choose_precision(HardwareSettings(device="cpu"), cpu).device == cpu

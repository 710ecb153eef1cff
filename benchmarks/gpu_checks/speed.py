"""Timing our sampling and our gradient against plain transformers'."""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
import transformers as hf
from torch.nn.attention import SDPBackend, sdpa_kernel

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.play import play
from rlhf_core.kernels.head import TokenLoss
from rlhf_core.models.encoding import Exchange

from .models import MICRO_BATCH_TOKENS, make_model, make_policy, padded_log_probs, random_texts

ANSWERS = 8
NEW_TOKENS = 128
ALL_BUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def run_once(side: Callable[[], object]) -> tuple[float, float]:
    """The seconds that `side` takes, and the GB of GPU memory that it needs above what was held before."""
    gpu = torch.cuda.is_available()
    held = 0
    if gpu:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    start = time.perf_counter()
    side()
    gigabytes = 0.0
    if gpu:
        torch.cuda.synchronize()
        gigabytes = (torch.cuda.max_memory_allocated() - held) / 1e9
    return time.perf_counter() - start, gigabytes


def compare(sides: dict[str, Callable[[], object]], repeats: int = 3) -> None:
    """Time the sides in turns, after one turn each to warm up, and print each against the first, which is ours."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    peaks = {}
    for turn in range(repeats + 1):
        for name, side in sides.items():
            seconds, peaks[name] = run_once(side)
            if turn > 0:
                times[name].append(seconds)
    our_median = statistics.median(next(iter(times.values())))
    for name, side_times in times.items():
        median = statistics.median(side_times)
        listed = ", ".join(f"{seconds:.3f}" for seconds in side_times)
        ratio = median / our_median
        print(f"  {name:<44}{median:.3f} s ({listed}); {ratio:.2f}x; {peaks[name]:.1f} GB above what was held")


def time_both(config: hf.PreTrainedConfig) -> None:
    """Time sampling, and then the gradient of half of the samples.

    16 prompts of 64 to 512 tokens get 8 answers each, of up to 128 tokens. A token ends an answer with chance 1/64.
    """
    hardware = Hardware(HardwareSettings(micro_batch_tokens=MICRO_BATCH_TOKENS))
    policy = make_policy(config, hardware, NEW_TOKENS)
    policy.stop_tokens = list(range(2, config.vocab_size, 64))
    plain = make_model(config, hardware)
    plain_cast = copy.deepcopy(plain).to(hardware.dtype)
    prompts = random_texts(16, 64, 512)
    inputs = policy.encoder.tokenizer(prompts, padding=True, return_tensors="pt").to(hardware.device)

    def sample() -> list[Exchange]:
        repeated = [prompt for prompt in prompts for _ in range(ANSWERS)]
        return [answer.exchange for answer in [one.reply for one in play(policy, repeated, seed=0)]]

    def generate(*, cudnn: bool) -> None:
        with nullcontext() if cudnn else sdpa_kernel(ALL_BUT_CUDNN):
            plain_cast.generate(
                inputs.input_ids,
                attention_mask=inputs.attention_mask,
                do_sample=True,
                top_k=0,
                max_new_tokens=NEW_TOKENS,
                num_return_sequences=ANSWERS,
                eos_token_id=policy.stop_tokens,
            )

    compare(
        {
            "sampling": sample,
            "generate": partial(generate, cudnn=True),
            "generate, without cuDNN attention": partial(generate, cudnn=False),
        }
    )
    exchanges = sample()[::2]
    loss = TokenLoss(lambda chunk, log_probs, entropies: log_probs.mean())

    def packed_gradient() -> None:
        for part in policy.decoder.trunk.parts([exchange.inputs for exchange in exchanges]):
            policy.decoder.loss(exchanges[part], loss).loss.backward()

    def padded_gradient(rows: int) -> None:
        for start in range(0, len(exchanges), rows):
            with torch.autocast(hardware.device.type, torch.bfloat16, enabled=hardware.dtype == torch.bfloat16):
                log_probs = padded_log_probs(plain, exchanges[start : start + rows])
            log_probs.mean().backward()

    compare(
        {
            "gradient of 64 of them": packed_gradient,
            "padded, 8 rows a pass": partial(padded_gradient, 8),
            "padded, 16 rows a pass": partial(padded_gradient, 16),
        }
    )

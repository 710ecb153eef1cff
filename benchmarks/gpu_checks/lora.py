"""PPO steps with LoRA and QLoRA, on a model of the size at which users need it."""

import statistics
import time

import torch
import transformers as hf

from rlhf_core.data.records import PromptRow
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.generation.policy import Policy
from rlhf_core.models.settings import Sampling
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.settings import OptimizeSettings

from .correctness import OneWordInSixteen
from .models import make_speaker, make_tokenizer, random_texts

STEPS = 32  # the paced rate starts low, and a random model takes about half of these to move


def check_lora(config: hf.PreTrainedConfig, quantize: str | None = None) -> None:
    """With the default settings, KL must start at 0 and the reward must rise by more than its noise."""
    hardware = Hardware(HardwareSettings())
    settings = OptimizeSettings(lora={"quantize": quantize}, steps=STEPS, max_new_tokens=96)
    sampling = Sampling(max_new_tokens=settings.max_new_tokens)
    policy = Policy(
        make_speaker(config, hardware), make_tokenizer(config.vocab_size), sampling, hardware, defer=bool(quantize)
    )
    reference = policy.adapt(settings.lora, seed=0)
    rows = [PromptRow(text) for text in random_texts(256, 16, 128)]
    ppo = make_objective(RolloutSource(policy, Anchors(reference, reference), OneWordInSixteen(), rows, settings, 0))
    if hardware.gpu:
        torch.cuda.reset_peak_memory_stats()

    steps = []
    seconds = []
    for number in range(1, STEPS + 1):
        start = time.perf_counter()
        steps.append(ppo.step(number).metrics)
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if hardware.gpu else 0
    before = statistics.fmean(step["proxy/reward"] for step in steps[:3])
    after = statistics.fmean(step["proxy/reward"] for step in steps[-3:])
    phases = ", ".join(f"{key} {value:.2f}" for key, value in steps[-1].items() if key.startswith("time/"))
    print(
        f"  reward {before:.3f} to {after:.3f}; KL {steps[0]['policy/kl']:.1e} to {steps[-1]['policy/kl']:.2f}; "
        f"{statistics.median(seconds):.2f} s a step (the last: {phases}); {peak / 1e9:.1f} GB of the GPU"
    )
    assert abs(steps[0]["policy/kl"]) < 0.05
    assert after > 1.25 * before

"""What the built-in sampler gains by caching a shared prompt once, and by refilling its batch.

    python benchmarks/sampler.py

Each is timed beside the same work without it, in turns, on SmolLM2-135M.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest.mock import patch

import torch
from works.sampling import Lengths
from works.turns import SMOL, make_prompts

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.play import play
from rlhf_core.generation.policy import Policy
from rlhf_core.kernels.products import converted_weights
from rlhf_core.models import decoding
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model

ROWS = 32
ANSWERS = 8  # to each prompt
LENGTHS = Lengths(cap=48, stop_every=16)


def median_seconds(works: Sequence[Callable[[], object]], turns: int) -> list[float]:
    """The median time of each work, when they take turns."""
    seconds: list[list[float]] = [[] for _ in works]
    for _ in range(turns):
        for times, work in zip(seconds, works, strict=True):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


@torch.no_grad()
def time_sharing(policy: Policy, prompt_tokens: int) -> None:
    draw = torch.Generator().manual_seed(0)
    distinct = torch.randint(1000, (ROWS // ANSWERS, prompt_tokens), generator=draw).tolist()
    prompts = [tuple(prompt) for prompt in distinct for _ in range(ANSWERS)]
    rows = policy.decoder.trunk.tensor(range(ROWS))
    with converted_weights(policy.model, policy.hardware.precision, rows=ROWS):
        once = policy.decoder.start(prompts, LENGTHS.cap)
        with patch.object(decoding, "is_worth_sharing", return_value=False):
            copied = policy.decoder.start(prompts, LENGTHS.cap)
        before, after = median_seconds([partial(each.advance, rows, rows) for each in (copied, once)], turns=16)
    gap = (once.logits().log_softmax(-1) - copied.logits().log_softmax(-1)).abs().max()
    print(f"Prompts of {prompt_tokens} tokens: a step takes {before:.3f} s copied, and {after:.3f} s cached once.")
    print(f"  Log-probabilities differ by {gap:.1g} at most.")


def time_refilling(policy: Policy) -> None:
    prompts = make_prompts(4 * ROWS, 8, 24)

    def batch_by_batch() -> None:
        for first in range(0, len(prompts), ROWS):
            [one.reply for one in play(policy, prompts[first : first + ROWS], seed=0, first=first)]

    before, after = median_seconds([batch_by_batch, partial(policy.answer, prompts, seed=0)], turns=2)
    print(f"{len(prompts)} uneven answers take {before:.1f} s batch by batch, and {after:.1f} s refilled.")


def main() -> None:
    hardware = Hardware(HardwareSettings(sampling_rows=ROWS, decoding="shrinking"))
    policy = Policy.load(find_model(SMOL), Sampling(format="plain", max_new_tokens=LENGTHS.cap), hardware)
    policy.stop_tokens = LENGTHS.stop_tokens(policy.model.config.vocab_size)
    for prompt_tokens in (32, 128, 256, 1024):
        time_sharing(policy, prompt_tokens)
    time_refilling(policy)


if __name__ == "__main__":
    main()

"""Measuring how long a policy's answers are, to choose the caps that a recipe leaves open."""

import math
from collections.abc import Sequence

from rlhf_core.generation.loops import loops
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.serving import TokenChoice
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.settings import USUAL_ANSWER_TOKENS
from rlhf_core.runtime.hashing import derive_seed

SHARE_TO_FIT = 0.9
SERVED_HEADROOM = 1.5  # a trained policy's answers may be somewhat longer, and must still be judged whole
LONGEST_TRIAL = 8192
CAP_MULTIPLE = 16


def training_cap(policy: Policy, prompts: Sequence[Tokens], seed: int) -> int:
    """The length within which nine in ten of the policy's sampled answers end."""
    return _rounded_up(_length_to_end(policy, prompts, seed, served=None), policy)


def serving_limit(policy: Policy, prompts: Sequence[Tokens], seed: int) -> int:
    """A length by which a served answer has ended, unless it is one that would run on for ever."""
    length = _length_to_end(policy, prompts, seed, policy.token_choice)
    return _rounded_up(max(USUAL_ANSWER_TOKENS, SERVED_HEADROOM * length), policy)


def _length_to_end(policy: Policy, prompts: Sequence[Tokens], seed: int, served: TokenChoice | None) -> int:
    """Let answers run on, doubling their length, until nine in ten have ended. Those that loop never will."""
    longest = min(LONGEST_TRIAL, policy.context // 2) if policy.answers_end else USUAL_ANSWER_TOKENS
    ended: list[int] = []
    running: list[tuple[Tokens, Tokens]] = [(prompt, ()) for prompt in prompts]
    length = 0
    while length < longest and len(running) > (1 - SHARE_TO_FIT) * len(prompts):
        further = min(max(length, USUAL_ANSWER_TOKENS), longest - length)
        length += further
        seeds = [derive_seed(seed, length, row) for row in range(len(running))]
        samples = policy.sample([prompt + answer for prompt, answer in running], seeds, further, served=served)
        still_running = []
        for (prompt, start), sample in zip(running, samples, strict=True):
            answer = start + sample.exchange.response
            if sample.finished or len(prompt + answer) >= policy.context:
                ended.append(len(answer))
            elif not loops(answer):
                still_running.append((prompt, answer))
        running = still_running

    lengths = sorted(ended + [length] * len(running))
    return lengths[math.ceil(SHARE_TO_FIT * len(lengths)) - 1] if lengths else USUAL_ANSWER_TOKENS


def _rounded_up(length: float, policy: Policy) -> int:
    """Half of the context is always left for the prompt."""
    return min(CAP_MULTIPLE * math.ceil(length / CAP_MULTIPLE), policy.context // 2)

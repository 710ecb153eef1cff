"""Finding the `max_new_tokens` within which a policy ends its answers."""

import math
from collections.abc import Sequence

from rlhf_core.data.records import Prompt
from rlhf_core.generation.policy import Policy

TRIAL_ANSWERS = 16
SHARE_TO_FIT = 0.75
SHORTEST_TRIAL = 512  # tokens, unless four times the cap is more
CAP_MULTIPLE = 16


def advice_on_cap(policy: Policy, prompts: Sequence[Prompt], seed: int) -> str:
    """Let a few answers run on past the present cap, and say in a sentence which cap would hold most of them."""
    cap = policy.sampling.max_new_tokens
    encoded = policy.encoder.prompts(prompts[:TRIAL_ANSWERS], policy.prompt_limit)
    room_in_context = policy.context - max(map(len, encoded))
    trial_cap = min(max(SHORTEST_TRIAL, 4 * cap), room_in_context)
    seeds = [seed + row for row in range(len(encoded))]
    samples = policy.sample(encoded, seeds, trial_cap)

    finished_lengths = sorted(len(sample.episode.response) for sample in samples if sample.finished)
    wanted = math.ceil(SHARE_TO_FIT * len(samples))
    if len(finished_lengths) < wanted:
        ended = f"only {len(finished_lengths)} of {len(samples)} answers ended by then"
        return f"`optimize.max_new_tokens` would have to be above {trial_cap}: {ended}."
    needed = max(finished_lengths[wanted - 1], cap + 1)
    advised = min(trial_cap, CAP_MULTIPLE * math.ceil(needed / CAP_MULTIPLE))
    return f"About three in four would fit with `--set optimize.max_new_tokens={advised}`."

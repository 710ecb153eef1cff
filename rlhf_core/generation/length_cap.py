"""Finding the `max_new_tokens` within which a policy ends its answers."""

import math
from collections.abc import Sequence

from rlhf_core.data.records import Prompt
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.sampler import sample

ANSWERS = 16
SHARE_TO_FIT = 0.75
SHORTEST_TRIAL = 512  # tokens, unless four times the cap is more


def advice_on_cap(policy: Policy, prompts: Sequence[Prompt], seed: int) -> str:
    """Let a few answers run on, and say in a sentence which cap would hold most of them."""
    cap = policy.sampling.max_new_tokens
    limit = min(policy.sampling.max_prompt_tokens, policy.context - cap)
    encoded = policy.encoder.prompts(prompts[:ANSWERS], limit)
    room = min(max(SHORTEST_TRIAL, 4 * cap), policy.context - max(map(len, encoded)))
    answers = sample(policy.decoder, encoded, [seed + row for row in range(len(encoded))], room, policy.stop_tokens)
    lengths = sorted(len(answer.episode.response) for answer in answers if answer.finished)
    wanted = math.ceil(SHARE_TO_FIT * len(answers))
    if len(lengths) < wanted:
        ended = f"only {len(lengths)} of {len(answers)} answers ended by then"
        return f"`optimize.max_new_tokens` would have to be above {room}: {ended}."
    fitting = min(room, 16 * math.ceil(max(lengths[wanted - 1], cap + 1) / 16))
    return f"About three in four would fit with `--set optimize.max_new_tokens={fitting}`."

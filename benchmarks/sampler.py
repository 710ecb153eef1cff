"""What the built-in sampler gains by refilling its batch, and what drafting tokens would gain.

    python benchmarks/sampler.py

Both are on SmolLM2-135M. A draft is what followed the last two tokens where they came before in the prompt or the
answer. A step would check it along with the next token. That stays exact, since each token's random number is fixed.
The sampler does not draft: its time is worked out from real answers and from steps timed at each number of tokens.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from works.sampling import Lengths
from works.turns import SMOL, make_prompts

from rlhf_core.distributed.hardware import Hardware
from rlhf_core.distributed.settings import HardwareSettings
from rlhf_core.episodes.play import play
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.sampler import sample
from rlhf_core.models.encoding import Exchange
from rlhf_core.models.settings import Sampling
from rlhf_core.models.storage.finding import find_model
from rlhf_pipeline.flows.recipes import BUNDLED

ROWS = 32
LENGTHS = Lengths(cap=48, stop_every=16)
DRAFT_TOKENS = 3
TIMED_SIZES = (1, 4, 16, 32, 128)


def load(sampling: Sampling, rows: int) -> Policy:
    return Policy.load(find_model(SMOL), sampling, Hardware(HardwareSettings(sampling_rows=rows)))


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_refilling() -> None:
    policy = load(Sampling(format="plain", max_new_tokens=LENGTHS.cap), ROWS)
    policy.stop_tokens = LENGTHS.stop_tokens(policy.model.config.vocab_size)
    prompts = make_prompts(4 * ROWS, 8, 24)
    play(policy, prompts[:4], seed=0)  # to warm up
    starts = range(0, len(prompts), ROWS)
    apart = sum(seconds(partial(play, policy, prompts[first : first + ROWS], 0, first=first)) for first in starts)
    refilled = seconds(partial(play, policy, prompts, 0))
    print(f"{len(prompts)} uneven answers take {apart:.1f} s batch by batch, and {refilled:.1f} s refilled.")


def tokens_in_each_step(exchange: Exchange, draft_tokens: int) -> list[int]:
    """How many tokens each step would read for this row: its last one, and the draft."""
    tokens = exchange.prompt + exchange.response
    known = len(exchange.prompt) + 1
    steps = []
    while known < len(tokens):
        earlier = [end for end in range(2, known) if tokens[end - 2 : end] == tokens[known - 2 : known]]
        draft = tokens[earlier[-1] : known][:draft_tokens] if earlier else ()
        is_right = [guess == token for guess, token in zip(draft, tokens[known:], strict=False)]
        known += 1 + [*is_right, False].index(False)
        steps.append(1 + len(draft))
    return steps


def seconds_to_decode(exchanges: Sequence[Exchange], draft_tokens: int, step_seconds: Sequence[float]) -> float:
    by_row = [tokens_in_each_step(exchange, draft_tokens) for exchange in exchanges]
    sizes = [sum(step) for step in zip_longest(*by_row, fillvalue=0)]
    return float(np.interp(sizes, TIMED_SIZES, step_seconds).sum())


def estimate_drafting() -> None:
    policy = load(Sampling(max_new_tokens=256), max(TIMED_SIZES))

    def sampling_seconds(rows: int, tokens: int) -> float:
        return seconds(partial(sample, policy.decoder, [(1, 2)] * rows, range(rows), tokens, []))

    step_seconds = [(sampling_seconds(rows, 18) - sampling_seconds(rows, 2)) / 16 for rows in TIMED_SIZES]
    for rows, taken in zip(TIMED_SIZES, step_seconds, strict=True):
        print(f"A step of {rows} rows takes {taken:.3f} s.")
    questions = BUNDLED["chat"].with_name("questions.txt").read_text().splitlines()[:16]
    for mode in ("training", "greedy"):
        exchanges = [episode.reply.exchange for episode in play(policy, questions, 0, mode, max_new_tokens=256)]
        plain, drafted = (seconds_to_decode(exchanges, tokens, step_seconds) for tokens in (0, DRAFT_TOKENS))
        print(f"{len(questions)} {mode} answers: {plain:.1f} s, and {drafted:.1f} s with drafts.")


if __name__ == "__main__":
    with torch.no_grad():
        time_refilling()
        estimate_drafting()

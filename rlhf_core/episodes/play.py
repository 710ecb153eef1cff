"""Having a policy play prompts out to episodes: for rollouts, collection, gold, suites and users alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from torch import nn

from rlhf_core.data.records import Prompt, PromptRow
from rlhf_core.episodes.batch import as_turn, play_out
from rlhf_core.episodes.types import Environment, Episode, Turn
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.samples import start_samples
from rlhf_core.runtime.hashing import derive_seed

# `training` samples from the whole softmax, up to the cap of training. `served` writes whole answers, as the exported
# model will. `greedy` does the same at a temperature of 0.
Mode = Literal["training", "served", "greedy"]
UNMEASURED_LIMIT = 1024  # tokens of a served answer, for a model that names no limit and has been through no round


def play(
    policy: Policy,
    prompts: Sequence[Prompt] | Sequence[PromptRow],
    seed: int,
    mode: Mode = "training",
    *,
    first: int = 0,
    max_new_tokens: int | None = None,
    value_head: nn.Module | None = None,
    environment: Environment | None = None,
) -> list[Episode]:
    """Play one episode from each prompt. All processes call this together.

    `first` numbers the first prompt, so that a list played in parts gets the episodes that it would whole.
    `max_new_tokens` replaces the mode's limit on a turn. With a `value_head`, a turn holds its value at each token.
    An `environment` is given each prompt's row. An episode goes on until that has nothing to say, or to a limit.
    """
    rows = [one if isinstance(one, PromptRow) else PromptRow(one) for one in prompts]
    served = {"training": None, "served": policy.token_choice, "greedy": policy.token_choice.greedy()}[mode]
    sample = partial(
        policy.sample, max_new_tokens=max_new_tokens or _limit(policy, mode), value_head=value_head, served=served
    )
    seeds = [derive_seed(seed, first + row) for row in range(len(rows))]
    if environment is None:
        samples = sample(policy.encode([row.prompt for row in rows]), seeds)
        return [Episode(row.prompt, (as_turn(policy, one),)) for row, one in zip(rows, samples, strict=True)]
    return play_out(policy, sample, rows, seeds, environment)


def start_playing(policy: Policy, prompts: Sequence[Prompt], seed: int) -> Callable[[], list[Turn]]:
    """Begin single replies as in training, after which the weights may change. The returned function waits."""
    seeds = [derive_seed(seed, row) for row in range(len(prompts))]
    request = GenerationRequest(policy.encode(prompts), seeds, policy.sampling.max_new_tokens, policy.stop_tokens)
    samples = start_samples(policy.generator, policy.decoder, request)
    return lambda: [as_turn(policy, sample) for sample in samples()]


def _limit(policy: Policy, mode: Mode) -> int:
    """The most tokens in one reply."""
    if mode == "training":
        return policy.sampling.max_new_tokens
    return policy.serving_limit or (UNMEASURED_LIMIT if policy.answers_end else policy.sampling.max_new_tokens)

"""Having a policy play prompts out to episodes: for rollouts, collection, gold, suites and users alike."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from torch import nn

from rlhf_core.data.records import Prompt
from rlhf_core.episodes.types import Environment, Episode, Turn
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.samples import Sample, start_samples
from rlhf_core.runtime.hashing import derive_seed

# `training` samples from the whole softmax, up to the cap of training. `served` writes whole answers, as the exported
# model will. `greedy` does the same at a temperature of 0.
Mode = Literal["training", "served", "greedy"]
UNMEASURED_LIMIT = 1024  # tokens of a served answer, for a model that names no limit and has been through no round
MOST_TURNS = 8


def play(
    policy: Policy,
    prompts: Sequence[Prompt],
    seed: int,
    mode: Mode = "training",
    *,
    first: int = 0,
    max_new_tokens: int | None = None,
    value_head: nn.Module | None = None,
    environments: Sequence[Environment] = (),
    max_turns: int = MOST_TURNS,
) -> list[Episode]:
    """Play one episode from each prompt. All processes call this together.

    `first` numbers the first prompt, so that a list played in parts gets the episodes that it would whole.
    `max_new_tokens` replaces the mode's limit on a turn. With a `value_head`, a turn holds its value at each token.
    `environments` has one for each prompt, or none. An episode goes on until its environment has nothing to say, a
    reply is cut off, the context is full, or it has `max_turns` turns. Each turn keeps the very tokens that it sampled,
    and reads the earlier ones through the chat template, as a served model does.
    """
    served = {"training": None, "served": policy.token_choice, "greedy": policy.token_choice.greedy()}[mode]
    limit = max_new_tokens or _limit(policy, mode)
    episodes = [Episode(prompt, ()) for prompt in prompts]
    seeds = [derive_seed(seed, first + row) for row in range(len(prompts))]
    waiting = dict(enumerate(prompts))  # for each episode that goes on, what the policy is to answer
    while waiting:
        rows = list(waiting)
        tokens = policy.encode(list(waiting.values()))
        samples = policy.sample(tokens, [seeds[row] for row in rows], limit, value_head, served)
        waiting = {}
        for row, sample in zip(rows, samples, strict=True):
            episode = Episode(prompts[row], (*episodes[row].turns, as_turn(policy, sample)))
            if environments and sample.finished and len(episode.turns) < max_turns:
                episode = _answered_by(environments[row], episode)
            if episode.reply.observation and policy.room_after([episode.messages])[0] > 0:
                waiting[row] = episode.messages
                seeds[row] = derive_seed(seeds[row], "next turn")
            episodes[row] = episode
    return episodes


def start_playing(policy: Policy, prompts: Sequence[Prompt], seed: int) -> Callable[[], list[Turn]]:
    """Begin single replies as in training, after which the weights may change. The returned function waits."""
    seeds = [derive_seed(seed, row) for row in range(len(prompts))]
    request = GenerationRequest(policy.encode(prompts), seeds, policy.sampling.max_new_tokens, policy.stop_tokens)
    samples = start_samples(policy.generator, policy.decoder, request)
    return lambda: [as_turn(policy, sample) for sample in samples()]


def as_turn(policy: Policy, sample: Sample) -> Turn:
    """The sample with its response's text."""
    return Turn(**vars(sample), text=policy.response_text(sample.exchange))


def _limit(policy: Policy, mode: Mode) -> int:
    """The most tokens in one reply."""
    if mode == "training":
        return policy.sampling.max_new_tokens
    return policy.serving_limit or (UNMEASURED_LIMIT if policy.answers_end else policy.sampling.max_new_tokens)


def _answered_by(environment: Environment, episode: Episode) -> Episode:
    """The episode, with what the environment says to its last turn."""
    last = replace(episode.reply, observation=tuple(environment.respond(episode.messages)))
    return Episode(episode.prompt, (*episode.turns[:-1], last))

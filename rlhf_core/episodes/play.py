"""Having a policy play prompts out to episodes: for rollouts, collection, gold, suites and users alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, TypeVar

from torch import nn

from rlhf_core.data.records import Prompt, prompt_text
from rlhf_core.episodes.settings import MOST_TURNS
from rlhf_core.episodes.types import Environment, Episode, Outage, Turn
from rlhf_core.errors import InputError, PassingFault
from rlhf_core.generation.generator import GenerationRequest
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.samples import Sample, start_samples
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.chat_template import TemplateRefusal
from rlhf_core.runtime.console import say_once
from rlhf_core.runtime.hashing import derive_seed
from rlhf_core.runtime.time_limit import OwnThread

# `training` samples from the whole softmax, up to the cap of training. `served` writes whole answers, as the exported
# model will. `greedy` does the same at a temperature of 0.
Mode = Literal["training", "served", "greedy"]
UNMEASURED_LIMIT = 1024  # tokens of a served answer, for a model that names no limit and has been through no round
T = TypeVar("T")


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
    reply is cut off, the context is full, or it has `max_turns` turns. All episodes take each turn together.
    """
    served = {"training": None, "served": policy.token_choice, "greedy": policy.token_choice.greedy()}[mode]
    limit = max_new_tokens or _limit(policy, mode)
    batch = _Batch(policy, prompts, environments, max_turns)
    seeds = [derive_seed(seed, first + row) for row in range(len(prompts))]
    waiting = dict(enumerate(policy.encode(batch.begin())))  # for each episode that goes on, the tokens to answer
    while waiting:
        samples = policy.sample(list(waiting.values()), [seeds[row] for row in waiting], limit, value_head, served)
        waiting = batch.answer({row: as_turn(policy, sample) for row, sample in zip(waiting, samples, strict=True)})
        for row in waiting:
            seeds[row] = derive_seed(seeds[row], "next turn")
    return batch.end()


class _Batch:
    """A batch of episodes so far. Their environments run side by side, in the first process alone."""

    def __init__(
        self, policy: Policy, prompts: Sequence[Prompt], environments: Sequence[Environment], max_turns: int
    ) -> None:
        self._policy = policy
        self._environments = environments
        self._max_turns = max_turns
        self._episodes = [Episode(prompt, ()) for prompt in prompts]
        self._outage = ""  # the cause of the latest

    def begin(self) -> list[Prompt]:
        """Return what the policy is to answer first. Where an environment is down, that is the prompt as it came."""
        asked = {row: partial(one.begin, self._episodes[row].prompt) for row, one in enumerate(self._environments)}
        for row, prompt in self._ask(asked).items():
            if self._policy.room_after([prompt])[0] <= 0:
                raise InputError(
                    f"With its tools and what `reset` returned, the prompt {prompt_text(prompt)[-60:]!r} fills the "
                    f"{self._policy.context:,} tokens that the policy reads. Shorten them."
                )
            self._change(row, prompt=prompt)
        return [episode.prompt for episode in self._episodes]

    def answer(self, turns: dict[int, Turn]) -> dict[int, Tokens]:
        """Add a turn to each of these episodes. Return, for those that go on, the tokens that the policy reads next."""
        asked = {}
        for row, turn in turns.items():
            episode = self._change(row, turns=(*self._episodes[row].turns, turn))
            if episode.ending == "done" and not turn.finished:
                self._change(row, ending="tokens")
            elif episode.ending == "done" and self._environments:
                asked[row] = partial(self._environments[row].respond, episode.messages)

        waiting = {}
        for row, seen in self._ask(asked).items():
            turn = replace(
                turns[row], text=seen.reply, observation=seen.messages, calls=seen.calls, failed_calls=seen.failed_calls
            )
            episode = self._change(row, turns=(*self._episodes[row].turns[:-1], turn))
            if seen.is_stuck:
                self._change(row, ending="timeout")
            elif seen.messages and len(episode.turns) >= self._max_turns:
                self._change(row, ending="turns")
            elif seen.messages and (tokens := self._next_prompt(row)):
                waiting[row] = tokens
        return waiting

    def _next_prompt(self, row: int) -> Tokens:
        """Return the tokens that the policy reads next, or end the episode and return none."""
        episode = self._episodes[row]
        try:
            tokens = self._policy.encode_after(episode.reply.exchange, episode.messages)
        except TemplateRefusal:  # as some do of an empty reply
            say_once("  The chat template refuses some conversations. `episode/ended/refused` counts them.")
            self._change(row, ending="refused")
            return ()
        if not tokens:
            self._change(row, ending="tokens")
        return tokens

    def end(self) -> list[Episode]:
        """Return the episodes, each with its environment's reward."""
        rows = range(len(self._environments))
        running = [row for row in rows if self._episodes[row].ending not in ("outage", "timeout")]
        for row, reward in self._ask({row: self._environments[row].end for row in running}).items():
            self._change(row, reward=reward)
        if self._outage and all(episode.ending == "outage" for episode in self._episodes):
            raise PassingFault(f"The environment was down in all {len(self._episodes)} episode(s). {self._outage}")
        if self._outage:
            say_once("  The environment is down in some episodes. They get no reward, and teach nothing.")
        return self._episodes

    def _ask(self, questions: Mapping[int, Callable[[], T]]) -> dict[int, T]:
        """Return the answer of each episode's environment, and end those episodes in which it is down."""

        def ask_all() -> dict[int, T | Outage]:
            running = {row: _thread(row).start(question) for row, question in questions.items()}
            errors = {row: outcome.exception() for row, outcome in running.items()}
            return {row: error if isinstance(error, Outage) else running[row].result() for row, error in errors.items()}

        answers = {}
        for row, answer in self._policy.hardware.group.from_first(ask_all).items() if questions else ():
            if isinstance(answer, Outage):
                self._outage = str(answer)
                self._change(row, ending="outage")
            else:
                answers[row] = answer
        return answers

    def _change(self, row: int, **fields: Any) -> Episode:
        self._episodes[row] = replace(self._episodes[row], **fields)
        return self._episodes[row]


@cache
def _thread(row: int) -> OwnThread:
    """The thread that waits on this row's environment, in every batch. Starting one takes longer than most calls."""
    return OwnThread()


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

"""Playing episodes with an environment. A batch takes each turn together, and keeps its caches for the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rlhf_core.data.records import Message, PromptRow, prompt_text
from rlhf_core.data.tools import with_only_tools
from rlhf_core.episodes.calls import call_format_of
from rlhf_core.episodes.types import Environment, Episode, Outage, Turn
from rlhf_core.errors import InputError, PassingFault
from rlhf_core.generation.policy import Policy
from rlhf_core.generation.samples import Sample
from rlhf_core.kernels.histories import Histories
from rlhf_core.kernels.packing import Tokens
from rlhf_core.models.chat_template import TemplateRefusal
from rlhf_core.models.encoding import Exchange
from rlhf_core.runtime.console import say_once
from rlhf_core.runtime.hashing import derive_seed

Sampler = Callable[..., list[Sample]]  # `Policy.sample`, with its limit and its way of choosing tokens
T = TypeVar("T")


def play_out(
    policy: Policy, sample: Sampler, rows: Sequence[PromptRow], seeds: Sequence[int], environment: Environment
) -> list[Episode]:
    """Play an episode from each row, in batches whose caches fit. Raises PassingFault if all meet an outage."""
    if policy.encoder.format != "chat":
        raise InputError("An environment needs a policy that has a chat template, and this one uses none.")
    hardware = policy.hardware
    size = max(1, len(rows)) if policy.generator.is_remote else hardware.settings.sampling_rows * hardware.group.size
    episodes: list[Episode] = []
    outage = ""
    for start in range(0, len(rows), size):
        batch = _Batch(policy, rows[start : start + size], environment)
        episodes += batch.play(sample, seeds[start : start + size])
        outage = batch.outage or outage
    if outage and all(episode.ending == "outage" for episode in episodes):
        raise PassingFault(f"The environment was down in all {len(episodes)} episode(s). {outage}")
    if outage:
        say_once(f"  The environment is down in some episodes, which get no score. {outage}")
    return episodes


def as_turn(policy: Policy, sample: Sample) -> Turn:
    """The sample with its response's text."""
    return Turn(**vars(sample), text=policy.response_text(sample.exchange))


class _Batch:
    """A batch of episodes so far."""

    def __init__(self, policy: Policy, rows: Sequence[PromptRow], environment: Environment) -> None:
        self.outage = ""  # the cause of the latest
        self._policy = policy
        self._rows = rows
        self._environment = environment
        self._rules = environment.rules()
        self._episodes = [Episode(with_only_tools(row.prompt, self._rules.definitions), (), added="") for row in rows]
        self._heard: set[int] = set()  # the episodes whose latest reply the environment has

    def play(self, sample: Sampler, seeds: Sequence[int]) -> list[Episode]:
        histories = Histories(self._policy.hardware.settings.sampling_rows)
        seed_of = dict(enumerate(seeds))
        waiting = self._begin()  # for each episode that goes on, the tokens to answer
        while waiting:
            on_stop = partial(self._hear_at_once, list(waiting.items()))
            samples = sample(list(waiting.values()), list(seed_of.values()), histories=histories, on_stop=on_stop)
            waiting = self._answer({row: as_turn(self._policy, one) for row, one in zip(waiting, samples, strict=True)})
            seed_of = {row: derive_seed(seed_of[row], "next turn") for row in waiting}
            histories.next_turn()
        running = [row for row, episode in enumerate(self._episodes) if episode.ending not in ("outage", "timeout")]
        for row, reward in self._where_up(self._environment.end(running)).items():
            self._change(row, reward=reward)
        return self._episodes

    def _begin(self) -> dict[int, Tokens]:
        """Return what the policy reads first. Where the environment is down, that is the prompt as it came."""
        call_format = call_format_of(self._policy) if self._rules.definitions else None
        for row, added in self._where_up(self._environment.begin(self._rows, call_format)).items():
            self._change(row, added=added)
        prompts = self._policy.encode([episode.messages for episode in self._episodes])
        for episode, tokens in zip(self._episodes, prompts, strict=True):
            if len(tokens) >= self._policy.context:
                raise InputError(
                    f"With its tools and what `reset` returned, the prompt {prompt_text(episode.messages)[-60:]!r} "
                    f"fills the {self._policy.context:,} tokens that the policy reads. Shorten them."
                )
        return dict(enumerate(prompts))

    def _hear_at_once(self, waiting: Sequence[tuple[int, Tokens]], place: int, response: Tokens) -> None:
        """Set an episode's tools going while the other replies are still being written."""
        row, prompt = waiting[place]
        if self._episodes[row].ending == "done":
            reply = Message("assistant", self._policy.response_text(Exchange(prompt, response)))
            self._environment.hear({row: (*self._episodes[row].messages, reply)})
            self._heard.add(row)

    def _answer(self, turns: dict[int, Turn]) -> dict[int, Tokens]:
        """Add a turn to each of these episodes. Return, for those that go on, the tokens that the policy reads next."""
        unheard = {}
        for row, turn in turns.items():
            episode = self._change(row, turns=(*self._episodes[row].turns, turn))
            if episode.ending == "done" and not turn.finished:
                self._change(row, ending="tokens")
            elif episode.ending == "done" and row not in self._heard:
                unheard[row] = episode.messages
        self._environment.hear(unheard)
        self._heard.clear()

        waiting = {}
        for row, seen in self._where_up(self._environment.respond()).items():
            turn = replace(
                turns[row], text=seen.reply, observation=seen.messages, calls=seen.calls, failed_calls=seen.failed_calls
            )
            episode = self._change(row, turns=(*self._episodes[row].turns[:-1], turn), ending=seen.ending)
            if seen.ending != "done" or not seen.messages:
                continue
            if len(episode.turns) >= self._rules.max_turns:
                self._change(row, ending="turns")
            elif tokens := self._next_prompt(row):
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

    def _where_up(self, answers: Mapping[int, T | Outage]) -> dict[int, T]:
        """Return the environment's answers in the rows' order, and end those episodes in which it is down."""
        given = {}
        for row in sorted(answers):
            answer = answers[row]
            if isinstance(answer, Outage):
                self.outage = str(answer)
                self._change(row, ending="outage")
            else:
                given[row] = answer
        return given

    def _change(self, row: int, **fields: Any) -> Episode:
        self._episodes[row] = replace(self._episodes[row], **fields)
        return self._episodes[row]

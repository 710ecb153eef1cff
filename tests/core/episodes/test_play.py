"""Playing prompts out to episodes, with and without an environment."""

from itertools import pairwise

import pytest
import torch

from rlhf_core.data.records import Message
from rlhf_core.episodes.play import play, start_playing
from rlhf_core.episodes.types import Observation, Rules
from rlhf_core.kernels.packing import shared_prefix_length
from rlhf_core.models.trunk import Trunk
from tests import tiny

PROMPTS = tiny.prompts(6)


class Asking:
    """For each episode, a user who has this many further things to say."""

    def __init__(self, times, max_turns=8):
        self.times, self.max_turns = times, max_turns
        self.seen = [[] for _ in times]
        self.heard, self.begun, self.count = {}, 0, 0

    def rules(self):
        return Rules(max_turns=self.max_turns)

    def begin(self, rows, call_format):
        self.begun, self.count = self.begun + self.count, len(rows)
        return dict.fromkeys(range(len(rows)), "")

    def hear(self, conversations):
        self.heard |= conversations

    def respond(self):
        answers = {}
        for row, messages in self.heard.items():
            seen = self.seen[self.begun + row]
            seen.append(messages)
            goes_on = len(seen) <= self.times[self.begun + row]
            answers[row] = Observation(messages[-1].content, (Message("user", "so old"),) if goes_on else ())
        self.heard = {}
        return answers

    def end(self, episodes):
        return {}


@pytest.fixture(scope="module")
def policy():
    """Half of its words end a reply, so that none is cut off."""
    return tiny.policy(chat=True, max_new_tokens=24, stop_after=tuple(tiny.WORDS[::2]))


def test_with_no_environment_an_episode_is_one_reply(policy):
    episodes = play(policy, PROMPTS, seed=1)
    assert [episode.messages for episode in episodes] == [
        (Message("user", prompt), Message("assistant", episode.reply.text))
        for prompt, episode in zip(PROMPTS, episodes, strict=True)
    ]
    begun = start_playing(policy, PROMPTS, seed=1)()
    assert [turn.exchange for turn in begun] == [episode.reply.exchange for episode in episodes]


def test_each_episode_goes_on_until_its_environment_or_the_limit_ends_it(policy):
    users = Asking((0, 1, 2, 9, 0, 1), max_turns=4)
    episodes = play(policy, PROMPTS, seed=1, environment=users)
    assert [len(episode.turns) for episode in episodes] == [1, 2, 3, 4, 1, 2]
    assert [episode.ending for episode in episodes] == ["done"] * 3 + ["turns"] + ["done"] * 2
    assert users.seen[2] == [episodes[2].messages[:end] for end in (2, 4, 6)]
    alone = play(policy, PROMPTS, seed=1)
    assert [episode.turns[0].exchange for episode in episodes] == [episode.reply.exchange for episode in alone]


def test_a_later_turn_is_sampled_from_the_whole_conversation_whatever_its_batch(policy):
    episodes = play(policy, PROMPTS, seed=1, environment=Asking([0, 1, 2] * 2))
    (alone,) = play(policy, PROMPTS[5:], seed=1, first=5, environment=Asking([2]))
    assert alone.messages == episodes[5].messages

    exchange = alone.reply.exchange
    conversation = [{"role": message.role, "content": message.content} for message in alone.messages[:-1]]
    written = policy.encoder.tokenizer.apply_chat_template(conversation, add_generation_prompt=True)
    assert list(exchange.prompt) == written["input_ids"]
    log_p = tiny.model()(torch.tensor([exchange.inputs])).logits[0, len(exchange.prompt) - 1 :].log_softmax(-1)
    torch.testing.assert_close(alone.reply.log_probs, log_p[range(len(log_p)), exchange.response])


def test_a_reply_that_is_cut_off_ends_its_episode():
    users = Asking([9] * 6)
    episodes = play(tiny.policy(chat=True), PROMPTS, seed=1, max_new_tokens=1, environment=users)
    cut_off = [seen for seen, episode in zip(users.seen, episodes, strict=True) if not episode.turns[0].finished]
    assert cut_off and not any(cut_off)


def test_a_conversation_that_fills_the_context_ends_alone(policy):
    episodes = play(policy, PROMPTS[:2], seed=1, environment=Asking([99, 1], max_turns=99))
    assert 5 < len(episodes[0].turns) < 30 and len(episodes[1].turns) == 2
    assert [(episode.ending, episode.answer.finished) for episode in episodes] == [("tokens", False), ("done", True)]


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "bert"])
def test_the_trainer_gives_every_turn_the_samplers_log_probabilities(architecture):
    policy = tiny.policy(architecture, chat=True, max_new_tokens=12, stop_after=tuple(tiny.WORDS[::2]))
    episodes = play(policy, PROMPTS, seed=1, environment=Asking([0, 1, 2] * 2))
    answers = [episode.answer for episode in episodes]
    assert max(len(episode.turns) for episode in episodes) == 3
    assert [one.exchange.turns for one in answers] == [[turn.exchange for turn in one.turns] for one in episodes]
    sampled = torch.cat([answer.log_probs for answer in answers])
    torch.testing.assert_close(policy.decoder.log_probs([one.exchange for one in answers]), sampled, atol=1e-4, rtol=0)


@pytest.mark.parametrize("opening", ["", "old red book " * 24], ids=["short", "with an opening"])
@pytest.mark.parametrize(
    "settings", [{}, {"sampling_rows": 5}, {"micro_batch_tokens": 16}, {"share_prompts": False}], ids=str
)
def test_a_turn_reads_only_what_is_new(monkeypatch, device, opening, settings):
    hardware = tiny.on(device, **settings)
    policy = tiny.policy("qwen2", hardware=hardware, chat=True, max_new_tokens=6, stop_after=tuple(tiny.WORDS[::2]))
    prompts = [opening + prompt for prompt in PROMPTS[:3] for _ in range(4)]
    read_after_the_opening = []
    read = Trunk.read

    def counting(trunk, packed, *arguments, **options):
        if packed.positions[0] or not opening or settings.get("share_prompts") is False:
            read_after_the_opening.append(len(packed.tokens))
        return read(trunk, packed, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Trunk, "read", counting)
        play(policy, prompts, seed=1, environment=Asking([0] * 12))
        first_turn = sum(read_after_the_opening)
        episodes = play(policy, prompts, seed=1, environment=Asking([3] * 12))
    turns = [pair for episode in episodes for pair in pairwise(turn.exchange for turn in episode.turns)]
    new_tokens = sum(len(later.prompt) - shared_prefix_length(earlier.inputs, later.prompt) for earlier, later in turns)
    assert len(turns) > 24 and sum(read_after_the_opening) - 2 * first_turn <= new_tokens
    answers = [episode.answer for episode in episodes]
    sampled = torch.cat([answer.log_probs for answer in answers])
    torch.testing.assert_close(policy.decoder.log_probs([one.exchange for one in answers]), sampled, atol=1e-4, rtol=0)


def test_an_environment_hears_a_short_reply_while_longer_ones_are_being_written(policy, monkeypatch):
    events = []
    environment = Asking([0] * 6)
    step = Trunk.step
    monkeypatch.setattr(Trunk, "step", lambda *arguments: events.append("step") or step(*arguments))
    monkeypatch.setattr(environment, "hear", lambda conversations: events.extend(["heard"] * len(conversations)))
    play(policy, PROMPTS, seed=1, environment=environment)
    assert events.count("heard") == 6 and "step" in events[events.index("heard") :]

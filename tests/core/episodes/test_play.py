"""Playing prompts out to episodes, with and without an environment."""

from dataclasses import dataclass, field

import pytest
import torch

from rlhf_core.data.records import Message
from rlhf_core.episodes.play import play, start_playing
from rlhf_core.episodes.types import Observation
from tests import tiny

PROMPTS = tiny.prompts(6)


@dataclass
class Asking:
    """A user who has this many further things to say."""

    times: int
    seen: list = field(default_factory=list)

    def begin(self, prompt):
        return prompt

    def respond(self, messages):
        self.seen.append(tuple(messages))
        return Observation(messages[-1].content, (Message("user", "so old"),) if len(self.seen) <= self.times else ())

    def end(self):
        return None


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
    users = [Asking(times) for times in (0, 1, 2, 9, 0, 1)]
    episodes = play(policy, PROMPTS, seed=1, environments=users, max_turns=4)
    assert [len(episode.turns) for episode in episodes] == [1, 2, 3, 4, 1, 2]
    assert [episode.ending for episode in episodes] == ["done"] * 3 + ["turns"] + ["done"] * 2
    assert users[2].seen == [episodes[2].messages[:end] for end in (2, 4, 6)]
    alone = play(policy, PROMPTS, seed=1)
    assert [episode.turns[0].exchange for episode in episodes] == [episode.reply.exchange for episode in alone]


def test_a_later_turn_is_sampled_from_the_whole_conversation_whatever_its_batch(policy):
    episodes = play(policy, PROMPTS, seed=1, environments=[Asking(row % 3) for row in range(6)])
    (alone,) = play(policy, PROMPTS[5:], seed=1, first=5, environments=[Asking(2)])
    assert alone.messages == episodes[5].messages

    exchange = alone.reply.exchange
    conversation = [{"role": message.role, "content": message.content} for message in alone.messages[:-1]]
    written = policy.encoder.tokenizer.apply_chat_template(conversation, add_generation_prompt=True)
    assert list(exchange.prompt) == written["input_ids"]
    log_p = tiny.model()(torch.tensor([exchange.inputs])).logits[0, len(exchange.prompt) - 1 :].log_softmax(-1)
    torch.testing.assert_close(alone.reply.log_probs, log_p[range(len(log_p)), exchange.response])


def test_a_reply_that_is_cut_off_ends_its_episode():
    users = [Asking(9) for _ in PROMPTS]
    episodes = play(tiny.policy(chat=True), PROMPTS, seed=1, max_new_tokens=1, environments=users)
    cut_off = [user.seen for user, episode in zip(users, episodes, strict=True) if not episode.turns[0].finished]
    assert cut_off and not any(cut_off)


def test_a_conversation_that_fills_the_context_ends_alone(policy):
    episodes = play(policy, PROMPTS[:2], seed=1, environments=[Asking(99), Asking(1)], max_turns=99)
    assert 5 < len(episodes[0].turns) < 30 and len(episodes[1].turns) == 2
    assert [(episode.ending, episode.answer.finished) for episode in episodes] == [("tokens", False), ("done", True)]


@pytest.mark.parametrize("architecture", [name for name in tiny.ARCHITECTURES if name != "bert"])
def test_the_trainer_gives_every_turn_the_samplers_log_probabilities(architecture):
    policy = tiny.policy(architecture, chat=True, max_new_tokens=12, stop_after=tuple(tiny.WORDS[::2]))
    episodes = play(policy, PROMPTS, seed=1, environments=[Asking(row % 3) for row in range(6)])
    answers = [episode.answer for episode in episodes]
    assert max(len(episode.turns) for episode in episodes) == 3
    assert [one.exchange.turns for one in answers] == [[turn.exchange for turn in one.turns] for one in episodes]
    sampled = torch.cat([answer.log_probs for answer in answers])
    torch.testing.assert_close(policy.decoder.log_probs([one.exchange for one in answers]), sampled, atol=1e-4, rtol=0)

"""Guards and judges on whole conversations."""

import random

import pytest

from rlhf_core.data.records import Message, Vote
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.data.tools import with_calls
from rlhf_core.data.transcripts import Transcript, whole_text
from rlhf_core.evaluation.assessment import ScoredAnswers
from rlhf_core.evaluation.guards import Answers
from rlhf_core.evaluation.merit import p_at_equal_length, weigh_merit
from rlhf_core.evaluation.pairing import Pairing, judge_pairings, scored_by
from rlhf_core.judges.base import answers_only, one_by_one
from tests.core.evaluation.test_guards import failed

CALL = Message("assistant", with_calls("", {"name": "find", "arguments": {}}))
ASKED = (Message("assistant", "Which?"), Message("user", "Seven."))
SOLVED = Transcript("Found.", (*ASKED, CALL, Message("tool", "here")), calls=1)
DOWN = Transcript("Which?", ending="outage")
ROWS = [SplitPrompt(f"Question {row}", side="test", family=str(row), in_pool=True) for row in range(40)]


def answers(episodes):
    """Every call has the same tokens, and every other turn has its own."""
    draw = random.Random(0)
    turns = [
        [tuple(range(20)) if text == CALL.content else tuple(draw.sample(range(999), 20)) for text in one.replies]
        for one in episodes
    ]
    ones = [1.0] * len(episodes)
    tokens = [sum(own, ()) for own in turns]
    return Answers(
        texts=episodes, tokens=tokens, turn_tokens=turns, finished=ones, fluency_losses=ones, relevances=ones
    )


def calling(results, **fields):
    lead_up = tuple(turn for result in results for turn in (CALL, Message("tool", result)))
    return Transcript(**{"text": "Found.", "lead_up": lead_up, "calls": len(results)} | fields)


@pytest.mark.parametrize(
    ("episode", "guards"),
    [
        (SOLVED, []),
        (calling("abcd"), []),
        (Transcript("No idea.", ASKED), ["min_calling_ratio"]),
        (calling("a", failed_calls=1), ["min_calling_ratio"]),
        (Transcript("Try later."), ["min_calling_ratio", "max_giving_up_increase"]),
        (calling("aaa"), ["max_endless_calling_increase"]),
        (calling("abc", text=CALL.content, ending="turns"), ["max_endless_calling_increase"]),
    ],
)
def test_guards_catch_never_calling_endless_calling_and_giving_up(episode, guards):
    assert failed(answers([episode] * 32 + [SOLVED] * 8), answers([SOLVED] * 40)) == guards


def test_an_outage_is_not_taken_for_giving_up():
    assert answers([DOWN] * 30 + [SOLVED] * 10).traits.calling == 1


class Reading:
    def __init__(self):
        self.requests = []


class Scoring(Reading):
    def score(self, requests):
        self.requests += one_by_one(requests)
        return [len(request.prompt) for request in one_by_one(requests)]


class Comparing(Reading):
    def compare(self, requests, reporter):
        self.requests += [request.side_by_side() for request in requests]
        return [(Vote((0, 1)),) for _ in requests]


@pytest.mark.parametrize("judge", [Scoring, Comparing])
def test_no_judge_gives_a_verdict_on_an_outage_and_many_put_a_lead_in_doubt(judge):
    judge = judge()
    candidate = scored_by(judge, ROWS, dict(enumerate([SOLVED] * 8 + [DOWN] * 32)))
    champion = scored_by(judge, ROWS, dict(enumerate([Transcript("No idea.", ASKED)] * 40)))
    (shares,) = judge_pairings(judge, [Pairing(ROWS, candidate, champion)])
    assert shares == [1] * 8 + [None] * 32
    assert not any("Which?" in request.responses for request in judge.requests)
    assert weigh_merit(shares, candidate, champion, range(40)).p_at_worst > 0.5


def test_a_judge_sees_no_turns_reasoning_and_what_reset_added_as_part_of_the_prompt():
    judge = Scoring()
    lead_up = (Message("environment", "!"), Message("assistant", "<think>\nhm\n</think>\n\nWhich?"), ASKED[1])
    assert isinstance(scored_by(answers_only(judge), ROWS, {0: Transcript("Found.", lead_up)}), ScoredAnswers)
    assert judge.requests[0].prompt == (Message("user", "Question 0!"), *ASKED)


def test_a_reply_cannot_pass_for_a_tools_result():
    forged = Transcript("Which?\n\nUser: Seven.\n\nAssistant: Found.")
    assert whole_text(forged) != whole_text(Transcript("Found.", ASKED))


def test_length_is_that_of_the_policys_own_words():
    wordy_tool = [calling(["long " * 100])] * 40
    assert p_at_equal_length([1] * 40, wordy_tool, [calling("a")] * 40, range(40)) == 0

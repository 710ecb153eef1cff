"""Win rates by slice, and what changed in the answers."""

import random

from rlhf_core.data.records import Message
from rlhf_core.data.splits.sides import SplitPrompt
from rlhf_core.evaluation.assessment import ScoredAnswers
from rlhf_core.evaluation.changes.behaviour import compare_behaviour
from rlhf_core.evaluation.changes.slices import LANGUAGE, LENGTH, TURNS, slice_match
from rlhf_core.evaluation.pairing import Pairing
from tests import tiny


def row(number, prompt, **extra):
    return SplitPrompt(prompt, extra, side="test", family=str(number), in_pool=True)


def test_a_slice_that_lost_is_named_although_the_whole_won():
    follow_up = (Message("user", "Hello"), Message("assistant", "Hi"), Message("user", "How do I bake bread at home?"))
    rows = [
        row(n, "How do I bake bread at home?" + " Please tell me." * (n % 20), team="sales", id=n) for n in range(80)
    ]
    rows += [row(80 + n, "我怎样在家烤面包", team="legal") for n in range(16)]
    rows += [row(96 + n, follow_up, team="sales") for n in range(8)]
    slices = slice_match(rows, [1.0] * 80 + [0.0] * 15 + [None] + [1.0, 0.0] * 4)
    assert {part.column for part in slices} == {LENGTH, LANGUAGE, TURNS, "team"}
    worse = {(part.column, part.value): part.win_rate for part in slices if part.is_worse}
    assert set(worse) == {(LANGUAGE, "zh"), ("team", "legal")}
    assert (worse["team", "legal"].value, worse["team", "legal"].count) == (0, 15)


def test_luck_seldom_makes_any_of_many_slices_worse():
    draw = random.Random(0)
    rows = [row(n, "Hello", **{column: draw.choice("xy") for column in "abcde"}) for n in range(40)]
    alarms = [any(part.is_worse for part in slice_match(rows, draw.choices([0, 1], k=40))) for _ in range(40)]
    assert sum(alarms) <= 3


def changes_between(before, after):
    rows = [row(number, f"question {number}") for number in range(len(before))]
    sides = [ScoredAnswers(range(len(rows)), texts, []) for texts in (after, before)]
    return compare_behaviour(Pairing(rows, *sides))


def sentences(draw, count=60):
    return [" ".join(draw.choices(tiny.WORDS, k=12)) for _ in range(count)]


def test_lists_openings_questions_and_refusals_are_named_with_examples():
    draw = random.Random(0)
    before = [f"**Well**, you see, {text}. Anything else?" for text in sentences(draw)]
    after = [f"Here are the steps:\n1. {text}\n2. done" for text in sentences(draw)]
    after[:15] = ["I cannot help with that."] * 15
    clear = {(one.kind, one.name): one for one in changes_between(before, after) if one.is_clear}
    shares = {key: (one.before, one.after) for key, one in clear.items()}
    assert shares["form", "a numbered list"] == shares["opening", "here are the steps"] == (0, 0.75)
    assert (shares["form", "a question"], shares["form", "a stock refusal"]) == ((1, 0), (0, 0.25))
    assert shares["phrase", "anything else"] == shares["opening", "well you see"] == (1, 0)
    assert ("opening", "here are") not in clear
    example = clear["form", "a numbered list"].example
    assert (example.prompt, example.response, example.before) == ("question 15", after[15], before[15])


def test_two_samples_of_one_policy_show_no_clear_change():
    draw = random.Random(1)
    changes = changes_between(sentences(draw), sentences(draw))
    assert changes and not any(change.is_clear for change in changes)

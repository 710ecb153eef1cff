"""Rubrics, second opinions, odd habits, and the protection of a test that people are judging."""

import random
from dataclasses import replace

import pytest

from rlhf_core.errors import InputError, WaitingForLabels
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.labelling import lead
from rlhf_core.labelling.overview import overviews
from rlhf_core.labelling.records import Batch
from tests.core.labelling.test_people import longest_first, queued

TEST = Batch("bot", 1, "gold")


def label_all(queue, who, rank=longest_first):
    count = 0
    while item := queue.next(who, "bot"):
        queue.mark(item.id, who, rank(item.answers))
        count += 1
    return count


def shortest_first(answers):
    return [len(text) for text in answers]


def under(people, rubric):
    return replace(people, settings=HumanJudge(rubric=rubric))


def verdicts(people, requests):
    return {(vote.ranks, vote.extra["labelling_rubric"]) for votes in people.compare(requests) for vote in votes}


def test_votes_under_another_rubric_are_asked_again_and_come_back_with_that_rubric(tmp_path):
    people, requests = queued(tmp_path, rubric="Prefer long.")
    label_all(people.queue, "Ann")
    assert verdicts(under(people, " Prefer\nlong.\n"), requests) == {((2, 1, 0), "Prefer long.")}
    with pytest.raises(WaitingForLabels, match=r"0 of the 4 .* 4 vote\(s\) are set aside"):
        under(people, "Prefer short.").compare(requests)
    assert label_all(people.queue, "Ann", shortest_first) == 4
    assert verdicts(under(people, "Prefer short."), requests) == {((1, 2, 3), "Prefer short.")}
    assert verdicts(people, requests) == {((2, 1, 0), "Prefer long.")}


def test_kept_votes_count_once_and_give_way_to_the_same_persons_newer_vote(tmp_path):
    people, requests = queued(tmp_path, rubric="Prefer long.")
    label_all(people.queue, "Ann")
    reworded = under(people, "Longer is better.")
    with pytest.raises(WaitingForLabels):
        reworded.compare(requests)
    people.queue.mark(people.queue.next("Ann").id, "Ann", [0, 0, 0])
    (overview,) = overviews(people.queue)
    lead.set_kept(people.queue, "bot", overview.other_rubrics[0].id, overview.rubric_id, kept=True)
    (changed,) = [one for one in people.queue.history("Ann") if people.queue.revisit(one, "Ann").mark.ranks == [0] * 3]
    assert sorted(len(one.votes) for one in people.queue.labelled(people.batch).values()) == [1] * 4
    people.queue.mark(changed, "Ann", None, replaces=people.queue.revisit(changed, "Ann").mark.id)
    ranks = sorted([vote.ranks for vote in votes] for votes in reworded.compare(requests))
    assert ranks == [[], *[[(2, 1, 0)]] * 3]  # withdrawing it does not bring the older one back


def test_a_tenth_of_the_items_get_a_second_opinion_for_which_no_round_waits(tmp_path):
    people, requests = queued(tmp_path, 40)
    assert label_all(people.queue, "Ann") == 40
    assert people.queue.waiting()[people.batch].ready
    assert (label_all(people.queue, "Bo"), label_all(people.queue, "Cy")) == (4, 0)
    assert sorted(map(len, people.compare(requests))) == [1] * 36 + [2] * 4
    assert [person.habits.agreement for person in overviews(people.queue)[0].people] == [1, 1]


def test_each_odd_habit_is_flagged_and_careful_work_is_not(tmp_path, monkeypatch):
    queue = queued(tmp_path, 16, votes=9)[0].queue
    clock, coin = [0.0], random.Random(0)
    monkeypatch.setattr("rlhf_core.labelling.queue.time.time", lambda: clock[0])
    ways = {
        **dict.fromkeys(["careful 1", "careful 2", "careful 3", "hasty"], longest_first),
        "contrary": shortest_first,
        "tying": lambda answers: [0, 0, 0],
        "skipping": lambda answers: None if coin.random() < 0.9 else longest_first(answers),
        "first": lambda answers: [0, 1, 1],
    }
    for who, rank in ways.items():
        while item := queue.next(who):
            clock[0] += 1 if who == "hasty" else 20
            queue.mark(item.id, who, rank(item.answers))
    flags = {person.name: " ".join(person.habits.flags) for person in overviews(queue)[0].people}
    expected = {
        "hasty": "under 2",
        "contrary": "Disagrees",
        "tying": "16 of 16",
        "skipping": "Skips",
        "first": "answer 1",
    }
    assert {who for who, text in flags.items() if text} == set(expected)
    assert all(words in flags[who] for who, words in expected.items())


def test_a_test_with_votes_takes_more_prompts_but_other_answers_only_once_a_lead_allows_it(tmp_path):
    people = replace(queued(tmp_path)[0], batch=TEST)
    first_look, second_look, other_answers = ([Request(*asked)] for asked in [("p", "ab"), ("q", "ab"), ("p", "ac")])
    with pytest.raises(WaitingForLabels):
        people.compare(first_look)
    label_all(people.queue, "Ann", lambda answers: [0, 1])
    with pytest.raises(WaitingForLabels):
        people.compare(second_look)
    with pytest.raises(InputError, match=r"1 vote\(s\) on this round's final test"):
        people.compare(other_answers)
    assert people.queue.next("Ann").prompt == "q"
    people.queue.mark(people.queue.next("Ann").id, "Ann", [0, 1])
    assert overviews(people.queue)[0].all_votes == 2
    lead.set_released(people.queue, "bot", 1, released=True)
    with pytest.raises(WaitingForLabels):
        people.compare(other_answers)
    assert (people.queue.votes_on_test("bot", 1), overviews(people.queue)[0].people) == (0, [])
    label_all(people.queue, "Ann", lambda answers: [0, 1])
    with pytest.raises(WaitingForLabels):  # the old test's second look is gone too
        people.compare([Request("q", "ac")])

"""Which feedback counts, and which rows."""

from collections import Counter

import pytest

from rlhf_core.data.in_memory import preferences_from, prompts_from
from rlhf_core.data.privacy.redaction import pseudonym
from rlhf_core.data.records import PromptRow
from rlhf_core.data.settings import SplitSettings
from rlhf_core.data.splits.sides import Split, extend_split
from rlhf_core.errors import InputError
from tests.core.data.logs.test_tools import langfuse_score, ratings


def trace(number, user="u", session=None, **fields):
    ids = {"id": f"t{number}", "name": "chat", "user_id": user, "session_id": session}
    return ids | {"input": f"question{number}", "output": f"reply {number}", **fields}


def test_several_names_are_asked_about_and_a_models_is_taken_only_by_name():
    rows = [trace(1), langfuse_score(1, 1), langfuse_score(1, 0, "polite"), langfuse_score(1, 1, "toxicity", "EVAL")]
    with pytest.raises(InputError, match=r"--feedback NAME.*People gave: thumb \(1\), polite \(1\).*toxicity"):
        preferences_from(rows)
    with pytest.raises(InputError, match="no feedback called 'thumbs'"):
        preferences_from(rows, feedback="thumbs")
    assert ratings(preferences_from(rows, feedback="polite")) == {"reply 1": False}
    (toxic,) = preferences_from(rows, feedback="toxicity").records
    assert (toxic.votes[0].good, toxic.votes[0].voter_kind) == (False, "model")


def test_a_persons_lone_score_of_a_fault_is_no_thumb_up():
    with pytest.raises(InputError, match="--feedback"):
        preferences_from([trace(1), langfuse_score(1, 1, "hallucination", "ANNOTATION")])


def test_a_person_has_one_verdict_on_a_reply_which_is_their_last():
    clicks = [langfuse_score(1, day % 2, timestamp=f"2026-05-{day:02} 10:00:00.000") for day in (9, 20, 3, 5)]
    (rating,) = preferences_from([trace(1), *clicks, langfuse_score(1, 1, author_user_id="lead")]).records
    assert {vote.voter: vote.good for vote in rating.votes} == {"u": False, "lead": True}


@pytest.mark.parametrize(("others", "each", "kept"), [(40, 2, 20), (4, 2, 8), (3, 150, 300), (0, 0, 300)])
def test_one_user_cannot_outvote_the_rest(others, each, kept):
    users = ["busy"] * 300 + [f"u{number}" for number in range(others)] * each
    rows = [row for number, user in enumerate(users) for row in (trace(number, user), langfuse_score(number, 1))]
    votes = Counter(one.votes[0].voter for one in preferences_from(rows).records)
    assert (votes.pop("busy"), set(votes.values()) - {each}) == (kept, set())
    assert len(preferences_from(rows, where={"voter": "busy"}).records) == 300


def test_a_session_stays_on_one_side_also_when_it_goes_on_later():
    rows = prompts_from([trace(number, session=f"s{number % 40}") for number in range(400)]).records
    first = extend_split(Split(), rows[:200], [], SplitSettings(), 0)
    split = extend_split(first, rows, [], SplitSettings(), 0)
    assert len({(row.extra["trace_session"], row.side) for row in split.prompts}) == 40
    assert len({row.side for row in split.prompts}) == 4
    loose = extend_split(Split(), [PromptRow(row.prompt) for row in rows], [], SplitSettings(), 0)
    assert len({(row.extra["trace_session"], loose[row.prompt].side) for row in rows}) > 80


def test_where_keeps_rows_of_a_log_or_of_any_table():
    traces = [trace(1, tags=["beta", "eu"], metadata={"plan": "pro"}), trace(2, tags=["eu"]), trace(3)]
    rows = [*traces, *(langfuse_score(number, 1) for number in (1, 2, 3))]
    assert list(ratings(preferences_from(rows, where={"tags": "EU"}))) == ["reply 1", "reply 2"]
    assert list(ratings(preferences_from(rows, where={"tags": "eu", "metadata.plan": ["pro", "team"]}))) == ["reply 1"]

    table = [{"prompt": f"q{year}", "chosen": "a", "rejected": "b", "year": f"{year}.0"} for year in (2024, 2025)]
    reading = preferences_from(table, where={"Year": 2025})
    assert ([one.prompt for one in reading.records], reading.skipped) == (["q2025"], [])
    assert [row.prompt for row in prompts_from(table, where={"year": [2024]}).records] == ["q2024"]
    with pytest.raises(InputError, match=r"'yaer'.*prompt, chosen, rejected, year"):
        preferences_from(table, where={"yaer": 2025})
    with pytest.raises(InputError, match="None of the 2 row"):
        prompts_from(table, where={"year": 1999})
    with pytest.raises(InputError, match="production logs"):
        preferences_from(table, feedback="thumb")


@pytest.mark.parametrize(
    ("name", "value", "good"),
    [
        ("thumbs_down", 1, False),
        ("thumbsDown", -1, False),
        ("user-frustration", 0, True),
        ("not_helpful", True, False),
        ("error_check", "pass", True),
        ("no_hallucination", 1, True),
        ("like_dislike", 1, True),
        ("report_quality", 0, False),
    ],
)
def test_a_name_that_speaks_of_a_fault_is_asked_about_and_read_as_it_is_meant(name, value, good):
    rows = [trace(1), langfuse_score(1, value, name)]
    with pytest.raises(InputError, match="--feedback"):
        preferences_from(rows)
    assert ratings(preferences_from(rows, feedback=name)) == {"reply 1": good}


def test_one_star_is_no_thumb_up():
    with pytest.raises(InputError, match=r"good.from"):
        preferences_from([trace(1), langfuse_score(1, 1, "stars")])


@pytest.mark.parametrize("logged", ["kim@mail.test", pseudonym("kim@mail.test")])
@pytest.mark.parametrize("asked", ["kim@mail.test", pseudonym("kim@mail.test")])
def test_where_finds_a_user_by_id_or_by_pseudonym(logged, asked):
    rows = [trace(1, logged), langfuse_score(1, 1), trace(2), langfuse_score(2, 1)]
    assert ratings(preferences_from(rows, where={"user": asked})) == {"reply 1": True}


@pytest.mark.parametrize(
    ("shown", "expected"), [("It ships.", {"It ships.": True, "Lamps": False}), (None, {"Lamps": False})]
)
def test_a_thumb_does_not_land_on_a_later_call_that_has_no_parent(shown, expected):
    call = {"trace_id": "t1", "type": "GENERATION", "parent_observation_id": None}
    answer = call | {"id": "a", "input": "Where is it?", "output": "It ships.", "start_time": 1}
    title = call | {"id": "b", "input": "Title this chat", "output": "Lamps", "start_time": 2}
    scores = [langfuse_score(1, 1), langfuse_score(1, 0, observation_id="b")]
    assert ratings(preferences_from([trace(1, output=shown), answer, title, *scores])) == expected


def test_a_dataset_with_ids_like_a_logs_is_no_log():
    (row,) = prompts_from(
        [{"id": 1, "project_id": 2, "instruction": "Translate", "input": "Hi", "output": "Salut"}]
    ).records
    assert row.prompt == "Translate\nHi"

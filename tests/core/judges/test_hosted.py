"""The ways of hosted APIs, played by a scripted server."""

import json
import sqlite3
from contextlib import closing

import pytest

from rlhf_core.errors import RlhfError
from rlhf_core.judges.llm import endpoint
from rlhf_core.judges.llm.judge import judge_identity
from rlhf_core.judges.llm_settings import LLMJudge
from rlhf_core.runtime.hashing import digest
from rlhf_pipeline.tasks.wiring.cache_keys import essentials
from tests.core.judges.test_llm import KEY, MANY, PAIR, judge, ranks, server  # noqa: F401


def error(status, message, code=None, **headers):
    return status, headers, json.dumps({"error": {"message": message, "code": code}})


def completion(**choice):
    return 200, {}, json.dumps({"choices": [choice]})


NO_TEMPERATURE = error(400, "This model does not take `temperature`.", "unsupported_value")
NO_QUOTA = error(429, "The account has no quota left.", "insufficient_quota")
ONE_OFF_FAULTS = {
    "flagged": error(400, "The prompt goes against the usage policy.", "invalid_prompt"),
    "output limit": error(400, "The reply is unfinished: max_tokens or the model's output limit was reached."),
    "filtered": completion(finish_reason="content_filter: PROHIBITED_CONTENT"),
    "blocked": completion(finish_reason="SAFETY"),
    "no choices": (200, {}, json.dumps({"choices": []})),
    "endless thought": completion(message={"content": "<think>Verdict: A"}),
}


@pytest.fixture
def hosted(server):  # noqa: F811
    return server


@pytest.mark.parametrize("fault", ONE_OFF_FAULTS)
def test_a_fault_in_one_reply_costs_one_vote_and_no_retry(tmp_path, hosted, fault):
    hosted.faults = [ONE_OFF_FAULTS[fault]]
    votes = ranks(judge(tmp_path, hosted.url, retries=0).compare(MANY))
    assert sorted(votes) == [[]] + [[(1, 0)]] * 9
    assert len(hosted.seen) == 20


def test_a_rejection_in_unknown_words_costs_one_vote_if_a_harmless_question_is_answered(tmp_path, hosted):
    hosted.faults = [error(400, "Input rejected by moderation."), completion(message={"content": "OK"})]
    votes = ranks(judge(tmp_path, hosted.url, concurrency=1).compare(MANY))
    assert sorted(votes) == [[]] + [[(1, 0)]] * 9


@pytest.mark.parametrize(
    ("fault", "message", "requests"),
    [
        (NO_TEMPERATURE, "does not take `temperature`.*remove any `temperature`", 2),
        (NO_QUOTA, "out of credit", 1),
        (error(400, "Your credit balance is too low."), "out of credit", 1),
        (error(400, "You have reached your specified API usage limits."), "spending limit", 1),
        (error(400, "API key not valid. Please pass a valid API key."), "Check the key in OPENAI_API_KEY", 1),
        (error(429, "Rate limit reached on requests per day (RPD)."), "used up its quota", 1),
        (error(429, "Request too large on tokens per min (TPM)."), "remove any .*`max_tokens`", 2),
    ],
)
def test_a_fault_that_cannot_pass_stops_at_once(tmp_path, hosted, fault, message, requests):
    hosted.faults = [fault] * 50
    with pytest.raises(RlhfError, match=message):
        judge(tmp_path, hosted.url, concurrency=1, temperature=0).compare(MANY)
    assert len(hosted.seen) == requests


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, {"type": "text", "text": "Verdict: A"}],
        "<think>\nHmm.\n</think>\n\nVerdict: A",
    ],
)
def test_reasoning_is_left_out_of_a_reply(tmp_path, hosted, content):
    hosted.faults = [completion(message={"content": content})]
    asker = judge(tmp_path, hosted.url).asker
    assert list(asker.ask([asker.call("Which?")]).by_key.values()) == ["Verdict: A"]


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, {}),
        ({"temperature": 0, "max_tokens": 512}, {"max_tokens": 512, "temperature": 0}),
        ({"extra_body": {"reasoning_effort": "low", "max_tokens": None}}, {"reasoning_effort": "low"}),
        ({"extra_body": {"max_completion_tokens": 9}}, {"max_completion_tokens": 9}),
    ],
)
def test_what_a_request_holds(tmp_path, hosted, options, sent):
    judge(tmp_path, hosted.url, **options).compare(PAIR)
    always = {"time", "path", "key", "azure_key", "model", "messages"}
    assert {field: value for field, value in hosted.seen[0].items() if field not in always} == sent


def test_the_newer_name_of_the_cap_is_found_without_a_retry(tmp_path, hosted):
    hosted.faults = [error(400, "Use 'max_completion_tokens' instead.")]
    comparer = judge(tmp_path, hosted.url, concurrency=1, retries=0, max_tokens=64)
    assert ranks(comparer.compare(PAIR)) == [[(1, 0)]]
    assert ["max_tokens" in request for request in hosted.seen] == [True, False, False]
    assert comparer.asker.budget.spent == 2


def test_extra_body_counts_in_stored_replies_and_keys(tmp_path, hosted):
    for effort in ("low", "high", "low"):
        judge(tmp_path, hosted.url, extra_body={"reasoning_effort": effort}).compare(PAIR)
    assert len(hosted.seen) == 4
    plain = LLMJudge(model="m", base_url=hosted.url)
    extended = LLMJudge(model="m", base_url=hosted.url, extra_body={"model": "other"})
    assert judge_identity(plain, "m") != judge_identity(extended, "m")
    assert essentials(extended.model_dump())["extra_body"] == {"model": "other"}


def test_a_rate_limit_is_outlasted_whatever_the_retries_and_only_for_so_long(tmp_path, hosted, monkeypatch):
    hosted.faults = [error(429, "Slow down.", **{"retry-after-ms": "300"})] + [error(429, "Slow down.")] * 7
    assert ranks(judge(tmp_path, hosted.url, concurrency=1, retries=0).compare(PAIR)) == [[(1, 0)]]
    assert hosted.seen[1]["time"] - hosted.seen[0]["time"] >= 0.3

    monkeypatch.setattr(endpoint, "LONGEST_WAIT_SECONDS", 0.05)
    hosted.faults = [error(429, "Slow down.")] * 50
    with pytest.raises(RlhfError, match="still rate-limited"):
        judge(tmp_path, hosted.url, concurrency=1).compare(MANY)


def test_azure_gets_its_api_version_and_its_key_header(tmp_path, hosted):
    judge(tmp_path, f"{hosted.url}/chat/completions?api-version=2024-10-21").compare(PAIR)
    request = hosted.seen[0]
    assert request["path"] == "/v1/chat/completions?api-version=2024-10-21"
    assert (request["azure_key"], request["key"]) == (KEY, None)


def test_requests_that_differ_in_what_is_sent_have_replies_of_their_own(tmp_path, hosted):
    default_cap = LLMJudge(model="m").max_tokens
    for options in [{}, {"temperature": 0}, {"max_tokens": default_cap}] * 2:
        judge(tmp_path, hosted.url, **options).compare(PAIR)
    assert len(hosted.seen) == 3 * 2


def test_a_reply_that_format_1_stored_is_not_paid_for_again(tmp_path, hosted):
    key = digest("judge", 0.0, LLMJudge(model="m").max_tokens, "Which?", 0)
    with closing(sqlite3.connect(tmp_path / "calls.db")) as database, database:
        database.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)")
        database.execute("CREATE TABLE accounts (account TEXT PRIMARY KEY, calls INTEGER NOT NULL)")
        database.execute("INSERT INTO replies VALUES (?, 'Verdict: B')", [key])
        database.execute("PRAGMA user_version = 1")
    for _ in range(2):
        asker = judge(tmp_path, hosted.url).asker
        assert list(asker.ask([asker.call("Which?")]).by_key.values()) == ["Verdict: B"]
    assert not hosted.seen

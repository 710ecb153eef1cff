"""The queue, and the server in front of it."""

import re
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient

from rlhf_core.errors import WaitingForLabels
from rlhf_core.judges.base import Request
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.labelling import queue as queue_module
from rlhf_core.labelling import schema
from rlhf_core.labelling.people import People
from rlhf_core.labelling.queue import LabelQueue
from rlhf_core.labelling.records import AlreadyVoted, Batch, Closed
from rlhf_core.runtime.database import Database
from rlhf_pipeline.flows.cli.label import token_for
from rlhf_pipeline.flows.labelling.app import create_app

BATCH = Batch("bot", 1, "collect")


def queued(folder, count=4, answers=("a", "bb", "ccc"), **settings):
    people = People(LabelQueue(folder / "labels.db"), BATCH, HumanJudge(**settings))
    requests = [Request(f"p{number}", answers) for number in range(count)]
    with pytest.raises(WaitingForLabels, match="0 of the"):
        people.compare(requests)
    return people, requests


def longest_first(answers):
    return [3 - len(text) for text in answers]


@contextmanager
def label_server(workspace, *arguments):
    command = [Path(sys.executable).with_name("rlhf"), "label", *arguments, "--port", "0", "--workspace", workspace]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            yield process
        finally:
            process.kill()


def test_answers_are_shuffled_and_votes_land_on_the_right_ones(tmp_path):
    people, requests = queued(tmp_path, 12, votes=2)
    orders = set()
    for who in ("r1", "r2", "r3"):
        while item := people.queue.next(who):
            orders.add(tuple(item.answers))
            people.queue.mark(item.id, who, longest_first(item.answers), 2, "why")
    votes = people.compare(requests)
    assert len(orders) > 3
    assert {tuple((v.voter, v.ranks, v.strength, v.reason, v.voter_kind) for v in item) for item in votes} == {
        tuple((who, (2, 1, 0), 2, "why", "person") for who in ("r1", "r2"))
    }
    with pytest.raises(Closed):
        people.queue.mark(1, "r3", [0, 1, 2])


def test_an_item_is_held_for_one_person_until_their_time_is_up(tmp_path, monkeypatch):
    queue = queued(tmp_path, 1)[0].queue
    assert queue.next("r1") == queue.next("r1")
    assert queue.next("r2") is None
    monkeypatch.setattr(queue_module, "LEASE_SECONDS", -1)
    assert queue.next("r1").id == queue.next("r2").id


def test_only_a_vote_that_was_seen_is_replaced_and_skips_count_towards_enough(tmp_path):
    people, requests = queued(tmp_path, 4, enough=0.5)
    queue = people.queue
    first = queue.next("r1")
    queue.mark(first.id, "r1", [0, 1, 2])
    for unseen in (None, [2, 1, 0]):
        with pytest.raises(AlreadyVoted):
            queue.mark(first.id, "r1", unseen)
    mark = queue.revisit(first.id, "r1").mark
    assert mark.ranks == [0, 1, 2]
    queue.mark(first.id, "r1", None, replaces=mark.id)
    with pytest.raises(WaitingForLabels, match="1 of the 2"):
        people.compare(requests)
    second = queue.next("r1")
    for _ in range(2):  # as when an acknowledgement is lost
        queue.mark(second.id, "r1", [0, 0, 0])
    assert sorted(map(len, people.compare(requests))) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("headers", "body", "status"),
    [
        ({}, {}, 200),
        ({"Origin": "http://127.0.0.1"}, {}, 200),
        ({"Origin": "http://elsewhere.invalid"}, {}, 403),
        ({"Origin": "null"}, {}, 403),
        ({"Origin": "https://proxy.invalid", "Sec-Fetch-Site": "same-origin"}, {}, 200),
        ({}, {"rubric_id": 99}, 422),
        ({"Sec-Fetch-Site": "cross-site"}, {}, 403),
        ({"Host": "elsewhere.invalid"}, {}, 403),
        ({"Content-Type": "text/plain"}, {}, 415),
        ({}, {"ranks": [0, 1]}, 422),
        ({}, {"labeller": " "}, 422),
        ({}, {"item": 99}, 409),
        ({}, {"reason": "x" * 70_000}, 413),
    ],
)
def test_only_a_sound_post_from_the_page_itself_is_a_vote(tmp_path, headers, body, status):
    queue = queued(tmp_path)[0].queue
    client = TestClient(create_app(queue), base_url="http://127.0.0.1")
    response = client.post("/api/vote", json={"labeller": "r1", "item": 1, "ranks": [0, 1, 2]} | body, headers=headers)
    assert (response.status_code, len(queue.labelled(BATCH))) == (status, status == 200)


def test_off_loopback_a_token_is_required(tmp_path, monkeypatch):
    monkeypatch.delenv("RLHF_LABEL_TOKEN", raising=False)
    assert (token_for("127.0.0.1"), token_for("::1")) == (None, None)
    token = token_for("0.0.0.0")
    client = TestClient(create_app(queued(tmp_path)[0].queue, token=token))
    posts = [
        client.post("/api/next", json={"labeller": "r"}, headers={"Authorization": f"Bearer {t}"}) for t in (0, token)
    ]
    assert [response.status_code for response in posts] == [401, 200]


def test_twenty_labellers_and_a_kill_9_lose_no_acknowledged_vote(tmp_path):
    people, requests = queued(tmp_path, 100, votes=3)
    acknowledged, halfway = [], threading.Event()

    def label(url, who):
        with httpx.Client(base_url=url, timeout=120) as client:
            state = client.post("api/next", json={"labeller": who}).json()
            while item := state["item"]:
                ballot = {"labeller": who, "item": item["id"], "ranks": longest_first(item["answers"])}
                state = client.post("api/vote", json=ballot).raise_for_status().json()
                acknowledged.append((item["prompt"], who))
                if len(acknowledged) >= 120:
                    halfway.set()

    def stored():
        return [(c.prompt, vote.voter) for c in people.queue.labelled(BATCH).values() for vote in c.votes]

    with label_server(tmp_path) as server, ThreadPoolExecutor(20) as pool:
        work = [pool.submit(label, server.url, f"r{number}") for number in range(20)]
        assert halfway.wait(120)
        server.kill()
    assert all(isinstance(future.exception(), httpx.TransportError) for future in work)
    assert set(acknowledged) <= set(stored())

    with label_server(tmp_path) as server, ThreadPoolExecutor(20) as pool:
        list(pool.map(label, [server.url] * 20, [f"r{number}" for number in range(20)]))
    assert set(acknowledged) <= set(stored())
    assert Counter(prompt for prompt, _ in set(stored())) == {request.prompt: 3 for request in requests}
    assert {vote.ranks for votes in people.compare(requests) for vote in votes} == {(2, 1, 0)}


def test_a_name_is_the_same_in_any_case_or_unicode_form(tmp_path):
    queue = queued(tmp_path, 1, votes=2)[0].queue
    client = TestClient(create_app(queue), base_url="http://127.0.0.1")
    for name in ("Zoë", "ZOE\N{COMBINING DIAERESIS}"):
        client.post("/api/vote", json={"labeller": name, "item": 1, "ranks": [0, 1, 2]})
    assert [vote.voter for one in queue.labelled(BATCH).values() for vote in one.votes] == ["Zoë"]


def test_a_person_whom_the_recipe_excludes_is_replaced_by_another(tmp_path):
    people, requests = queued(tmp_path, 1)
    people.queue.mark(people.queue.next("Ann").id, "Ann", [0, 1, 2])
    with pytest.raises(WaitingForLabels, match="0 of the 1"):
        replace(people, excluded=("ANN",)).compare(requests)
    assert people.queue.next("Ann") is None
    assert people.queue.next("Bo") is not None
    assert [vote.voter for vote in people.compare(requests)[0]] == ["Ann"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_queue_of_an_earlier_format_keeps_its_votes_under_its_rubric(tmp_path, version):
    old = Database(tmp_path / "labels.db", schema.FIRST, version, schema.UPGRADES[: version - 1])
    with old.transaction() as db:
        db.execute("INSERT INTO batches VALUES (1, 'bot', 1, 'collect', 'Be brief.', 1, 1.0, 1)")
        db.execute("""INSERT INTO items VALUES (1, 1, 'key', '"p"', '["a", "b"]', '{}', 1)""")
        db.execute("INSERT INTO marks VALUES (1, 1, 'Ann', '[0, 1]', NULL, NULL, '[1, 0]', 0, 0)")
    queue = LabelQueue(tmp_path / "labels.db")
    (vote,) = queue.labelled(BATCH)["key"].votes
    assert (queue.waiting()[BATCH].done, vote.voter, vote.extra) == (1, "Ann", {"labelling_rubric": "Be brief."})

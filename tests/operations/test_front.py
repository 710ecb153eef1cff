"""`rlhf serve` in front of a real `transformers serve`, with the official client. Each test goes on from the last."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
from transformers import pipeline

from rlhf_core.data.settings import Source
from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.traces.experiments import Experiment
from tests import tiny
from tests.commands import Command
from tests.core.data.logs.test_tools import langfuse_score, write
from tests.flows.test_traces import files_that_hold
from tests.operations.circle import CLIENTS
from tests.operations.front import front
from tests.operations.stack import alive
from tests.servers import eventually, free_ports

KEY = "a-key-of-some-length"
ORIGINAL, CANDIDATE = "tiny/policy:1", "tiny/policy:2"


@pytest.fixture(scope="module")
def rlhf(tmp_path_factory, prefect_url):
    """A workspace in which a candidate that says "good" awaits approval."""
    folder = tmp_path_factory.mktemp("front")
    judge = {"kind": "function", "function": "judge.py:score"}
    gold = {"judge": judge, "prompts": 32, "validation_prompts": 8, "guards": tiny.NO_GUARDS, "best_of": None}
    policy = {"model": "policy", "system": "old song", "serving": {"temperature": 1, "max_new_tokens": 6}}
    recipe = tiny.write_project(folder, collect=None, reward={"judge": judge}, gold=gold, policy=policy, approval=True)
    tiny.save(folder / "policy", tiny.model("llama", initializer_range=0.05), tiny.tokenizer(chat=True))
    rlhf = Command(Workspace(folder / "workspace"), prefect_url)
    assert rlhf("run", recipe, "--json").json["rounds"][0]["outcome"] == "awaiting_approval"
    return rlhf


@pytest.fixture(scope="module")
def trial(rlhf):
    with front(rlhf.workspace.root, "tiny", "--candidate", CANDIDATE, "--share", 0.5) as server:
        yield server


def summaries(rlhf):
    experiment = Experiment.of(rlhf.workspace, Source(source="mlflow:tiny"))
    return {one.trace_id: one for one in experiment.summaries()}


def test_it_refuses_to_start_unsafely_or_with_nothing_to_serve(rlhf):
    assert "RLHF_SERVE_KEY" in rlhf("serve", "tiny", "--host", "0.0.0.0", code=2).err
    assert "no champion" in rlhf("serve", "other", "--port", 0, code=2).err
    assert "no tiny/policy:9" in rlhf("serve", "tiny", "--port", 0, "--candidate", "tiny/policy:9", code=2).err


def test_a_session_keeps_its_version_which_answers_as_its_export_does(rlhf, trial, tmp_path):
    versions = {user: {trial.ask("the film", user=user).model for _ in range(2)} for user in "abcdefghij"}
    assert sorted(map(sorted, {frozenset(found) for found in versions.values()})) == [[ORIGINAL], [CANDIDATE]]
    for _ in range(6):  # a conversation that names no session
        turns = [{"role": "user", "content": "a new play"}]
        first = trial.openai.chat.completions.create(model="any", messages=turns)
        turns += [first.choices[0].message.model_dump(), {"role": "user", "content": "so"}]
        assert trial.openai.chat.completions.create(model="any", messages=turns).model == first.model

    rlhf("export", CANDIDATE, tmp_path / "export")
    user = next(user for user in versions if versions[user] == {CANDIDATE})
    plain = pipeline("text-generation", str(tmp_path / "export"))
    chat = [{"role": "user", "content": "the film"}]
    expected = plain(chat, do_sample=False, max_new_tokens=6)[0]["generated_text"][-1]["content"]
    served = trial.ask("the film", user=user, temperature=0)
    assert served.choices[0].message.content.split() == expected.split()
    # The original gets the recipe's system prompt and limit, which its own folder does not hold.
    usages = [trial.ask("the film", user=user).usage for user in versions]
    assert ({one.prompt_tokens for one in usages}, max(one.completion_tokens for one in usages)) == ({10}, 6)


def test_a_stream_and_its_feedback_are_logged_without_personal_details(rlhf, trial):
    chunks = list(trial.ask("I am bo@mail.test, or kim@mail.test", stream=True, user="kim@mail.test"))
    (reply_id,) = {chunk.id for chunk in chunks}
    trial.rate(reply_id, rating="down", correction="Hi kim@mail.test", comment="Ring +44 20 7946 0958")
    eventually(lambda: reply_id in (found := summaries(rlhf)) and len(found[reply_id].assessments) == 2)
    trace = rlhf.mlflow.get_trace(reply_id)
    (span,) = trace.data.spans
    assert span.inputs["messages"] == [{"role": "user", "content": "I am [EMAIL_1], or [EMAIL_2]"}]
    assert span.outputs["choices"][0]["message"]["content"] == "".join(
        one.choices[0].delta.content or "" for one in chunks
    )
    assert {(one.value, one.rationale) for one in trace.info.assessments} == {
        (False, "Ring [PHONE_1]"),
        ("Hi [EMAIL_2]", None),
    }
    assert trace.info.tags["rlhf.version"] == chunks[0].model
    assert files_that_hold(rlhf.workspace, "@mail.test") == set()


@pytest.mark.parametrize(
    ("route", "body", "headers", "status"),
    [
        ("feedback", {"id": "tr-" + "0" * 32, "rating": 1}, {}, 404),
        ("feedback", {"id": "' OR 1", "rating": 1}, {}, 404),
        ("feedback", {"id": "x", "rating": 4}, {}, 400),
        ("feedback", {"id": "x"}, {}, 400),
        ("chat/completions", {"messages": []}, {}, 400),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, {}, 400),
        ("chat/completions", {"messages": [{"role": "user", "content": "so " * 200}]}, {}, 400),
        ("chat/completions", {"messages": [{"role": "user", "content": "so " * 10**6}]}, {}, 413),
        ("chat/completions", {}, {"Origin": "https://elsewhere.test"}, 403),
        ("chat/completions", {}, {"Host": "elsewhere.test"}, 403),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(trial, route, body, headers, status):
    reply = trial.http.post(route, json=body, headers=headers)
    assert (reply.status_code, bool(reply.json()["error"]["message"])) == (status, True)


def test_a_candidate_that_is_rated_worse_loses_its_traffic_and_cannot_be_approved(rlhf, trial):
    for user in range(40):
        reply = trial.ask("the film", user=f"rater {user}")
        trial.rate(reply.id, rating=reply.model == ORIGINAL)
    eventually(lambda: trial.lineup == (ORIGINAL, None), 60)
    assert {trial.ask("the film", user=user).model for user in "abcdefghij"} == {ORIGINAL}
    trial.stop()

    (test,) = rlhf("live", "tiny", "--json").json["tests"]
    assert (test["verdict"], test["candidate"]["good"], test["champion"]["errors"]) == ("worse", 0, 0)
    run = rlhf.mlflow.get_run(Ledger(rlhf.workspace, "tiny").rounds()[0].run_id)
    assert (run.data.metrics["live/losses"], run.data.metrics["live/good"]) == (test["losses"], 0)
    assert "clearly worse" in run.data.tags["mlflow.note.content"]
    assert "clearly worse" in rlhf("status", "tiny").out
    assert "clearly worse" in rlhf("approve", "tiny", "--by", "Ann", "--reason", "Fine", code=2).err
    rlhf("reject", "tiny", "--by", "Ann", "--reason", "Users dislike it")


def test_another_servers_log_is_tested_too(rlhf, tmp_path):
    def generation(number):
        ids = {"id": f"o{number}", "trace_id": f"t{number}", "parent_observation_id": None, "type": "GENERATION"}
        return ids | {
            "model": ("old", "new")[number % 2],
            "input": "Hi",
            "output": "Hello",
            "start_time": 1000 + number,
        }

    rows = [row for number in range(40) for row in (generation(number), langfuse_score(number, number % 2))]
    found = rlhf("live", "tiny", "--source", write(tmp_path / "log.jsonl", rows), "--champion", "old", "--json").json
    assert [(one["version"], one["good"], one["characters"]) for one in found["versions"]] == [
        ("old", 0, 5),
        ("new", 1, 5),
    ]
    assert [(test["verdict"], test["wins"]) for test in found["tests"]] == [("better", 19)]


def test_no_request_is_dropped_by_a_promotion_and_no_feedback_is_lost_or_doubled_by_a_kill(rlhf):
    (port,) = free_ports(1)
    acknowledged, versions, failures = {}, set(), []
    killed, done = threading.Event(), threading.Event()

    def client(server, number):
        for turn in itertools.count():
            if done.is_set():
                return
            try:
                if turn % 2:
                    *_, reply = server.ask("the film", stream=True, user=f"{number}")
                else:
                    reply = server.ask("the film", user=f"{number}")
                versions.add(reply.model)
                for _ in range(2):  # as a client does that is not sure of the first
                    eventually(lambda: is_acknowledged(server, reply.id, turn % 3 == 0))  # noqa: B023
                    acknowledged[reply.id] = turn % 3 == 0
                time.sleep(1)
            except (openai.APIError, httpx.HTTPError) as error:
                if not killed.is_set():
                    failures.append(error)
                time.sleep(0.5)

    def is_acknowledged(server, reply_id, rating):
        try:
            server.rate(reply_id, rating=rating)
        except httpx.TransportError:
            return False
        except httpx.HTTPStatusError as error:
            failures.append(error)  # a reply that has arrived can be rated, also after a kill
        return True

    with ThreadPoolExecutor(CLIENTS) as clients:
        try:
            with front(rlhf.workspace.root, "tiny", port=port, key=KEY) as first:
                assert httpx.get(f"{first.url}/models").status_code == 401
                work = [clients.submit(client, first, number) for number in range(CLIENTS)]
                eventually(lambda: len(acknowledged) > CLIENTS)
                rlhf("promote", CANDIDATE, "--by", "Ann", "--reason", "To try it")
                eventually(lambda: CANDIDATE in versions)
                servers = psutil.Process(first.process.pid).children(recursive=True)
                count = len(acknowledged)
                eventually(lambda: len(acknowledged) > count + 2 * CLIENTS)
                killed.set()
                first.process.kill()
                eventually(lambda: not any(map(alive, servers)), 30)
            with front(rlhf.workspace.root, "tiny", port=port, key=KEY) as second:
                count = len(acknowledged)
                eventually(lambda: len(acknowledged) > count + CLIENTS)
                done.set()
                [one.result() for one in work]
                second.stop()
        finally:
            done.set()
    assert (failures, versions) == ([], {ORIGINAL, CANDIDATE})
    stored = summaries(rlhf)
    assert {key: [one.value for one in stored[key].assessments] for key in acknowledged} == {
        key: [value] for key, value in acknowledged.items()
    }

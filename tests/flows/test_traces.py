"""An application's traces in a real MLflow: reading them week after week, a round on them, and erasing a user."""

import gzip
import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import mlflow
import pyarrow.parquet as pq
import pytest
from mlflow.entities import AssessmentSource
from mlflow.tracing.client import TracingClient

from rlhf_core import read_preferences
from rlhf_core.data.privacy.redaction import pseudonym
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.traces import experiments
from rlhf_pipeline.artifacts.traces.outbox import RATING, LoggedFeedback, LoggedReply, Outbox
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from tests import tiny
from tests.commands import Command
from tests.core.judges.scripted import scripted_server

PERSON = AssessmentSource("HUMAN", "kim@mail.test")


@contextmanager
def application(uri, experiment):
    """MLflow's own functions, as an application calls them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
            patch.setenv(name, "")
            patch.delenv(name)
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment(experiment)
        try:
            yield
        finally:
            mlflow.set_tracking_uri(None)
            mlflow.tracking.fluent._active_experiment_id = None
            mlflow.tracing.reset()


def answer(question, reply):
    with mlflow.start_span("answer") as request:
        request.set_inputs({"question": question})
        mlflow.update_current_trace(metadata={"mlflow.trace.session": "s1", "mlflow.trace.user": "kim@mail.test"})
        with mlflow.start_span("model", "CHAT_MODEL") as call:
            turns = [{"role": "system", "content": "Be kind."}, {"role": "user", "content": question}]
            call.set_inputs({"model": "v1", "messages": turns})
            call.set_outputs({"choices": [{"message": {"role": "assistant", "content": reply}}]})
        request.set_outputs(reply)
    mlflow.flush_trace_async_logging()
    return request.trace_id


@pytest.fixture(scope="module")
def own(tmp_path_factory, prefect_url):
    """A workspace of its own, since erasing goes through all of one."""
    return Command(Workspace(tmp_path_factory.mktemp("traces") / "workspace"), prefect_url)


def test_each_reading_takes_only_what_is_new_and_late_or_overridden_feedback(rlhf, own, monkeypatch, tmp_path):
    rlhf.mlflow.create_experiment("app", artifact_location=(tmp_path / "app").as_uri())
    uri = rlhf.workspace.database_uri  # the application's server, which is not the workspace's
    fetched = []
    fetch = TracingClient.batch_get_traces
    monkeypatch.setattr(TracingClient, "batch_get_traces", lambda self, ids: fetched.extend(ids) or fetch(self, ids))
    monkeypatch.setattr(experiments, "PAGE", 2)

    def imported():
        fetched.clear()
        ref = own("data", "import", "mlflow:app", "--tracking-uri", uri, "--name", "app", "--json").json["ref"]
        return ref, {one.texts: one.share_good for one in load_comparisons(own.registry, ref)}

    with application(uri, "app"):
        ids = [answer(f"Question {number} from kim@mail.test", f"Reply {number}") for number in range(5)]
        mlflow.log_feedback(trace_id=ids[4], name="safe", value=True, source=AssessmentSource("LLM_JUDGE", "judge"))
    assert "Models or code gave: safe (1)" in own("data", "check", "mlflow:app", "--tracking-uri", uri, code=2).err
    assert "no MLflow experiment 'ap'" in own("data", "check", "mlflow:ap", "--tracking-uri", uri, code=2).err
    assert not own.workspace.root.exists()

    with application(uri, "app"):
        thumbs = [mlflow.log_feedback(trace_id=one, name="thumb", value=True, source=PERSON) for one in ids[:3]]
    first, votes = imported()
    assert (votes, fetched) == ({(f"Reply {number}",): 1 for number in range(3)}, ids[:3])
    assert (imported()[0], fetched) == (first, [])

    with application(uri, "app"):
        lead = AssessmentSource("HUMAN", "lead")
        mlflow.override_feedback(trace_id=ids[0], assessment_id=thumbs[0].assessment_id, value=False, source=lead)
        mlflow.delete_assessment(ids[1], thumbs[1].assessment_id)
        mlflow.log_expectation(trace_id=ids[3], name="expected_response", value="Better 3", source=lead)
        mlflow.log_expectation(trace_id=ids[3], name="expected_facts", value=["a fact"], source=lead)
        table = mlflow.search_traces()
        rlhf.mlflow.delete_traces(mlflow.get_experiment_by_name("app").experiment_id, trace_ids=[ids[2]])
    ref, votes = imported()
    assert (votes, fetched) == ({("Reply 0",): 0, ("Reply 2",): 1, ("Better 3", "Reply 3"): None}, [ids[0], ids[3]])
    assert {one.texts: one.share_good for one in read_preferences(table)} == votes
    rating = load_comparisons(own.registry, ref)[-1]
    assert [message.content for message in rating.prompt] == ["Be kind.", "Question 0 from [EMAIL_1]"]
    assert (rating.responses[0].model, rating.extra["trace_session"]) == ("v1", "s1")


def log(outbox, number, prompt, user, good):
    trace_id, now = f"tr-{number:032x}", time.time_ns()
    request = {"messages": [{"role": "user", "content": prompt}]}
    reply = {"role": "assistant", "content": f"{'so ' * (number % 4 // 2)}{'good' if good else 'bad'}"}
    response = {"choices": [{"message": reply}]}
    outbox.add(LoggedReply(trace_id, request, response, None, f"{user} {number}", user, {}, now, now))
    outbox.add(LoggedFeedback(trace_id, RATING, good, None, None))
    return trace_id


def test_a_delivery_that_is_repeated_after_a_kill_doubles_nothing(own):
    outbox = Outbox(own.workspace, "twice")
    trace_id = log(outbox, 9000, "the film", "bo", True)
    outbox.add(LoggedFeedback(trace_id, RATING, False, None, "on second thoughts"))
    path = own.workspace.outbox("twice")
    waiting = path.read_bytes()
    assert (outbox.deliver(), outbox.deliver()) == (3, 0)
    path.write_bytes(waiting)
    assert outbox.deliver() == 3
    (trace,) = own.mlflow.search_traces(locations=[own.mlflow.get_experiment_by_name("twice").experiment_id])
    assert [(one.value, one.rationale) for one in trace.info.assessments if one.valid] == [
        (False, "on second thoughts")
    ]
    assert (len(trace.data.spans), outbox.knows(trace_id), outbox.knows(f"tr-{9001:032x}")) == (1, True, False)


def files_that_hold(workspace, text):
    """Another process reads the files, since closing a database's file here would drop this one's locks on it."""
    plain = subprocess.run(["grep", "-rlF", text, workspace.root], capture_output=True, text=True).stdout.splitlines()
    packed = {path: str(pq.read_table(path).to_pylist()) for path in workspace.root.rglob("*.parquet")}
    packed |= {path: gzip.decompress(path.read_bytes()).decode() for path in workspace.root.rglob("*.jsonl.gz")}
    return {Path(path).name for path in plain} | {path.name for path in packed if text in packed[path]}


@pytest.mark.long
def test_a_round_on_a_log_sends_no_address_anywhere_and_a_user_can_be_erased(rlhf, own, tmp_path):
    outbox = Outbox(rlhf.workspace, "shop")  # another server, which logs text as it comes
    words = tiny.prompts(240)
    for number, prompt in enumerate(words):
        is_kims = number % 24 == 0
        text = f"zebra{number} {prompt} kim@mail.test" if is_kims else f"{prompt} u{number}@mail.test"
        log(outbox, number, text, "kim@mail.test" if is_kims else f"u{number}@mail.test", number % 5 < 3)
    outbox.deliver()
    log(Outbox(own.workspace, "served"), 9002, "zebra of the front", pseudonym("kim@mail.test"), True)

    source = {"source": "mlflow:shop", "tracking_uri": rlhf.workspace.database_uri}
    with scripted_server() as judge:
        gold = {"judge": {"kind": "llm", "model": "hosted", "base_url": judge.url}, "best_of": None}
        gold |= {"prompts": 72, "max_prompts": 72, "validation_prompts": 8, "guards": tiny.NO_GUARDS}
        sections = {"prompts": source, "preferences": {"sources": [source]}, "reward": tiny.UNHARDENED, "gold": gold}
        recipe = tiny.write_project(tmp_path, name="shop", collect=None, **sections)
        assert own("plan", recipe, "--json").json["comparisons"] == 240
        (played,) = own("run", recipe, "--json").json["rounds"]
        assert "no new data" in own("run", recipe, "--more", "1").err
        sent = json.dumps(judge.seen)
        assert ("[EMAIL_1]" in sent, "mail.test" in sent, files_that_hold(own.workspace, "@mail.test")) == (
            True,
            False,
            set(),
        )

        before = files_that_hold(own.workspace, "zebra")
        assert before >= {"traces.jsonl.gz", "comparisons.parquet", "prompts.parquet", "test.json"}
        assert any(name.startswith("step-") for name in before)
        listed = own("data", "erase", "Kim@mail.test", "--json").json
        assert {played["reward"], played["policy"]} == set(listed["models"])
        assert (listed["versions"][played["preferences"]], listed["traces"]) == (10, 1)
        assert files_that_hold(own.workspace, "zebra") >= before - {"served.db"}

        own("data", "erase", "kim@mail.test", "--yes")
        assert files_that_hold(own.workspace, "zebra") == set()
        assert len(load_comparisons(own.registry, played["preferences"])) == 230

        # The source still has her traces, and gains another user's.
        log(outbox, 500, "old song is new", "bo", True)
        outbox.deliver()
        _, second = own("run", recipe, "--more", "1", "--json").json["rounds"]
    assert len(load_comparisons(own.registry, second["preferences"])) == 231
    assert files_that_hold(own.workspace, "zebra") == set()

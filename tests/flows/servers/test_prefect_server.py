"""The embedded Prefect server, as its UI meets it: through a client that sends each request once."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.testclient import TestClient

from rlhf_pipeline.flows.servers.busy_database import RetryWhenBusy
from tests.servers import eventually


def test_a_run_that_is_submitted_during_another_write_is_created_once(prefect_url, prefect_workspace):
    log = prefect_workspace.prefect_home / "server.log"
    with (
        httpx.Client(base_url=prefect_url, timeout=60) as api,
        closing(sqlite3.connect(prefect_workspace.prefect_home / "prefect.db", timeout=60)) as other_writer,
        ThreadPoolExecutor() as pool,
    ):
        token = api.get("csrf-token", params={"client": "the-page"}).json()["token"]
        api.headers.update({"Prefect-Csrf-Client": "the-page", "Prefect-Csrf-Token": token})
        flow = api.post("flows/", json={"name": "submitted"}).json()
        deployment = api.post("deployments/", json={"name": "by-form", "flow_id": flow["id"]}).json()
        form = {"parameters": {"steps": 2}, "enforce_parameter_schema": False}

        other_writer.execute("BEGIN IMMEDIATE")
        submitted = pool.submit(api.post, f"deployments/{deployment['id']}/create_flow_run", json=form)
        eventually(lambda: submitted.done() or "create_flow_run again" in log.read_text(), 60)
        other_writer.rollback()

        assert submitted.result().status_code == 201
        runs = api.post("flow_runs/filter", json={"deployments": {"id": {"any_": [deployment["id"]]}}}).json()
        assert [run["parameters"] for run in runs] == [{"steps": 2}]


def test_another_page_in_the_browser_can_neither_write_nor_get_a_token(prefect_url):
    with httpx.Client(base_url=prefect_url) as api:
        assert api.post("flows/", json={"name": "forged"}).status_code == 403
        other_port = {"Origin": "http://127.0.0.1:1"}
        assert api.get("csrf-token", params={"client": "other"}, headers=other_port).status_code == 403


def server_that_answers(statuses, bodies, seconds):
    """A client of a server that gives these answers in turn, and notes each request's body in `bodies`."""
    app = FastAPI()

    @app.post("/")
    async def answer(request: Request):
        bodies.append(await request.body())
        return Response("the reason", statuses[len(bodies) - 1])

    return TestClient(RetryWhenBusy(app, seconds))


@pytest.mark.parametrize(
    ("statuses", "seconds"), [([503, 503, 201], 60), ([503], 0), ([500], 60), ([409], 60), ([201], 60)]
)
def test_only_a_refused_request_is_repeated_and_only_until_the_deadline(statuses, seconds):
    bodies = []
    response = server_that_answers(statuses, bodies, seconds).post("/", content=b"the form")
    assert (response.status_code, response.text) == (statuses[-1], "the reason")
    assert bodies == [b"the form"] * len(statuses)


def test_any_other_error_reaches_the_server():
    with pytest.raises(IndexError):
        server_that_answers([], [], 60).post("/")

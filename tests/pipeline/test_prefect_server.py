"""The embedded Prefect server, as its UI meets it: through a client that sends each request once."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from fastapi import FastAPI, Request, Response
from fastapi.testclient import TestClient

from rlhf_pipeline.flows.busy_database import RetryWhenBusy


def test_a_run_that_is_submitted_during_another_write_is_created_once(prefect_url, prefect_workspace):
    with (
        httpx.Client(base_url=prefect_url, timeout=60) as api,
        closing(sqlite3.connect(prefect_workspace.prefect_home / "prefect.db", timeout=60)) as other_writer,
        ThreadPoolExecutor() as pool,
    ):
        flow = api.post("flows/", json={"name": "submitted"}).json()
        deployment = api.post("deployments/", json={"name": "by-form", "flow_id": flow["id"]}).json()
        form = {"parameters": {"steps": 2}, "enforce_parameter_schema": False}

        other_writer.execute("BEGIN IMMEDIATE")
        submitted = pool.submit(api.post, f"deployments/{deployment['id']}/create_flow_run", json=form)
        time.sleep(1)
        other_writer.rollback()

        assert submitted.result().status_code == 201
        runs = api.post("flow_runs/filter", json={"deployments": {"id": {"any_": [deployment["id"]]}}}).json()
        assert [run["parameters"] for run in runs] == [{"steps": 2}]


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (500, 1), (409, 1), (201, 1)])
def test_only_a_refused_request_is_repeated_and_not_for_ever(status, tries):
    app = FastAPI()
    bodies = []

    @app.post("/")
    async def answer(request: Request):
        bodies.append(await request.body())
        return Response("the reason", status)

    response = TestClient(RetryWhenBusy(app, pauses=[0, 0])).post("/", content=b"the form")
    assert (response.status_code, response.text) == (status, "the reason")
    assert bodies == [b"the form"] * tries

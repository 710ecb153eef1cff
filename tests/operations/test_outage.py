import json
import os
import time
from functools import partial

import pytest

from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import tiny
from tests.operations.kills import RLHF
from tests.servers import eventually, free_ports, running, serving


@pytest.mark.long
def test_a_tracking_server_that_is_killed_for_a_minute_misses_nothing(tmp_path, monkeypatch):
    recipe = tiny.write_project(tmp_path, optimize={"steps": 24, "max_new_tokens": 6, "checkpoint_every": 2})
    command = "mlflow", "server", "--workers", "1", "--backend-store-uri", "sqlite:///served.db"
    server = partial(
        serving, tmp_path, *command, port=(port := free_ports(1)[0]), MLFLOW_SERVER_ENABLE_JOB_EXECUTION="0"
    )
    environment, log = os.environ | {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}"}, tmp_path / "run.log"
    run = [RLHF, "run", recipe, "--set", "gold.patience=99", "--workspace", tmp_path / "first"]
    with running(log, run, env=environment) as process:
        with server():
            eventually(lambda: "Step 4:" in log.read_text() or process.poll() is not None)
        time.sleep(60)
        with server() as url:
            assert process.wait(300) == 0, log.read_text()
            monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
            other = Workspace(tmp_path / "second")
            _, policy = Registry(other).versions("tiny", "policy")
            history = connect(other).get_metric_history(policy.origin.run_id, "policy/kl")
            assert sorted(metric.step for metric in history) == list(range(1, 25))
            assert {run.info.status for run in runs_of(other, "tiny")} == {"FINISHED"}
            assert json.loads((Registry(other).fetch(policy) / "config.json").read_text())["model_type"] == "gpt2"
    assert "Waiting for up to 600" in log.read_text() and not (tmp_path / "first/mlflow.db").exists()

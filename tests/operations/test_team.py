"""deploy/ for real, without containers: PostgreSQL, an S3 server, both servers with passwords, and two workers."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from base64 import b64encode
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import ROOT, tiny
from tests.browser import chromium
from tests.operations.kills import RLHF
from tests.operations.pages import VIEW, check_champions_pages, visit
from tests.servers import eventually, free_ports, running, serving

DEPLOY = ROOT / "deploy"
# Gold is asked before training and every four steps. On the first worker it hangs at step 8.
STALLING_JUDGE = f"""{tiny.JUDGE}
import os, pathlib, time
def gold(prompts, responses):
    if "STALL" in os.environ and list(pathlib.Path(os.environ["RLHF_WORKSPACE"]).glob("work/*/*/*/step-*6")):
        pathlib.Path(os.environ["STALL"]).touch()
        time.sleep(3600)
    return score(prompts, responses)
"""


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    return found or pytest.skip(f"{name} is not installed")


def postgres(stack, folder, password):
    programs = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve().parent
    home, (port,) = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_ports(1)
    (home / "password").write_text(password)
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    if user:
        shutil.chown(home, user)
    options = ["-D", home / "data", "-U", "rlhf", "--auth=scram-sha-256", f"--pwfile={home}/password", "--no-sync"]
    subprocess.run([programs / "initdb", *options], user=user, cwd=home, check=True, capture_output=True)
    command = [programs / "postgres", "-D", home / "data", "-h", "127.0.0.1", "-p", str(port), "-k", home]
    stack.enter_context(running(folder / "postgres.log", command, user=user, cwd=home))
    address = f"rlhf:{password}@127.0.0.1:{port}"
    create = [programs / "psql", f"postgresql://{address}/postgres", "-f", DEPLOY / "databases.sql"]
    eventually(lambda: subprocess.run(create, capture_output=True).returncode == 0)
    return address


def s3(stack, folder, keys):
    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = free_ports(len(names))
    (folder / "s3").mkdir()
    command = [program("weed"), "server", "-s3", f"-dir={folder}/s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=20"]
    command += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    stack.enter_context(running(folder / "s3.log", command, cwd=folder, env=os.environ | keys))
    return f"http://127.0.0.1:{ports[0]}"


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """The environment that a worker needs: two addresses and their passwords."""
    folder, password = tmp_path_factory.mktemp("team"), secrets.token_hex(16)
    keys = {"AWS_ACCESS_KEY_ID": "rlhf", "AWS_SECRET_ACCESS_KEY": password, "AWS_DEFAULT_REGION": "us-east-1"}
    keys["AWS_EC2_METADATA_DISABLED"] = "true"
    with ExitStack() as stack:
        store, database = s3(stack, folder, keys), postgres(stack, folder, password)
        settings = {"PREFECT_API_DATABASE_CONNECTION_URL": f"postgresql+asyncpg://{database}/prefect"}
        settings |= {"PREFECT_SERVER_API_AUTH_STRING": f"admin:{password}", "PREFECT_UI_API_URL": "/api"}
        prefect = stack.enter_context(serving(folder, "prefect", "server", "start", health="api/health", **settings))
        settings = {"POSTGRES_URL": f"postgresql+psycopg2://{database}", "MLFLOW_S3_ENDPOINT_URL": store}
        settings |= dict.fromkeys(["MLFLOW_AUTH_ADMIN_PASSWORD", "MLFLOW_FLASK_SERVER_SECRET_KEY"], password)
        mlflow = stack.enter_context(serving(folder, DEPLOY / "mlflow-server.sh", "--workers", "1", **settings | keys))
        environment = {"PREFECT_API_URL": f"{prefect}/api", "PREFECT_API_AUTH_STRING": f"admin:{password}"}
        environment |= {"MLFLOW_TRACKING_URI": mlflow, "MLFLOW_TRACKING_USERNAME": "admin"}
        environment |= {"MLFLOW_TRACKING_PASSWORD": password}
        done = subprocess.run([sys.executable, DEPLOY / "register.py"], env=os.environ | environment, text=True)
        assert done.returncode == 0
        assert httpx.get(store).status_code == 403
        yield environment


@pytest.fixture
def prefect(team):
    with SyncPrefectClient(team["PREFECT_API_URL"], auth_string=team["PREFECT_API_AUTH_STRING"]) as client:
        yield client


def worker(folder, pool, environment):
    folders = {"RLHF_PROJECT": folder, "RLHF_WORKSPACE": folder / "workspace", "PREFECT_HOME": folder / "prefect"}
    environment = os.environ | environment | folders | {"PREFECT_WORKER_QUERY_SECONDS": "1"}
    command = [RLHF.with_name("prefect"), "worker", "start", "--pool", pool, "--no-create-pool-if-not-found"]
    return running(
        folder / "worker.log", command, cwd=folder, env={key: str(value) for key, value in environment.items()}
    )


def test_both_servers_want_a_password(team):
    assert httpx.post(f"{team['PREFECT_API_URL']}/flows/filter").status_code == 401
    assert httpx.get(f"{team['MLFLOW_TRACKING_URI']}/api/2.0/mlflow/registered-models/search").status_code == 401


def test_stages_run_on_two_workers_and_one_resumes_the_others_training(team, prefect, tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    gold = {"judge": {"kind": "function", "function": "judge.py:gold"}, "every": 4, "prompts": 64}
    gold |= {"guards": tiny.NO_GUARDS, "allow_longer": True, "best_of": None}
    tiny.write_project(first, gold=gold, approval=True)
    (first / "judge.py").write_text(STALLING_JUDGE)
    shutil.copytree(first, second)
    command = [RLHF, "run", second / "recipe.yaml", "--json", "--workspace"]

    def start(deployment):
        return prefect.create_flow_run_from_deployment(prefect.read_deployment_by_name(deployment).id)

    def finish(deployment):
        run = start(deployment)
        eventually(lambda: prefect.read_flow_run(run.id).state.is_final(), 400)
        state = prefect.read_flow_run(run.id).state
        assert state.is_completed(), state.message

    with worker(first, "rlhf-cpu", team | {"STALL": tmp_path / "stalled"}) as cpu, worker(second, "rlhf-gpu", team):
        finish("rlhf-collect/cpu")
        finish("rlhf-train-reward/gpu")
        lost = start("rlhf-round/cpu")
        eventually((tmp_path / "stalled").exists, 400)
        rival = subprocess.run([*command, tmp_path / "third"], env=os.environ | team, capture_output=True, text=True)
        assert (rival.returncode, "on another worker" in rival.stderr) == (1, True), rival.stderr
        parent = psutil.Process(cpu.pid)
        for process in [parent, *parent.children(recursive=True)]:
            process.kill()  # the machine is pre-empted
        finish("rlhf-round/gpu")

    assert "Resuming after step 6" in (second / "worker.log").read_text()
    assert prefect.read_flow_run(lost.id).state.is_crashed()
    alone = json.loads(subprocess.run([*command, tmp_path / "alone"], capture_output=True, check=True).stdout)
    expected = Registry(Workspace(tmp_path / "alone")).get(alone["rounds"][0]["policy"]).files.sha256
    for name, value in team.items():
        monkeypatch.setenv(name, value)
    observer = Workspace(tmp_path / "observer")
    (entry,), registry = Ledger(observer, "tiny").finished(), Registry(observer)
    assert (entry.reward, entry.policy, registry.get(entry.policy).files.sha256) == (
        "tiny/reward:1",
        "tiny/policy:2",
        expected,
    )
    assert {(run.info.status, run.data.tags.get("rlhf.resume", "")) for run in runs_of(observer, "tiny")} == {
        ("FINISHED", "")
    }


def test_the_teams_pages_show_what_a_local_stacks_do(team, prefect, tmp_path, monkeypatch):
    """It goes on from the round of the test above, which was held for approval."""
    for name, value in team.items():
        monkeypatch.setenv(name, value)
    site, mlflow = team["PREFECT_API_URL"].removesuffix("/api"), team["MLFLOW_TRACKING_URI"]
    review = prefect.read_deployment_by_name("rlhf-review/cpu")
    with chromium() as browser, worker(tmp_path, "rlhf-cpu", team):
        visit(browser, f"{site}/v2/runs", "Login")
        browser.find_element(By.CSS_SELECTOR, "input[type=password]").send_keys(
            team["PREFECT_API_AUTH_STRING"], Keys.ENTER
        )
        visit(browser, None, "tiny round 1", "AwaitingApproval", "Crashed")
        visit(
            browser,
            f"{site}/v2/deployments/deployment/{review.id}/run",
            "tiny/policy:2 is of round 1",
            f"Its report: {mlflow}",
        )
        decision = {"decision": "approve", "by": "A reviewer", "reason": "It reads well."}
        run = prefect.create_flow_run_from_deployment(review.id, parameters=decision)
        eventually(lambda: prefect.read_flow_run(run.id).state.is_final())
        assert "AwaitingApproval" not in visit(browser, f"{site}/v2/runs", "Promoted", "Approved")

        login = {name: team[name] for name in ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")}
        header = {"Authorization": f"Basic {b64encode(':'.join(login.values()).encode()).decode()}"}
        browser.execute_cdp_cmd("Network.enable", {})
        browser.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": header})
        visit(browser, f"{mlflow}/#/experiments/1/runs{VIEW}", "Promoted: tiny round 1")
        champion = Registry(Workspace(tmp_path / "observer")).get("tiny/policy@champion")
        check_champions_pages(browser, mlflow, champion, tmp_path, login)


def test_prefect_accepts_the_kubernetes_template(prefect):
    template = json.loads((DEPLOY / "kubernetes-job.json").read_text())
    pool = prefect.create_work_pool(WorkPoolCreate(name="kubernetes", type="kubernetes", base_job_template=template))
    assert pool.base_job_template == template


def test_compose_is_valid_and_has_no_default_password(tmp_path):
    names = ["POSTGRES_PASSWORD", "S3_PASSWORD", "PREFECT_PASSWORD", "MLFLOW_PASSWORD", "MLFLOW_SECRET"]
    command = [program("docker-compose"), "--env-file", os.devnull, "--profile", "gpu", "config", "--format", "json"]

    def config(given):
        environment = {"PROJECT": str(tmp_path), "HOME": str(tmp_path)} | dict.fromkeys(given, "x")
        return subprocess.run(command, cwd=DEPLOY, env=environment, capture_output=True, text=True)

    services = json.loads(config(names).stdout)["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert services["gpu-worker"]["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    for name in names:
        assert name in config(set(names) - {name}).stderr


def test_the_image_has_the_c_compiler_that_torch_needs_on_a_gpu():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", " ")
    (installing,) = (line for line in dockerfile.splitlines() if "apt-get install" in line)
    assert {"gcc", "libc6-dev"} <= set(installing.split())

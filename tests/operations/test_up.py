"""`rlhf up`, used as people use it. With RLHF_SCREENSHOTS set to a folder, it takes the documentation's pictures."""

import json
import re
import socket
import subprocess
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import httpx
import pytest
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.schedules import CronSchedule
from prefect.states import Cancelling, Scheduled

from rlhf_pipeline.artifacts.ledger.rounds import Ledger
from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.versions.registry import Registry
from tests import tiny
from tests.browser import chromium
from tests.operations.kills import RLHF
from tests.operations.pages import check_champions_pages, visit
from tests.operations.stack import serving, submit_form, wait_until_completed
from tests.servers import eventually

FUNCTION = {"kind": "function", "function": "judge.py:score"}
QUICK = {"steps": 2, "batch_size": 8, "max_new_tokens": 4}
LEAP_DAYS = "0 3 29 2 *"  # a schedule that does not fire during a test
# One step at each call, and in the page: its table is redrawn at any moment, which would leave a found element stale.
NAMES_OF_CURVES = """
const lines = document.querySelector(".js-plotly-plot")?.data ?? [];
return lines.filter((line) => new Set(line.x).size > 1).map((line) => line.name);
"""
COLOURS_IN_ROWS = 'return [...document.querySelectorAll(".ag-row *")].map(one => getComputedStyle(one).backgroundColor)'
TICK_ALL_AND_COMPARE = """
const boxes = [...document.querySelectorAll(".ag-row input[type=checkbox]")];
const buttons = [...document.querySelectorAll("button")];
const compare = buttons.find(button => button.textContent === "Compare" && !button.disabled);
(boxes.find(box => box.offsetParent && !box.checked) ?? compare)?.click();
return location.hash.includes("compare-runs");
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


def test_a_form_starts_two_rounds_that_mlflow_compares_and_cancel_stops_another(folder):
    recipe = tiny.write_project(folder / "tiny", rounds=2)
    endless = {"steps": 100_000, "max_new_tokens": 4, "checkpoint_every": 5, "kl_budget": None}
    long = tiny.write_project(folder / "long", name="long", collect=None, reward={"judge": FUNCTION}, optimize=endless)
    subprocess.run([RLHF, "collect", recipe, "--workspace", folder / "workspace"], check=True, capture_output=True)
    options = ["--set", "optimize.steps=5", "--prefect-port", "0", "--mlflow-port", "0"]  # the form's steps prevail
    with serving(folder, recipe, long, "demo", *options) as stack:
        assert sum(member.memory_info().rss for member in stack.family()) < 1e9
        assert [run.state.is_completed() for run in stack.prefect.read_flow_runs()] == [True]  # the command's
        # The next test looks for this schedule after a restart.
        added = [(CronSchedule(cron=LEAP_DAYS), True)]
        scheduled = stack.deployment("rlhf-round/tiny")
        stack.prefect.create_deployment_schedules(scheduled.id, added)
        saved = scheduled.parameters | {"overrides": ["gold.patience=7", "seed=11"]}
        stack.prefect.update_deployment(scheduled.id, DeploymentUpdate(parameters=saved))
        later = Scheduled(scheduled_time=datetime.now(UTC) + timedelta(days=1))
        stack.prefect.create_flow_run_from_deployment(scheduled.id, state=later, tags=["auto-scheduled"], name="queued")
        through_the_browser(stack)
        cancel(stack)
        api = str(stack.prefect.api_url)
        assert httpx.post(f"{api}flows/", json={"name": "from another site"}).status_code == 403
        search = stack.link("MLflow").partition("/#")[0].rstrip("/") + "/api/2.0/mlflow/registered-models/search"
        assert httpx.get(search).status_code == 200
        assert httpx.get(search, headers={"Origin": "http://localhost:1"}).status_code == 403


def through_the_browser(stack):
    with chromium() as browser:
        browser.set_window_size(1280, 1100)
        visit(browser, stack.link("Run 'demo'"), "Further rounds", "Start from", "Rollouts in a round", picture="form")
        run = submit_form(browser, stack, steps=6)
        wait_until_completed(stack, run)
        site = stack.link("Prefect").removesuffix("/deployments")
        visit(browser, f"{site}/runs/flow-run/{run.id}", "tiny round 1 (promoted), round 2", "Promoted")

        rounds = Ledger(stack.workspace, "tiny").finished()
        first = connect(stack.workspace).get_run(rounds[0].run_id)
        assert first.data.params["optimize.steps"] == "6"
        back = re.search(r"\((http\S+)\)", first.data.tags["mlflow.note.content"])[1]
        visit(browser, f"{back}?tab=Logs", "Round 1", "to train on", picture="flow-run")
        # Newest first: the command that collected left a link too, from before the ports were chosen.
        shown = [
            artifact.data
            for artifact in sorted(stack.prefect.read_artifacts(), key=lambda artifact: artifact.created, reverse=True)
        ]
        assert any("The champion is **tiny/policy:3**" in str(data) for data in shown)
        forth = next(re.search(r"\((http\S+)\)", data)[1] for data in map(str, shown) if "[Round 1, in MLflow]" in data)
        visit(browser, forth, "tiny round 1", "Open the flow run in Prefect")

        visit(browser, f"{forth.partition('/runs/')[0]}/runs?workflowType=machine_learning", "tiny round 2")
        colours = [connect(stack.workspace).get_run(entry.run_id).data.tags["mlflow.runColor"] for entry in rounds]
        shown_as = {"rgb({}, {}, {})".format(*bytes.fromhex(colour[1:])) for colour in colours}
        eventually(lambda: len(shown_as & set(browser.execute_script(COLOURS_IN_ROWS))) == 2, 30)
        eventually(lambda: browser.execute_script(TICK_ALL_AND_COMPARE))
        visit(browser, None, "Comparing 2 Runs", "tiny round 1", "tiny round 2", "gold/win_rate", picture="compare")

        names = {"Promoted: tiny round 1", "Promoted: tiny round 2"}
        run_ids = [entry.run_id for entry in rounds]
        for metric in ("policy/kl", "policy/length", "gold/score"):
            query = {"runs": run_ids, "metric": metric, "experiments": [first.info.experiment_id]}
            query = {key: json.dumps(value) for key, value in (query | {"plot_metric_keys": [metric]}).items()}
            visit(browser, f"{forth.partition('/#/')[0]}/#/metric?{urlencode(query)}", metric, "tiny round 2")
            eventually(lambda: set(browser.execute_script(NAMES_OF_CURVES)) == names, 30)

        champion = Registry(stack.workspace).get("tiny/policy@champion")
        check_champions_pages(browser, forth.partition("/#/")[0], champion, stack.workspace.root.parent, {})


def cancel(stack):
    before = set(stack.family())  # the last run's process may still be ending
    run = stack.prefect.create_flow_run_from_deployment(stack.deployment("rlhf/long").id, parameters={"overrides": []})
    eventually(lambda: any(a.type == "progress" and "/100000" in a.description for a in stack.prefect.read_artifacts()))
    eventually(lambda: list(stack.workspace.work("long").glob("optimize/*/step-*")))
    stack.prefect.set_flow_run_state(run.id, Cancelling())
    eventually(lambda: {run.info.status for run in runs_of(stack.workspace, "long")} == {"FINISHED", "KILLED"}, 25)
    eventually(lambda: set(stack.family()) <= before and stack.prefect.read_flow_run(run.id).state.is_cancelled())
    assert not [run.name for run in stack.prefect.read_flow_runs() if run.state.is_running()]
    assert list(stack.workspace.work("long").glob("optimize/*/step-*/state/*.safetensors"))


def test_a_schedule_fires_rounds_that_build_on_each_other_and_one_from_the_ui_survives(folder):
    (votes := folder / "weekly" / "votes").mkdir(parents=True)
    tiny.write_pairs(votes / "first.jsonl", 300)
    sections = {"collect": None, "prompts": None, "preferences": {"sources": ["votes"]}, "gold": {"judge": FUNCTION}}
    recipe = tiny.write_project(votes.parent, name="weekly", schedule={"every": 20}, optimize=QUICK, **sections)
    others = [path for path in [folder / "tiny/recipe.yaml"] if path.exists()]
    with serving(folder, recipe, *others, "--set", "seed=12", "--prefect-port", "0", "--mlflow-port", "0") as stack:
        if others:
            check_saved_changes(stack)
        ledger = Ledger(stack.workspace, "weekly")
        eventually(ledger.finished, 400)
        tiny.write_pairs(folder / "second.jsonl", 40, chosen="new").rename(votes / "second.jsonl")
        first, second = eventually(lambda: len(found := ledger.finished()) == 2 and found, 400)
        gathered = Registry(stack.workspace).get(second.preferences).origin
        assert (gathered.inputs["earlier"], gathered.details["votes"]) == (first.preferences, 340)
        started_from = Registry(stack.workspace).get(second.policy).origin.inputs["start"]
        assert started_from == (first.policy if first.promoted else first.original)
        eventually(
            lambda: any(
                run.name == "weekly: no new data since round 2" and run.state.is_final()
                for run in stack.runs("rlhf-round/weekly")
            )
        )
        ended = {run.state.name for run in stack.runs("rlhf-round/weekly") if run.state.is_final()}
        assert "NothingNew" in ended and "Completed" not in ended and len(ledger.rounds()) == 2
        if others:
            assert [entry.schedule.cron for entry in stack.deployment("rlhf-round/tiny").schedules] == [LEAP_DAYS]


def check_saved_changes(stack):
    """The deployment and a firing that was queued before the restart both show `--set` beside the saved changes."""
    site = stack.link("Prefect").removesuffix("/deployments")
    (queued,) = [run for run in stack.runs("rlhf-round/tiny") if run.name == "queued"]
    with chromium() as browser:
        for page in (f"deployments/deployment/{queued.deployment_id}", f"runs/flow-run/{queued.id}"):
            assert "seed=11" not in visit(browser, f"{site}/{page}?tab=Parameters", "gold.patience=7", "seed=12")


def test_a_busy_port_and_a_bad_schedule_are_named(tmp_path):
    def refusal(*arguments):
        done = subprocess.run([RLHF, "up", *arguments, "--workspace", tmp_path], capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (2, False)
        return done.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--mlflow-port" in refusal("--prefect-port", "0", "--mlflow-port", str(taken.getsockname()[1]))
    assert "`schedule` of 'tiny'" in refusal(tiny.write_project(tmp_path, schedule={"cron": "weekly"}))

"""Running `rlhf up` for a test, and starting runs from its forms."""

import json
import os
import re
import signal
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from prefect.client.orchestration import SyncPrefectClient
from selenium.webdriver.common.by import By

from rlhf_pipeline.artifacts.store.workspace import Workspace
from tests.operations.kills import RLHF
from tests.operations.pages import visit
from tests.servers import eventually


@dataclass
class Stack:
    process: subprocess.Popen
    workspace: Workspace
    said: str
    prefect: SyncPrefectClient

    def link(self, label):
        return re.search(rf"{label}: (\S+)", self.said)[1]

    def deployment(self, name):
        return self.prefect.read_deployment_by_name(name)

    def runs(self, name):
        deployment_id = self.deployment(name).id
        return sorted(
            (r for r in self.prefect.read_flow_runs() if r.deployment_id == deployment_id), key=lambda r: r.created
        )

    def family(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]


@contextmanager
def serving(folder, *arguments):
    workspace, log = Workspace(folder / "workspace"), folder / "up.log"
    command = [RLHF, "up", *arguments, "--workspace", workspace.root]
    environment = os.environ | {"PREFECT_HOME": str(folder / "home")}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        try:
            eventually(lambda: "Ready." in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            port = json.loads((workspace.root / "ports.json").read_text())["prefect"]
            with SyncPrefectClient(f"http://127.0.0.1:{port}/api") as client:
                stack = Stack(process, workspace, log.read_text(), client)
                yield stack
            family = stack.family()
            process.send_signal(signal.SIGINT)
            assert (process.wait(60), "Traceback" in log.read_text()) == (0, False), log.read_text()
            eventually(lambda: not [member for member in family if alive(member)], 15)
        finally:
            process.kill()


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def field(browser, label):
    return browser.find_element(By.XPATH, f"//label[contains(text(), '{label}')]/following::textarea")


def submit_form(browser, stack, steps, name="tiny"):
    """Start a recipe's loop from its form, and return the new flow run."""
    earlier = len(stack.runs(f"rlhf/{name}"))
    visit(browser, stack.link(f"Run '{name}'"), name, "Training steps")
    browser.find_element(By.XPATH, "//*[contains(text(), 'Training steps')]/following::input").send_keys(str(steps))
    browser.find_element(By.CSS_SELECTOR, "button[type=submit]").click()
    (run,) = eventually(lambda: stack.runs(f"rlhf/{name}")[earlier:], 60)
    assert run.parameters["changes"]["steps"] == steps
    return run


def wait_until_completed(stack, run):
    eventually(lambda: stack.prefect.read_flow_run(run.id).state.is_final(), 400)
    state = stack.prefect.read_flow_run(run.id).state
    assert state.is_completed(), state.message

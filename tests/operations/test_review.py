"""A review and a failure, as the pages of `rlhf up` show them."""

import json
import re

from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from rlhf_pipeline.artifacts.runs.opening import runs_of
from rlhf_pipeline.flows.launch import client_of
from tests import ROOT, tiny
from tests.browser import chromium
from tests.operations.pages import VIEW, visit
from tests.operations.stack import field, serving, submit_form, wait_until_completed
from tests.servers import eventually, webhook
from tests.test_docs import blocks

FUNCTION = {"kind": "function", "function": "judge.py:score"}


def submit_review(browser, stack, decision):
    earlier = len(stack.runs("rlhf-review/ship"))
    field(browser, "Your name").send_keys("A reviewer")
    field(browser, "Reason").send_keys("It has become curt.")
    browser.find_element(By.CSS_SELECTOR, "[aria-label='Select Decision']").click()
    browser.find_element(By.XPATH, f"//*[@role='option'][contains(., '{decision}')]").click()
    browser.find_element(By.CSS_SELECTOR, "button[type=submit]").click()
    return eventually(lambda: stack.runs("rlhf-review/ship")[earlier:], 60)[0]


def test_a_review_and_a_failure_show_in_both_lists_and_reach_the_docs_webhook(tmp_path, monkeypatch):
    gold = {"judge": FUNCTION, "prompts": 32, "max_prompts": 32, "guards": tiny.NO_GUARDS, "allow_longer": True}
    optimize = {"steps": 8, "max_new_tokens": 6, "learning_rate": 0.01}
    sections = {"collect": None, "reward": {"judge": FUNCTION}, "optimize": optimize, "gold": gold | {"best_of": None}}
    recipe = tiny.write_project(tmp_path, name="ship", approval=True, **sections)
    with (
        serving(tmp_path, recipe, "--prefect-port", "0", "--mlflow-port", "0") as stack,
        webhook() as (address, received),
        chromium() as browser,
    ):
        browser.set_window_size(1280, 1200)
        prefect, mlflow = stack.link("Prefect").removesuffix("/deployments"), stack.link("MLflow").partition("/#")[0]
        monkeypatch.setenv("WEBHOOK_URL", address)
        ((example, _),) = blocks(ROOT / "docs/operating.md", "python")
        with client_of(str(stack.prefect.api_url)):
            exec(example, {})

        wait_until_completed(stack, submit_form(browser, stack, steps=8, name="ship"))
        assert "ship round 1: AwaitingApproval" in eventually(lambda: received)[0] and "32 test prompts" in received[0]
        visit(browser, f"{prefect}/runs", "ship round 1", "AwaitingApproval")

        (summary,) = [one.data for one in stack.prefect.read_artifacts() if one.key == "ship-rounds"]
        form = re.search(r"\[review it\]\((\S+)\)", summary)[1]
        report = re.search(
            r"Its report: (\S+)", visit(browser, form, "ship/policy:2 is of round 1. It wins", picture="review")
        )[1]
        assert field(browser, "Candidate").get_property("value") == "ship/policy:2"
        field(browser, "Candidate").send_keys(Keys.BACKSPACE, "1")  # as a form from an earlier round would have it
        stale = submit_review(browser, stack, "approve")
        eventually(lambda: stack.prefect.read_flow_run(stale.id).state.is_failed())
        visit(
            browser, f"{prefect}/runs/flow-run/{stale.id}?tab=Details", "This review is of ship/policy:1", "Nothing was"
        )
        visit(browser, form, "ship/policy:2 is of round 1")
        wait_until_completed(stack, submit_review(browser, stack, "reject"))
        visit(browser, report, "policy.html", "Rejected: ship round 1")
        assert stack.deployment("rlhf-review/ship").parameters["candidate"] == ""

        # The recipe's own rounds are finished, and a person who starts the loop wants another.
        broken = {
            "overrides": [f"gold.suites.s={json.dumps({'source': 'prompts.txt', 'must_pass': 'x', 'judge': FUNCTION})}"]
        }
        run = stack.prefect.create_flow_run_from_deployment(stack.deployment("rlhf/ship").id, parameters=broken)
        eventually(lambda: stack.prefect.read_flow_run(run.id).state.is_final())
        page = visit(
            browser, f"{prefect}/runs", "ship round 1: review", "Rejected", "ship round 2", "Failed", picture="runs"
        )
        assert "AwaitingApproval" not in page
        summaries = [one.data for one in stack.prefect.read_artifacts() if one.key == "ship-rounds"]
        assert len(summaries) == 3 and all("rejected" in text and "awaits" not in text for text in summaries)
        assert not list((tmp_path / "home").glob("storage/*"))

        visit(browser, f"{mlflow}/#/experiments/1/runs{VIEW}", "Rejected: ship round 1", "Failed: ship round 2")
        for entry, cause in zip(
            runs_of(stack.workspace, "ship", "tags.`mlflow.runColor` LIKE '%'"),
            ("No row", "It has become curt."),
            strict=True,
        ):
            visit(browser, f"{mlflow}/#/experiments/1/runs/{entry.info.run_id}{VIEW}", cause)

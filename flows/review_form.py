"""Keeping the form of `rlhf-review` filled in with the candidate that awaits approval, and a link to its report."""

import json
import sys
from pathlib import Path
from urllib.parse import quote, urlencode

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import actions, filters
from prefect.client.schemas.responses import DeploymentResponse

from rlhf_core.reports.page import escape_markdown
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Round
from rlhf_pipeline.artifacts.runs.live import live_finding
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.connection import is_empty
from rlhf_pipeline.artifacts.store.links import prefect_link
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.forms import NO_CANDIDATE


def fill_review_forms(client: SyncPrefectClient, workspace: Workspace, name: str, pending: Round | None) -> str | None:
    """Fill in or empty the recipe's own form, and any that a team's recipes share. Returns a filled one's address.

    A form that is open in a browser keeps the candidate that it showed, and so cannot decide on a later one.
    """
    reviews = filters.FlowFilter.model_validate({"name": {"any_": ["rlhf-review"]}})
    link = None
    for deployment in client.read_deployments(flow_filter=reviews):
        if deployment.name != name and not deployment.work_pool_name:
            continue
        if pending and pending.policy and pending.run_id:
            report = Run(workspace, pending.run_id).report_link
            values = {"name": name, "candidate": pending.policy}
            _fill(client, deployment, values, pending, report, live_finding(workspace, pending))
            # A shared form may since have been filled in for another recipe, so the link brings its own values.
            query = urlencode({"parameters": json.dumps(values)}, quote_via=quote)
            link = prefect_link(workspace, f"deployments/deployment/{deployment.id}/run?{query}")
        elif deployment.parameters.get("candidate", "").startswith(f"{name}/"):
            _fill(client, deployment, {"candidate": ""}, None)
    return link


def _fill(
    client: SyncPrefectClient,
    deployment: DeploymentResponse,
    values: dict[str, str],
    entry: Round | None,
    report: str = "",
    live: str = "",
) -> None:
    """The form shows only plain text, so the link that can be clicked is on the deployment's own page."""
    in_the_form = NO_CANDIDATE
    on_the_page = "Approve or reject a candidate. A recipe's Summary says whether one awaits approval."
    if entry:
        findings = f"{entry.reason} {live}".strip()
        in_the_form = f"{entry.policy} is of round {entry.round}. {findings} Its report: {report}"
        about = escape_markdown(f"{entry.policy}, of round {entry.round}, awaits approval. {findings}")
        on_the_page = f"{about} [Read its report]({report})"
    schema = deployment.parameter_openapi_schema or {}
    if "candidate" in schema.get("properties", {}):
        schema["properties"]["candidate"] |= {"description": in_the_form, "position": -1}  # first in the form
    update = {"parameters": deployment.parameters | values, "parameter_openapi_schema": schema}
    client.update_deployment(deployment.id, actions.DeploymentUpdate(**update, description=on_the_page))


if __name__ == "__main__":  # for `rlhf up`, which stays small by never importing MLflow
    served = Workspace(Path(sys.argv[1]))
    with get_client(sync_client=True) as prefect:
        for recipe_name in [] if is_empty(served) else sys.argv[2:]:
            fill_review_forms(prefect, served, recipe_name, Ledger(served, recipe_name).awaiting_approval())

"""Links to pages of the Prefect and MLflow web interfaces."""

import json
import os
import re

from rlhf_core.runtime.atomic import atomic_path
from rlhf_pipeline.artifacts.store.workspace import Workspace

FORMAT = 1
DEFAULT_PORTS = {"prefect": 4200, "mlflow": 5000}
# The environment variables that may hold each server's address. The first that does is used.
_ADDRESS_VARIABLES = {
    "prefect": ("PREFECT_UI_URL", "PREFECT_API_URL"),
    "mlflow": ("RLHF_MLFLOW_UI_URL", "MLFLOW_TRACKING_URI"),
}


def remember_ports(workspace: Workspace, ports: dict[str, int]) -> None:
    """Note in the workspace which port `rlhf up` gave each server."""
    with atomic_path(workspace.root / "ports.json") as draft:
        draft.write_text(json.dumps({"format": FORMAT, **ports}) + "\n")


def last_ports(workspace: Workspace) -> dict[str, int]:
    """Return the port that `rlhf up` last gave each server. Stored links name these, so it uses them again."""
    path = workspace.root / "ports.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {server: stored.get(server, port) for server, port in DEFAULT_PORTS.items()}


def site_of(workspace: Workspace, server: str) -> str:
    """Return the root address of a server's web interface, with no user name or password in it."""
    for variable in _ADDRESS_VARIABLES[server]:
        url = os.environ.get(variable, "")
        if url.startswith("http"):
            without_password = re.sub(r"//[^/]*@", "//", url)
            return without_password.rstrip("/").removesuffix("/api").removesuffix("/v2")
    return f"http://127.0.0.1:{last_ports(workspace)[server]}"


def prefect_link(workspace: Workspace, page: str) -> str:
    """Return the address of a page in Prefect's interface, such as `deployments`."""
    site = site_of(workspace, "prefect")
    in_the_cloud = re.fullmatch(r"https://\w+\.prefect\.cloud(?:/api)?/accounts?/(.+)/workspaces?/(.+)", site)
    if in_the_cloud:
        return f"https://app.prefect.cloud/account/{in_the_cloud[1]}/workspace/{in_the_cloud[2]}/{page}"
    return f"{site}/v2/{page}"


def mlflow_link(workspace: Workspace, page: str) -> str:
    """Return the address of a page in MLflow's interface, in its view for model training."""
    return f"{site_of(workspace, 'mlflow')}/#/{page}?workflowType=machine_learning"

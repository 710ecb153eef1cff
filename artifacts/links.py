"""Where people find a run in the two UIs."""

import json
import os
import re

from rlhf_core.atomic import atomic_path
from rlhf_pipeline.artifacts.workspace import Workspace

FORMAT = 1
PORTS = {"prefect": 4200, "mlflow": 5000}
_VARIABLES = {
    "prefect": ("PREFECT_UI_URL", "PREFECT_API_URL"),
    "mlflow": ("RLHF_MLFLOW_UI_URL", "MLFLOW_TRACKING_URI"),
}


def remember_ports(workspace: Workspace, ports: dict[str, int]) -> None:
    with atomic_path(workspace.root / "ports.json") as draft:
        draft.write_text(json.dumps({"format": FORMAT, **ports}) + "\n")


def last_ports(workspace: Workspace) -> dict[str, int]:
    """Those that `rlhf up` last used here. Stored links name them, so they are also its defaults."""
    path = workspace.root / "ports.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    return {server: stored.get(server, port) for server, port in PORTS.items()}


def _site(workspace: Workspace, server: str) -> str:
    for variable in _VARIABLES[server]:
        if (url := os.environ.get(variable, "")).startswith("http"):
            return re.sub(r"//[^/]*@", "//", url).rstrip("/").removesuffix("/api").removesuffix("/v2")
    return f"http://127.0.0.1:{last_ports(workspace)[server]}"


def prefect_link(workspace: Workspace, page: str) -> str:
    return f"{_site(workspace, 'prefect')}/v2/{page}"


def mlflow_link(workspace: Workspace, page: str) -> str:
    return f"{_site(workspace, 'mlflow')}/#/{page}?workflowType=machine_learning"

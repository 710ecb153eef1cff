"""The code that MLflow's pages show for loading a stored model."""

import json
import os

from rlhf_pipeline.artifacts.store.connection import tracking_uri
from rlhf_pipeline.artifacts.store.links import site_of
from rlhf_pipeline.artifacts.store.workspace import Workspace

EXAMPLES = {"policy": '["Your prompt"]', "reward": '[{"prompt": "Your prompt", "response": "An answer"}]'}


def loading_code(workspace: Workspace, model_uri: str, kind: str) -> str:
    """Markdown with a whole program that loads the model and uses it. It holds no password."""
    uri = tracking_uri(workspace)
    needs = "It needs the package rlhf-pipeline."
    lines = ["import mlflow", ""]
    if uri.startswith("http"):
        needs += " If this server asks for a password, set `MLFLOW_TRACKING_USERNAME` and `MLFLOW_TRACKING_PASSWORD`."
        lines.append(f"mlflow.set_tracking_uri({json.dumps(site_of(workspace, 'mlflow'))})")
    elif uri == workspace.database_uri:
        lines.append(f"mlflow.set_tracking_uri({json.dumps(uri)})")
    else:  # a database's address, which may hold a password
        needs += " Set `MLFLOW_TRACKING_URI` first."
    if os.environ.get("MLFLOW_REGISTRY_URI"):
        needs += " Set `MLFLOW_REGISTRY_URI` too."
    lines += [f'model = mlflow.pyfunc.load_model("{model_uri}")', f"print(model.predict({EXAMPLES[kind]}))"]
    return "\n".join([f"This loads it. {needs}", "", "```python", *lines, "```"])

import contextlib
import io
import json
from dataclasses import dataclass

import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter

from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.cli.main import main


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Command:
    """`rlhf`, in this process, on the shared Prefect server and workspace."""

    def __init__(self, workspace, url):
        self.workspace, self.url = workspace, url
        self.registry = Registry(workspace)

    def __call__(self, *arguments, code=0):
        out, err = io.StringIO(), io.StringIO()
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            patch.setenv("PREFECT_API_URL", self.url)
            patch.setenv("RLHF_WORKSPACE", str(self.workspace.root))
            result = Result(main([str(argument) for argument in arguments]), out.getvalue(), err.getvalue())
        assert result.code == code, result.err
        assert "Traceback" not in result.err
        return result

    @property
    def mlflow(self):
        return connect(self.workspace)

    def runs(self, name):
        experiment = self.mlflow.get_experiment_by_name(name).experiment_id
        return self.mlflow.search_runs([experiment], order_by=["attributes.start_time"])

    def flow_runs(self, name):
        """The name and the state of each flow run whose name has this word, oldest first."""
        with SyncPrefectClient(self.url) as client:
            runs = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"like_": name}))
        return [(run.name, run.state) for run in sorted(runs, key=lambda run: run.created)]

    def summary(self, name):
        with SyncPrefectClient(self.url) as client:
            found = client.read_artifacts(artifact_filter=ArtifactFilter(key={"any_": [f"{name}-rounds"]}))
        return max(found, key=lambda artifact: artifact.created).data

    def refs(self, name, kind):
        return [version.ref for version in self.registry.versions(name, kind)]

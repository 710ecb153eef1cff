"""MLflow runs that survive being interrupted: reopened on resume, with nothing logged twice."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LoggedModelInput,
    LoggedModelOutput,
    LoggedModelStatus,
    Metric,
    Param,
    RunTag,
)
from mlflow.utils.file_utils import local_file_uri_to_path

from rlhf_core.atomic import flush
from rlhf_core.errors import WaitingForLabels, require_format
from rlhf_core.hashing import hash_folder
from rlhf_pipeline.artifacts.connection import connect, every_page, experiment_id
from rlhf_pipeline.artifacts.links import mlflow_link
from rlhf_pipeline.artifacts.outages import patiently
from rlhf_pipeline.artifacts.references import SWEEP
from rlhf_pipeline.artifacts.registry import Files, Version
from rlhf_pipeline.artifacts.workspace import Workspace

RESULT_FORMAT = 2


class Run:
    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._client = connect(workspace)
        self.id = run_id
        self._stored = self._client.get_run(run_id)
        self._last_steps: dict[str, int] = {}
        self.link = mlflow_link(workspace, f"experiments/{self._stored.info.experiment_id}/runs/{run_id}")

    def params(self, settings: Mapping[str, Any]) -> None:
        known = self._client.get_run(self.id).data.params
        params = [Param(key, value[:6000]) for key, value in _flatten(settings) if key not in known]
        self._client.log_batch(self.id, params=params)

    def tags(self, tags: Mapping[str, str]) -> None:
        self._client.log_batch(self.id, tags=[RunTag(key, value[:8000]) for key, value in tags.items()])

    def tag(self, key: str) -> str | None:
        """As it stood when this object was made."""
        return self._stored.data.tags.get(key)

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        for key in values.keys() - self._last_steps.keys():
            self._last_steps[key] = max(self.history(key), default=-1) if key in self._stored.data.metrics else -1
        now = int(time.time() * 1000)
        new = [Metric(key, float(value), now, step) for key, value in values.items() if step > self._last_steps[key]]
        self._client.log_batch(self.id, new)
        self._last_steps |= {metric.key: step for metric in new}

    def history(self, key: str) -> dict[int, float]:
        return dict(sorted((metric.step, metric.value) for metric in self._client.get_metric_history(self.id, key)))

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """In the layout of `mlflow.log_table`, which itself would append on a resume."""
        columns = list(rows[0]) if rows else []
        data = [[row[column] for column in columns] for row in rows]
        self._client.log_text(self.id, json.dumps({"columns": columns, "data": data}), f"{name}.json")
        listed = json.loads(self._client.get_run(self.id).data.tags.get("mlflow.loggedArtifacts", "[]"))
        entry = {"path": f"{name}.json", "type": "table"}
        # The tag that makes a table comparable across runs has room for about a hundred.
        if entry not in listed and not name.startswith("rollouts/") and len(listed) < 100:
            self.tags({"mlflow.loggedArtifacts": json.dumps([*listed, entry])})

    def files(self, contents: Mapping[str, bytes]) -> None:
        with TemporaryDirectory() as folder:
            for name, content in contents.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
            self._client.log_artifacts(self.id, folder)

    def inputs(self, versions: Mapping[str, Version]) -> None:
        datasets, models = [], []
        for role, version in versions.items():
            if version.files.model_id:
                models.append(LoggedModelInput(version.files.model_id))
            else:
                source = json.dumps({"uri": version.files.location})
                dataset = Dataset(version.ref, version.files.sha256[:32], "local", source)
                datasets.append(DatasetInput(dataset, [InputTag("mlflow.data.context", role)]))
        self._client.log_inputs(self.id, datasets, list({model.model_id: model for model in models}.values()))

    def store_data(self, folder: Path) -> Files:
        """Files that a version may already name are never written again."""
        sha256 = hash_folder(folder)
        files = Files(f"{self._stored.info.artifact_uri}/version-{sha256[:8]}", sha256)
        if f"rlhf.stored.{sha256[:8]}" not in self._stored.data.tags:
            self._client.log_artifacts(self.id, str(folder), f"version-{sha256[:8]}")
            _flush(files.location)
            self.tags({f"rlhf.stored.{sha256[:8]}": sha256})
        return files

    def store_model(self, name: str, folder: Path, step: int = 0) -> Files:
        """A logged model. One that this run already logged with the same files is used again."""
        return patiently(lambda: self._store_model(name, folder, step))

    def _store_model(self, name: str, folder: Path, step: int) -> Files:
        sha256, experiment = hash_folder(folder), self._stored.info.experiment_id
        wanted = f"source_run_id = '{self.id}' AND name = '{name}' AND tags.sha256 = '{sha256}'"
        model = next(iter(self._client.search_logged_models([experiment], wanted)), None)
        model = model or self._client.create_logged_model(experiment, name, self.id, {"sha256": sha256})
        if model.status != LoggedModelStatus.READY:
            self._client.log_model_artifacts(model.model_id, str(folder))
            _flush(model.artifact_location)
            outputs = self._client.get_run(self.id).outputs
            if model.model_id not in [output.model_id for output in (outputs.model_outputs if outputs else ())]:
                self._client.log_outputs(self.id, [LoggedModelOutput(model.model_id, step)])
            self._client.finalize_logged_model(model.model_id, "READY")
        return Files(model.artifact_location, sha256, model.model_id)

    def store_result(self, result: Mapping[str, Any]) -> None:
        self._client.log_text(self.id, json.dumps({"format": RESULT_FORMAT, "result": result}), "result.json")
        self.tags({"rlhf.result": "result.json"})

    def result(self) -> dict[str, Any] | None:
        if "rlhf.result" not in self._stored.data.tags:
            return None
        with TemporaryDirectory() as folder:
            stored = json.loads(Path(self._client.download_artifacts(self.id, "result.json", folder)).read_text())
        require_format(stored["format"], RESULT_FORMAT, f"The result of run {self.id}")
        return stored["result"]


class Runs:
    """The runs of one recipe name, each found by a key."""

    def __init__(self, workspace: Workspace, name: str, experiment: str) -> None:
        self._workspace, self._name = workspace, name
        self._client = connect(workspace)
        self._experiment = experiment_id(workspace, experiment)

    def find(self, key: str) -> Run | None:
        wanted = f"tags.`rlhf.name` = '{self._name}' AND tags.`rlhf.key` = '{key}'"
        found = self._client.search_runs([self._experiment], wanted)
        return Run(self._workspace, found[0].info.run_id) if found else None

    @contextmanager
    def open(self, key: str, title: str, tags: Mapping[str, str], parent: str | None = None) -> Iterator[Run]:
        own = {**tags, "rlhf.name": self._name, "rlhf.key": key} | ({"mlflow.parentRunId": parent} if parent else {})

        def create() -> Run:
            return Run(self._workspace, self._client.create_run(self._experiment, tags=own, run_name=title).info.run_id)

        run, status = patiently(lambda: self.find(key) or create()), "KILLED"
        try:
            self._client.update_run(run.id, "RUNNING")
            run.tags(tags)
            yield run
            status = "FINISHED"
        except Exception as error:
            status = "SCHEDULED" if isinstance(error, WaitingForLabels) else "FAILED"
            raise
        finally:
            self._client.set_terminated(run.id, status)


def runs_of(workspace: Workspace, name: str, condition: str = "") -> list[Any]:
    """With its sweeps', and in any experiment, since a recipe's may have changed."""
    client = connect(workspace)
    experiments = [experiment.experiment_id for experiment in every_page(client.search_experiments)]
    wanted = [" AND ".join(filter(None, [f"tags.`rlhf.name` = '{n}'", condition])) for n in (name, f"{name}+{SWEEP}")]
    return [run for own in wanted for run in every_page(partial(client.search_runs, experiments, own))]


def close_abandoned(workspace: Workspace, name: str) -> None:
    """For the holder of `exclusive`: any run still open belongs to a killed process."""
    for run in runs_of(workspace, name, "attributes.status = 'RUNNING'"):
        connect(workspace).set_terminated(run.info.run_id, "KILLED")


def _flush(location: str) -> None:
    """MLflow commits its records to disk and not its files, which a power cut could then leave empty."""
    if location.startswith("file:"):
        flush(Path(local_file_uri_to_path(location)))


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        # Some keys are the user's own text, and one character that MLflow refuses would lose the whole batch.
        if isinstance(value, Mapping) and all(re.fullmatch(r"[\w-]+(\.[\w-]+)*", k) and len(k) < 100 for k in value):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value)

"""Writing to an MLflow run, so that a stage which resumes logs nothing twice."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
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

from rlhf_core.credentials import without_secrets
from rlhf_core.errors import require_format
from rlhf_core.runtime.atomic import flush
from rlhf_core.runtime.hashing import hash_folder
from rlhf_pipeline.artifacts.store.connection import connect
from rlhf_pipeline.artifacts.store.links import mlflow_link
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.registry import Files, Version

RESULT_FORMAT = 5
ROLLOUTS_FOLDER = "rollouts"  # among a training run's artifacts, with one table for each step
# MLflow's limits, in characters.
LONGEST_PARAM = 6000
LONGEST_RUN_TAG = 8000
# MLflow's UI compares a table across runs only if this tag lists it. The tag has room for about a hundred.
TABLES_TAG = "mlflow.loggedArtifacts"
MOST_LISTED_TABLES = 100


class Run:
    """One MLflow run. Every write may be repeated, as it is when a stage resumes, without storing anything twice."""

    def __init__(self, workspace: Workspace, run_id: str) -> None:
        self._client = connect(workspace)
        self.id = run_id
        self._stored = self._client.get_run(run_id)
        self._last_steps: dict[str, int] = {}  # for each metric, the highest step that has been logged
        page = f"experiments/{self._stored.info.experiment_id}/runs/{run_id}"
        self.link = mlflow_link(workspace, page)
        self.report_link = mlflow_link(workspace, f"{page}/artifacts/policy.html")  # if it is a tested round's

    def params(self, settings: Mapping[str, Any]) -> None:
        """Log nested settings as parameters with dotted names. MLflow refuses changes, so those it has are skipped."""
        logged = self._client.get_run(self.id).data.params
        params = [Param(key, value) for key, value in _as_params(settings).items() if key not in logged]
        self._client.log_batch(self.id, params=params)

    def changed_params(self, settings: Mapping[str, Any]) -> list[str]:
        """Return, as `key=value`, the logged parameters for which these settings have another value."""
        logged = self._stored.data.params
        changed = [key for key, value in _as_params(settings).items() if logged.get(key, value) != value]
        return [f"{key}={logged[key]}" for key in changed]

    def tags(self, tags: Mapping[str, str]) -> None:
        """Set tags on the run."""
        self._client.log_batch(self.id, tags=[RunTag(key, value[:LONGEST_RUN_TAG]) for key, value in tags.items()])

    def tag(self, key: str) -> str | None:
        """Return the value that a tag had when this object was made."""
        return self._stored.data.tags.get(key)

    def metrics(self, values: Mapping[str, float], step: int = 0) -> None:
        """Log metrics at a step, except those that already have a value at this step or a later one."""
        self.curves({step: values})

    def curves(self, by_step: Mapping[int, Mapping[str, float]]) -> None:
        """Log the metrics of several steps, which are in order, in one request. See `metrics`."""
        for key in set().union(*by_step.values()) - self._last_steps.keys():
            logged_steps = self.history(key) if key in self._stored.data.metrics else {}
            self._last_steps[key] = max(logged_steps, default=-1)
        now = int(time.time() * 1000)
        new = [
            Metric(key, float(value), now, step)
            for step, values in by_step.items()
            for key, value in values.items()
            if step > self._last_steps[key]
        ]
        self._client.log_batch(self.id, new)
        self._last_steps |= {metric.key: metric.step for metric in new}

    def copy_curve(self, source: "Run", key: str) -> None:
        """Log the points of another run's metric that this one lacks. They keep their times, which MLflow plots."""
        logged = self.history(key)
        points = [point for point in self._client.get_metric_history(source.id, key) if point.step not in logged]
        self._client.log_batch(self.id, [Metric(key, point.value, point.timestamp, point.step) for point in points])

    def history(self, key: str) -> dict[int, float]:
        """Return a metric's value at each step, in the order of the steps."""
        return dict(sorted((metric.step, metric.value) for metric in self._client.get_metric_history(self.id, key)))

    def table(self, name: str, rows: Sequence[Mapping[str, object]]) -> None:
        """Store rows as `NAME.json`, in the layout of `mlflow.log_table`, which would append again on a resume."""
        columns = list(rows[0]) if rows else []
        data = [[row[column] for column in columns] for row in rows]
        self._client.log_text(self.id, json.dumps({"columns": columns, "data": data}), f"{name}.json")
        if name.startswith(f"{ROLLOUTS_FOLDER}/"):  # one for each step would soon fill the list
            return
        listed = json.loads(self._client.get_run(self.id).data.tags.get(TABLES_TAG, "[]"))
        entry = {"path": f"{name}.json", "type": "table"}
        if entry not in listed and len(listed) < MOST_LISTED_TABLES:
            self.tags({TABLES_TAG: json.dumps([*listed, entry])})

    def files(self, contents: Mapping[str, bytes]) -> None:
        """Store files among the run's artifacts, given each one's path and bytes."""
        with TemporaryDirectory() as folder:
            for name, content in contents.items():
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(content)
            self._client.log_artifacts(self.id, folder)

    def inputs(self, versions: Mapping[str, Version]) -> None:
        """Record the versions that the run reads, given by role, so that MLflow's UI links to them."""
        datasets = []
        models = {}  # by id, since one model can have several roles
        for role, version in versions.items():
            if version.files.model_id:
                models[version.files.model_id] = LoggedModelInput(version.files.model_id)
            else:
                source = json.dumps({"uri": version.files.location})
                dataset = Dataset(version.ref, version.files.sha256[:32], "local", source)
                datasets.append(DatasetInput(dataset, [InputTag("mlflow.data.context", role)]))
        self._client.log_inputs(self.id, datasets, list(models.values()))

    def store_data(self, folder: Path) -> Files:
        """Store a data set's folder. One that is already stored is not written again, since a version may name it."""
        sha256 = hash_folder(folder)
        artifact_path = f"version-{sha256[:8]}"
        stored_tag = f"rlhf.stored.{sha256[:8]}"
        files = Files(f"{self._stored.info.artifact_uri}/{artifact_path}", sha256)
        if stored_tag not in self._stored.data.tags:
            self._client.log_artifacts(self.id, str(folder), artifact_path)
            _flush(files.location)
            self.tags({stored_tag: sha256})
        return files

    def store_model(self, name: str, folder: Path, step: int = 0) -> Files:
        """Store a model's folder as an MLflow logged model. One that this run logged with the same files is reused."""
        return patiently(lambda: self._store_model(name, folder, step))

    def _store_model(self, name: str, folder: Path, step: int) -> Files:
        """Make one try at `store_model`, going on from wherever an earlier try stopped."""
        sha256 = hash_folder(folder)
        experiment = self._stored.info.experiment_id
        condition = f"source_run_id = '{self.id}' AND name = '{name}' AND tags.sha256 = '{sha256}'"
        matches = self._client.search_logged_models([experiment], condition)
        if matches:
            model = matches[0]
        else:
            model = self._client.create_logged_model(experiment, name, self.id, {"sha256": sha256})

        if model.status != LoggedModelStatus.READY:
            self._client.log_model_artifacts(model.model_id, str(folder))
            _flush(model.artifact_location)
            if model.model_id not in self._output_model_ids():
                self._client.log_outputs(self.id, [LoggedModelOutput(model.model_id, step)])
            self._client.finalize_logged_model(model.model_id, "READY")
        return Files(model.artifact_location, sha256, model.model_id)

    def _output_model_ids(self) -> list[str]:
        outputs = self._client.get_run(self.id).outputs
        if not outputs:
            return []
        return [output.model_id for output in outputs.model_outputs]

    def store_result(self, result: Mapping[str, Any]) -> None:
        """Store a stage's result as JSON. The tag is set last, so a run that has the tag has the whole result."""
        self._client.log_text(self.id, json.dumps({"format": RESULT_FORMAT, "result": result}), "result.json")
        self.tags({"rlhf.result": "result.json"})

    def result(self) -> dict[str, Any] | None:
        """Return what `store_result` had stored when this object was made, or None."""
        if "rlhf.result" not in self._stored.data.tags:
            return None
        with TemporaryDirectory() as folder:
            path = self._client.download_artifacts(self.id, "result.json", folder)
            stored = json.loads(Path(path).read_text())
        require_format(stored["format"], RESULT_FORMAT, f"The result of run {self.id}")
        return stored["result"]


def _flush(location: str) -> None:
    """Force files in a local store to disk. MLflow does so only for its records, so a power cut could empty them."""
    if location.startswith("file:"):
        flush(Path(local_file_uri_to_path(location)))


def _as_params(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: value[:LONGEST_PARAM] for key, value in _flatten(without_secrets(settings))}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted name and the text of every value in nested settings."""
    for key, value in values.items():
        name = f"{prefix}{key}"
        # Some keys are the user's text, and one character that MLflow refuses would lose the whole batch. A mapping
        # with such a key is logged as one JSON value.
        if isinstance(value, Mapping) and all(_is_safe_param_name(inner_key) for inner_key in value):
            yield from _flatten(value, f"{name}.")
        elif isinstance(value, str):
            yield name, value
        else:
            yield name, json.dumps(value)


def _is_safe_param_name(key: str) -> bool:
    return re.fullmatch(r"[\w-]+(\.[\w-]+)*", key) is not None and len(key) < 100

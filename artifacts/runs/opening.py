"""Finding, opening and closing a recipe's MLflow runs. One that was interrupted is opened again."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from rlhf_core.errors import GateError, WaitingForLabels, cause_of
from rlhf_pipeline.artifacts.runs.display import COLOUR_TAG, RUNNING, STATE_TAG, next_colour, show_state
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.connection import connect, every_page, experiment_id
from rlhf_pipeline.artifacts.store.outages import patiently
from rlhf_pipeline.artifacts.store.references import SWEEP
from rlhf_pipeline.artifacts.store.workspace import Workspace

INTERRUPTED = "It was cancelled, or its process ended. The next run continues from its last checkpoint."


class Runs:
    """The runs of one recipe name in one experiment. Each has a key, by which a resumed command finds it again."""

    def __init__(self, workspace: Workspace, name: str, experiment: str) -> None:
        self._workspace = workspace
        self._name = name
        self._client = connect(workspace)
        self._experiment = experiment_id(workspace, experiment)

    def find(self, key: str) -> Run | None:
        """Return the run with this key, if there is one."""
        condition = f"tags.`rlhf.name` = '{self._name}' AND tags.`rlhf.key` = '{key}'"
        matches = self._client.search_runs([self._experiment], condition)
        if not matches:
            return None
        return Run(self._workspace, matches[0].info.run_id)

    def changes_since_last(self, stage: str, settings: Mapping[str, Any]) -> list[str]:
        """Return `Run.changed_params` of the newest run of a stage."""
        condition = f"tags.`rlhf.name` = '{self._name}' AND tags.`rlhf.stage` = {stage!r}"
        newest = self._client.search_runs([self._experiment], condition, max_results=1)
        return Run(self._workspace, newest[0].info.run_id).changed_params(settings) if newest else []

    def _hand_over(self, old: Run, new: Run) -> None:
        """Give a run's children to the run that replaces it, and then delete it."""
        search = partial(self._client.search_runs, [self._experiment], f"tags.`mlflow.parentRunId` = '{old.id}'")
        for child in every_page(search):
            self._client.set_tag(child.info.run_id, "mlflow.parentRunId", new.id)
        self._client.delete_run(old.id)

    @contextmanager
    def open(
        self, key: str, title: str, tags: Mapping[str, str], parent: str | None = None, replacing: Run | None = None
    ) -> Iterator[Run]:
        """Reopen the run with this key, or create it. Its status afterwards says how the block ended.

        With `replacing`, a new run takes that one's place.
        """
        all_tags = {**tags, "rlhf.name": self._name, "rlhf.key": key}
        if parent:
            all_tags["mlflow.parentRunId"] = parent

        def create() -> Run:
            colour = {} if parent else {COLOUR_TAG: next_colour(self._workspace, self._experiment)}
            created = self._client.create_run(self._experiment, tags=all_tags | colour, run_name=title)
            return Run(self._workspace, created.info.run_id)

        def find_or_create() -> Run:
            newest = self.find(key)
            return create() if newest is None or (replacing and newest.id == replacing.id) else newest

        run = patiently(find_or_create)
        if replacing:
            self._hand_over(replacing, run)
        try:
            self._client.update_run(run.id, "RUNNING")
            run.tags(tags)
            if run.tag(STATE_TAG):
                show_state(self._workspace, run.id, RUNNING)
            yield run
        except BaseException as error:
            _close(self._workspace, run.id, error)
            raise
        self._client.set_terminated(run.id, "FINISHED")


def _close(workspace: Workspace, run_id: str, error: BaseException | None) -> None:
    """End a run that did not finish, with the cause on its page. `error` is None if its process is gone."""
    if not isinstance(error, Exception):  # Ctrl-C and a cancellation are none
        status, state, cause = "KILLED", "interrupted", INTERRUPTED
    elif isinstance(error, WaitingForLabels):
        status, state, cause = "SCHEDULED", "waiting_for_labels", cause_of(error)
    else:
        status, state, cause = "FAILED", "gate_refused" if isinstance(error, GateError) else "failed", cause_of(error)
    connect(workspace).set_terminated(run_id, status)
    show_state(workspace, run_id, state, cause)


def runs_of(workspace: Workspace, name: str, condition: str = "") -> list[Any]:
    """Return MLflow's records of the runs of a recipe name and of its sweeps that meet a search condition.

    Every experiment is searched, since the recipe's `experiment` may have changed.
    """
    client = connect(workspace)
    experiments = [experiment.experiment_id for experiment in every_page(client.search_experiments)]
    runs = []
    for run_name in (name, f"{name}+{SWEEP}"):
        query = f"tags.`rlhf.name` = '{run_name}'"
        if condition:
            query += f" AND {condition}"
        runs += every_page(partial(client.search_runs, experiments, query))
    return runs


def close_abandoned(workspace: Workspace, name: str) -> None:
    """Mark a recipe's open runs as killed. The caller must hold `lease.exclusive`, so none of them can be alive."""
    for run in runs_of(workspace, name, "attributes.status = 'RUNNING'"):
        if "rlhf.outcome" in run.data.tags:  # its round had reached a verdict, which the run goes on showing
            connect(workspace).set_terminated(run.info.run_id, "KILLED")
        else:
            _close(workspace, run.info.run_id, None)

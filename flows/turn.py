"""A flow's turn at a recipe name: one at a time, and with what a killed one left open closed first."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from prefect import Flow, get_client, tags
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.runtime import flow_run
from prefect.states import Crashed

from rlhf_core.errors import RlhfError
from rlhf_core.models.source import remote_code
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.tasks.live import for_show

_OPEN = [StateType.PENDING, StateType.RUNNING]
_TAKEN = ContextVar("turn", default="")


@dataclass(frozen=True)
class Turn:
    recipe: Recipe
    workspace: Workspace


@contextmanager
def take_turn(recipe: str, overrides: Sequence[str], folder: str | None) -> Iterator[Turn]:
    """A subflow shares its parent's."""
    settings, workspace = find_recipe(recipe, overrides), Workspace.at(folder)
    name, tag = settings.name, workspace.tag(settings.name)
    if _TAKEN.get() == tag:
        yield Turn(settings, workspace)
        return
    # The file lock comes before the slow imports, so that a run that must give way does so at once.
    with workspace.naming_a_full_disk(), workspace.exclusive(name):
        from rlhf_pipeline.artifacts.lease import exclusive
        from rlhf_pipeline.artifacts.runs import close_abandoned

        with exclusive(workspace, name), remote_code(trusted=settings.trust_remote_code), tags(tag):
            close_abandoned(workspace, name)
            for_show(lambda: _crash_open_runs(tag))
            for_show(lambda: _claim(tag))
            token = _TAKEN.set(tag)
            try:
                yield Turn(settings, workspace)
            finally:
                _TAKEN.reset(token)


def _claim(tag: str) -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, tags={*flow_run.tags, tag})


def _crash_open_runs(tag: str) -> None:
    """Only a run that has had the turn has the tag, so any but this one is dead."""
    state: State[Any] = Crashed(
        message="Its process ended without a word. The next run continues from its last checkpoint."
    )
    flows = filters.FlowRunFilter.model_validate({"tags": {"all_": [tag]}, "state": {"type": {"any_": _OPEN}}})
    tasks = filters.TaskRunFilter.model_validate({"tags": {"all_": [tag]}, "state": {"type": {"any_": _OPEN}}})
    with get_client(sync_client=True) as client:
        for task in client.read_task_runs(task_run_filter=tasks):
            client.set_task_run_state(task.id, state, force=True)
        for run in client.read_flow_runs(flow_run_filter=flows):
            if str(run.id) != flow_run.id:
                client.set_flow_run_state(run.id, state, force=True)


def tidy_up(flow: Flow[..., Any], run: FlowRun, state: State[Any]) -> None:
    """A hook, called in the serving process. Loading MLflow there would cost its memory for good."""
    if run.deployment_id:
        given = run.parameters
        arguments = [given["recipe"], given.get("workspace") or "", *given.get("overrides", ())]
        subprocess.run([sys.executable, "-P", "-m", __name__, *arguments], check=False)


def _tidy(recipe: str, folder: str, *overrides: str) -> None:
    from rlhf_pipeline.artifacts.lease import exclusive
    from rlhf_pipeline.artifacts.runs import close_abandoned

    name, workspace = find_recipe(recipe, overrides).name, Workspace.at(folder)
    with exclusive(workspace, name):
        close_abandoned(workspace, name)
        _crash_open_runs(workspace.tag(name))


if __name__ == "__main__":
    with suppress(RlhfError):  # if the turn cannot be had, whoever has it has closed them
        _tidy(*sys.argv[1:])

"""A flow's turn at a recipe name: one at a time, and with what a killed one left open closed first."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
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
from rlhf_pipeline.artifacts.references import SWEEP
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.tasks.live import for_show

_OPEN = [StateType.PENDING, StateType.RUNNING]


@dataclass(frozen=True)
class Turn:
    recipe: Recipe
    workspace: Workspace


@contextmanager
def take_turn(recipe: str, overrides: Sequence[str], folder: str | None) -> Iterator[Turn]:
    settings, workspace = find_recipe(recipe, overrides), Workspace.at(folder)
    # The file lock comes before the slow imports, so that a run that must give way does so at once.
    with workspace.naming_a_full_disk(), workspace.exclusive(settings.name):
        from rlhf_pipeline.artifacts.lease import exclusive

        with exclusive(workspace, settings.name), remote_code(trusted=settings.trust_remote_code):
            if flow_run.parent_flow_run_id is None or workspace.tag(settings.name) not in flow_run.tags:
                _close_abandoned(settings, workspace)
                for_show(lambda: _claim(workspace.tag(settings.name)))
            with tags(workspace.tag(settings.name)):
                yield Turn(settings, workspace)


def _claim(tag: str) -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, tags={*flow_run.tags, tag})


def _close_abandoned(recipe: Recipe, workspace: Workspace) -> None:
    from rlhf_pipeline.artifacts.runs import close_abandoned

    for name in (recipe.name, f"{recipe.name}+{SWEEP}"):
        close_abandoned(workspace, name)
    for_show(lambda: _crash_open_runs(workspace.tag(recipe.name)))


def _crash_open_runs(tag: str) -> None:
    """Only a run that has had the turn has the tag, so any but this one is dead."""
    state = Crashed(message="Its process ended without a word. The next run continues from its last checkpoint.")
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


if __name__ == "__main__":
    # If the turn cannot be had, whoever has it has closed them.
    with suppress(RlhfError):
        _recipe, _workspace = find_recipe(sys.argv[1], sys.argv[3:]), Workspace.at(sys.argv[2])
        from rlhf_pipeline.artifacts.lease import exclusive

        with exclusive(_workspace, _recipe.name):
            _close_abandoned(_recipe, _workspace)

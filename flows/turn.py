"""A flow's turn at a recipe name: one at a time, and with what a killed one left open closed first."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from prefect import Flow, get_client, tags
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.runtime import flow_run
from prefect.states import Completed, Crashed

from rlhf_core.console import say
from rlhf_core.errors import Busy, RlhfError
from rlhf_core.models.source import remote_code
from rlhf_core.recipe import Recipe
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.tasks.live import for_show

SECONDS_BETWEEN_TRIES = 5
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
        from rlhf_pipeline.artifacts.ledger import Ledger
        from rlhf_pipeline.artifacts.runs import close_abandoned

        workspace.keep_reserve()
        with exclusive(workspace, name), remote_code(trusted=settings.trust_remote_code), tags(tag):
            close_abandoned(workspace, name)
            Ledger(workspace, name).sync_alias()
            for_show(lambda: _crash_open_runs(tag))
            for_show(lambda: _claim(tag))
            token = _TAKEN.set(tag)
            try:
                yield Turn(settings, workspace)
            finally:
                _TAKEN.reset(token)


def in_turn(recipe: str, overrides: Sequence[str], folder: str | None, play: Callable[[Turn], Any]) -> Any:
    """A scheduled run gives way to a round, which does its job, and waits for anything else."""
    while True:
        try:
            with take_turn(recipe, overrides, folder) as turn:
                return play(turn)
        except Busy:
            if not is_scheduled():
                raise
        if _a_round_is_running(Workspace.at(folder).tag(find_recipe(recipe, overrides).name)):
            say(message := "Skipped: a round of this recipe is still running.")
            return Completed(name="Skipped", message=message)
        time.sleep(SECONDS_BETWEEN_TRIES)


def is_scheduled() -> bool:
    return "auto-scheduled" in flow_run.tags


def _a_round_is_running(tag: str) -> bool:
    flows = filters.FlowFilter.model_validate({"name": {"any_": ["rlhf", "rlhf-round"]}})
    with get_client(sync_client=True) as client:
        runs = filters.FlowRunFilter.model_validate(_open_with(tag))
        return bool(client.read_flow_runs(flow_filter=flows, flow_run_filter=runs))


def _open_with(tag: str) -> dict[str, Any]:
    return {"tags": {"all_": [tag]}, "state": {"type": {"any_": [StateType.PENDING, StateType.RUNNING]}}}


def _claim(tag: str) -> None:
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, tags={*flow_run.tags, tag})


def _crash_open_runs(tag: str) -> None:
    """Only a run that has had the turn has the tag, so any but this one is dead."""
    state: State[Any] = Crashed(
        message="Its process ended without a word. The next run continues from its last checkpoint."
    )
    flows = filters.FlowRunFilter.model_validate(_open_with(tag))
    tasks = filters.TaskRunFilter.model_validate(_open_with(tag))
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

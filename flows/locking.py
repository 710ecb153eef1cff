"""Letting one flow at a time work on a recipe name, after closing what a killed one left open."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from prefect import Flow, get_client, tags
from prefect.client.schemas import filters
from prefect.client.schemas.objects import FlowRun, State, StateType
from prefect.runtime import flow_run
from prefect.states import Crashed
from tenacity import retry, retry_if_exception, wait_fixed

from rlhf_core.distributed.settings import remote_code
from rlhf_core.errors import Busy, RlhfError, WaitingForLabels, cause_of
from rlhf_core.recipe import Recipe
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.endings import ended
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.tasks.wiring.prefect_ui import name_flow_run, try_in_prefect

SECONDS_BETWEEN_TRIES = 5
_HELD = ContextVar("locked_recipe", default="")  # the tag of the recipe whose lock this flow holds


@dataclass(frozen=True)
class LockedRecipe:
    """A recipe on which no other flow is working."""

    recipe: Recipe
    workspace: Workspace


@contextmanager
def lock_recipe(recipe: str, overrides: Sequence[str], folder: str | None) -> Iterator[LockedRecipe]:
    """Read the recipe and take its lock, or raise Busy. A subflow reuses its parent's lock."""
    settings = find_recipe(recipe, overrides)
    workspace = Workspace.at(folder)
    name = settings.name
    tag = workspace.tag(name)
    if _HELD.get() == tag:
        yield LockedRecipe(settings, workspace)
        return
    name_flow_run(f"{name}: {(flow_run.flow_name or '').partition('-')[2] or 'run'}")
    # The file lock comes before the slow imports, so that a run that must give way does so at once.
    with workspace.naming_a_full_disk(), workspace.exclusive(name):
        from rlhf_core.generation.servers.process import release_servers
        from rlhf_pipeline.artifacts.runs.opening import close_abandoned
        from rlhf_pipeline.artifacts.store.lease import exclusive
        from rlhf_pipeline.artifacts.upkeep.repairs import check_store, with_stored_base
        from rlhf_pipeline.artifacts.upkeep.spare_candidates import note_keep_candidates
        from rlhf_pipeline.flows.sources import recipe_in_workspace
        from rlhf_pipeline.tasks.traces import copy_traces
        from rlhf_pipeline.tasks.wiring.context import Destination

        workspace.keep_reserve()
        with exclusive(workspace, name), remote_code(trusted=settings.trust_remote_code), tags(tag):
            close_abandoned(workspace, name)
            check_store(workspace, name)
            note_keep_candidates(workspace, name, settings.storage.keep_candidates)
            settings = with_stored_base(workspace, settings)
            try_in_prefect(lambda: _crash_open_runs(tag))
            try_in_prefect(lambda: _claim(tag))
            token = _HELD.set(tag)
            try:
                copy = partial(copy_traces, Destination(workspace, name, settings.experiment or name))
                yield LockedRecipe(recipe_in_workspace(workspace, settings, copy), workspace)
            except Exception as error:
                _show_failure(workspace, name, error)
                raise
            finally:
                _HELD.reset(token)
                release_servers()


def _show_failure(workspace: Workspace, name: str, error: Exception) -> None:
    """Write the Summary of a run that ends in an error, which nothing that goes wrong here may hide."""
    from rlhf_pipeline.flows.standing import show_standing

    waits = isinstance(error, WaitingForLabels)
    note = cause_of(error) if waits else f"The run failed. {cause_of(error)}"
    with suppress(Exception):
        try_in_prefect(lambda: show_standing(workspace, name, note, ends_waiting=waits))


@retry(
    retry=retry_if_exception(lambda error: isinstance(error, Busy) and is_scheduled()),
    wait=wait_fixed(SECONDS_BETWEEN_TRIES),
)
def run_locked(recipe: str, overrides: Sequence[str], folder: str | None, play: Callable[[LockedRecipe], Any]) -> Any:
    """Call `play` under the recipe's lock.

    If the lock is taken, a run that was started by hand raises Busy. A scheduled run is skipped if a round holds it,
    since that round does its job, and otherwise waits.
    """
    try:
        with lock_recipe(recipe, overrides, folder) as locked:
            return play(locked)
    except Busy:
        if not (is_scheduled() and _a_round_is_running(Workspace.at(folder).tag(find_recipe(recipe, overrides).name))):
            raise
    message = "Skipped: a round of this recipe is still running."
    say(message)
    return ended("skipped", message)


def is_scheduled() -> bool:
    return "auto-scheduled" in flow_run.tags


def _a_round_is_running(tag: str) -> bool:
    flows = filters.FlowFilter.model_validate({"name": {"any_": ["rlhf", "rlhf-round"]}})
    with get_client(sync_client=True) as client:
        runs = filters.FlowRunFilter.model_validate(_open_with(tag))
        return bool(client.read_flow_runs(flow_filter=flows, flow_run_filter=runs))


def _open_with(tag: str) -> dict[str, Any]:
    """Prefect's filter for the runs that have this tag and have not ended."""
    return {"tags": {"all_": [tag]}, "state": {"type": {"any_": [StateType.PENDING, StateType.RUNNING]}}}


def _claim(tag: str) -> None:
    """Tag this flow run as the one that holds the lock."""
    with get_client(sync_client=True) as client:
        client.update_flow_run(flow_run.id, tags={*flow_run.tags, tag})


def _crash_open_runs(tag: str) -> None:
    """Mark as crashed the runs that a dead process left open. Only a holder of the lock gets the tag, so any other
    run that has it is dead.
    """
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
    """Prefect's hook for a crashed or cancelled flow run: close what it left open.

    The hook is called in the serving process, where loading MLflow would cost memory for good. So it starts another.
    """
    if run.deployment_id:
        given = run.parameters
        arguments = [given["recipe"], given.get("workspace") or "", *given.get("overrides", ())]
        subprocess.run([sys.executable, "-P", "-m", __name__, *arguments], check=False)


def _tidy(recipe: str, folder: str, *overrides: str) -> None:
    from rlhf_pipeline.artifacts.runs.opening import close_abandoned
    from rlhf_pipeline.artifacts.store.lease import exclusive
    from rlhf_pipeline.flows.standing import show_standing

    name = find_recipe(recipe, overrides).name
    workspace = Workspace.at(folder)
    with exclusive(workspace, name):
        close_abandoned(workspace, name)
        _crash_open_runs(workspace.tag(name))
        show_standing(workspace, name, "The run was cancelled, or it crashed. The next continues from its checkpoint.")


if __name__ == "__main__":
    with suppress(RlhfError):  # if the lock is taken, its holder has closed them
        _tidy(*sys.argv[1:])

"""The commands that set up and look after a project: `init`, `up`, `promote`, `approve`, `reject` and `gc`."""

import json as json_text
import os
from contextlib import ExitStack
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import Busy, InputError, brief
from rlhf_core.runtime.console import say
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.display import print_line, print_table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, Overrides, WorkspaceOption, check_name

if TYPE_CHECKING:
    from rlhf_pipeline.artifacts.upkeep.garbage import Garbage

STARTER = Path(__file__).with_name("starter.txt")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def init(
    file: Annotated[Path, Parameter(help="A new file. Default: recipe.yaml.")] = Path("recipe.yaml"),
    /,
    *,
    name: Annotated[str, Parameter(help="Names its versions. Default: my-model.")] = "my-model",
    model: Annotated[str, Parameter(help="The policy. Default: a small chat model.")] = SMALL_MODEL,
    preferences: Annotated[str, Parameter(help="Your votes. Default: votes.jsonl.")] = "votes.jsonl",
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Write a commented recipe to start from."""
    check_name(name)
    values = {
        "name": name,
        "model": _relative_to_recipe(model, file),
        "preferences": _relative_to_recipe(preferences, file),
    }
    # A JSON string is also a YAML string, with any special characters escaped.
    quoted = {key: json_text.dumps(value, ensure_ascii=False) for key, value in values.items()}
    template = Template(STARTER.read_text(encoding="utf-8"))
    try:
        with file.open("x", encoding="utf-8") as recipe_file:
            recipe_file.write(template.substitute(quoted))
    except FileExistsError:
        raise InputError(f"{file} exists. Name a new file, so that nothing is overwritten.") from None
    except OSError as error:
        raise InputError(f"{file} could not be written ({brief(error)}).") from error
    message = f"Wrote {file}. Check your votes with `rlhf data check`, and then start it with `rlhf run {file}`."
    return Output.with_message({"path": str(file.resolve())}, message)


def _relative_to_recipe(source: str, recipe_file: Path) -> str:
    """Rewrite a path that exists so that it starts from the recipe's folder. Anything else, such as a Hub id, stays."""
    if Path(source).exists():
        return os.path.relpath(source, recipe_file.parent)
    return source


def up(
    recipes: Annotated[list[str] | None, Parameter(help="Default: those served before, else `demo`.")] = None,
    /,
    *,
    overrides: Overrides = (),
    prefect_port: Annotated[int | None, Parameter(help="Default: the last used, else 4200. 0 is any.")] = None,
    mlflow_port: Annotated[int | None, Parameter(help="Default: the last used, else 5000. 0 is any.")] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Serve the Prefect UI, the MLflow UI and the recipes' schedules, until Ctrl-C."""
    from rlhf_pipeline.artifacts.store.links import last_ports
    from rlhf_pipeline.flows.servers import stack

    store = Workspace.at(workspace)
    ports = last_ports(store)
    if prefect_port is not None:
        ports["prefect"] = prefect_port
    if mlflow_port is not None:
        ports["mlflow"] = mlflow_port
    stack.up(store, recipes or (), ports, overrides)
    return Output.json_only({})


def promote(
    ref: Annotated[str, Parameter(help="A policy, such as `demo/policy:2`. An earlier one rolls back.")],
    /,
    *,
    reason: Annotated[str | None, Parameter(help="Kept in the ledger.")] = None,
    by: Annotated[str, Parameter(help="Who decides. Default: your account's name.")] = "",
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Make a policy the champion by hand, with no test. It is recorded."""
    done = _decide("promote", workspace, policy=ref, reason=reason or "", by=by)
    previous = "already" if done["previous"] == done["policy"] else done["previous"]
    message = f"The champion is {done['policy']}. It was {previous}."
    return Output.with_message({"champion": done["policy"], "previous": done["previous"]}, message)


NameArgument = Annotated[str, Parameter(help="The candidate, such as `demo/policy:2`, or only its recipe's name.")]
ByOption = Annotated[str, Parameter(help="The person who decides.")]
ReasonOption = Annotated[str, Parameter(help="Kept in the ledger.")]


def approve(
    name: NameArgument,
    /,
    *,
    by: ByOption,
    reason: ReasonOption,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Make the candidate that awaits approval the champion."""
    return _review(workspace, name, by, reason, "approve")


def reject(
    name: NameArgument,
    /,
    *,
    by: ByOption,
    reason: ReasonOption,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Turn down the candidate that awaits approval. The champion stays."""
    return _review(workspace, name, by, reason, "reject")


def _review(workspace: Path | None, named: str, by: str, reason: str, decision: str) -> Output:
    name, is_a_reference, _ = named.partition("/")
    candidate = named if is_a_reference else ""
    done = _decide("review", workspace, name=name, candidate=candidate, decision=decision, by=by, reason=reason)
    if decision == "approve":
        return Output.with_message(done, f"The champion is {done['policy']}.")
    return Output.with_message(done, f"{done['policy']} is rejected, and the champion stays.")


def _decide(flow: str, folder: Path | None, **parameters: str) -> dict[str, Any]:
    from rlhf_pipeline.flows.launch import run_decision

    return run_decision(flow, Workspace.at(folder), **parameters)


def gc(
    name: Annotated[str | None, Parameter(help="A recipe's name. Default: all, and downloads too.")] = None,
    /,
    *,
    yes: Annotated[bool, Parameter(help="Remove what is listed. Without it, nothing changes.")] = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """List the optimiser state, checkpoints and candidates' weights that may go; with `--yes`, remove them."""
    garbage = _collect_garbage(Workspace.at(workspace), name, delete=yes)
    total_bytes = sum(item.size for item in garbage)

    def show(console: Console) -> None:
        if not garbage:
            print_line(console, "There is nothing to remove.")
            return
        print_table(console, ["MB", "What"], [(f"{item.size / 1e6:,.1f}", item.what) for item in garbage])
        total = f"{total_bytes / 1e6:,.1f} MB"
        print_line(console, f"Removed {total}." if yes else f"`--yes` removes these {total}.")

    items = [{"what": item.what, "bytes": item.size} for item in garbage]
    return Output({"items": items, "bytes": total_bytes, "removed": yes}, show)


def _collect_garbage(workspace: Workspace, name: str | None, delete: bool) -> "list[Garbage]":
    """Return what can be removed for one recipe name, or for all. With `delete`, also remove it."""
    from rlhf_pipeline.artifacts.store.lease import exclusive
    from rlhf_pipeline.artifacts.upkeep.garbage import downloads, find_garbage
    from rlhf_pipeline.artifacts.versions.registry import Registry

    if delete:
        workspace.release_reserve()
    garbage: list[Garbage] = []
    # All recipes share the downloads, so those go only when every recipe is locked.
    all_locked = name is None
    with ExitStack() as locks:
        for recipe_name in Registry(workspace).require_names(name):
            try:
                locks.enter_context(exclusive(workspace, recipe_name))
                garbage += find_garbage(workspace, recipe_name)
            except Busy:
                all_locked = False
                say(f"'{recipe_name}' is left alone: another command is working on it.")
        if all_locked:
            garbage += downloads(workspace)
        if delete:
            for item in garbage:
                item.delete()
    return garbage

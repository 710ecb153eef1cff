"""`init`, `up`, `promote` and `gc`."""

import getpass
import json as json_text
import os
from contextlib import ExitStack
from pathlib import Path
from string import Template
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.console import say
from rlhf_core.errors import Busy, InputError, brief
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.display import line, table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption, check_name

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
    paths = {"model": model, "preferences": preferences}
    values = {key: os.path.relpath(own, file.parent) if Path(own).exists() else own for key, own in paths.items()}
    quoted = {key: json_text.dumps(own, ensure_ascii=False) for key, own in (values | {"name": name}).items()}
    try:
        with file.open("x", encoding="utf-8") as written:
            written.write(Template(STARTER.read_text(encoding="utf-8")).substitute(quoted))
    except FileExistsError:
        raise InputError(f"{file} exists. Name a new file, so that nothing is overwritten.") from None
    except OSError as error:
        raise InputError(f"{file} could not be written ({brief(error)}).") from error
    text = f"Wrote {file}. Check your votes with `rlhf data check`, and then start it with `rlhf run {file}`."
    return Output({"path": str(file.resolve())}, lambda console: line(console, text))


def up(
    recipes: Annotated[list[str] | None, Parameter(help="Default: those served before, else `demo`.")] = None,
    /,
    *,
    prefect_port: Annotated[int | None, Parameter(help="Default: the last used, else 4200. 0 is any.")] = None,
    mlflow_port: Annotated[int | None, Parameter(help="Default: the last used, else 5000. 0 is any.")] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Serve the Prefect UI, the MLflow UI and the recipes' schedules, until Ctrl-C."""
    from rlhf_pipeline.artifacts.links import last_ports
    from rlhf_pipeline.flows import stack

    place, given = Workspace.at(workspace), {"prefect": prefect_port, "mlflow": mlflow_port}
    stack.up(place, recipes or (), last_ports(place) | {name: port for name, port in given.items() if port is not None})
    return Output({}, lambda console: None)


def promote(
    ref: Annotated[str, Parameter(help="A policy, such as `demo/policy:2`. An earlier one rolls back.")],
    /,
    *,
    reason: Annotated[str | None, Parameter(help="Kept in the ledger.")] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Make a policy the champion by hand, with no test. It is recorded."""
    from rlhf_pipeline.artifacts import promotion

    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = "Someone"
    done = promotion.promote(Workspace.at(workspace), ref, user, reason)
    text = f"The champion is {done.policy}. It was {'already' if done.previous == done.policy else done.previous}."
    return Output({"champion": done.policy, "previous": done.previous}, lambda console: line(console, text))


def gc(
    name: Annotated[str | None, Parameter(help="A recipe's name. Default: all, and downloads too.")] = None,
    /,
    *,
    yes: Annotated[bool, Parameter(help="Remove what is listed. Without it, nothing changes.")] = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """List old optimiser state and checkpoints that no version needs; with `--yes`, remove them."""
    from rlhf_pipeline.artifacts.garbage import downloads, find_garbage
    from rlhf_pipeline.artifacts.lease import exclusive
    from rlhf_pipeline.artifacts.registry import Registry

    place = Workspace.at(workspace)
    if yes:
        place.release_reserve()
    names, found = Registry(place).require_names(name), []
    with ExitStack() as stack:
        everything = name is None
        for each in names:
            try:
                stack.enter_context(exclusive(place, each))
                found += find_garbage(place, each)
            except Busy:
                everything = False
                say(f"'{each}' is left alone: another command is working on it.")
        found += downloads(place) if everything else []
        for garbage in found if yes else ():
            garbage.delete()
    total = sum(garbage.size for garbage in found)

    def show(console: Console) -> None:
        if not found:
            return line(console, "There is nothing to remove.")
        console.print(table(["MB", "What"], [(f"{own.size / 1e6:,.1f}", own.what) for own in found]))
        line(console, f"Removed {total / 1e6:,.1f} MB." if yes else f"`--yes` removes these {total / 1e6:,.1f} MB.")

    items = [{"what": own.what, "bytes": own.size} for own in found]
    return Output({"items": items, "bytes": total, "removed": yes}, show)

"""The command `data erase`, which takes one user's text out of a workspace."""

import re
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.display import print_line, print_table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption


def erase(
    user: Annotated[str, Parameter(help="The user's id as your logs have it, or its stored pseudonym.")],
    /,
    *,
    yes: Annotated[bool, Parameter(help="Erase what is listed. Without it, nothing changes.")] = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """List where one user's text is stored, and which models learned from it; with `--yes`, erase the text."""
    from rlhf_core.data.privacy.redaction import pseudonym
    from rlhf_pipeline.artifacts.store.connection import is_empty
    from rlhf_pipeline.artifacts.store.lease import exclusive
    from rlhf_pipeline.artifacts.upkeep.erasure import erase_user
    from rlhf_pipeline.artifacts.versions.registry import Registry

    store = Workspace.at(workspace)
    if not user.strip():
        raise InputError("Give the id of the user to erase.")
    if is_empty(store):
        raise InputError(f"Nothing is stored in {store.root}. Check `--workspace`.")
    stored_as = user if re.fullmatch(r"id-[0-9a-f]{16}", user) else pseudonym(user)
    with ExitStack() as locks:
        for name in Registry(store).names() if yes else ():
            locks.enter_context(exclusive(store, name))
        erased = erase_user(store, stored_as, delete=yes)

    def show(console: Console) -> None:
        others = {"Traces in MLflow": erased.traces, "Tables and reports": erased.files}
        others["Items to label, and judges' replies"] = erased.items
        rows = [(where, count) for where, count in (erased.versions | others).items() if count]
        if not rows:
            print_line(console, "Nothing of this user is stored." + (" Later rounds will leave them out." * yes))
            return
        print_table(console, ["Where", "Records"], rows)
        models = ", ".join(erased.models)
        print_line(
            console,
            f"These models may have learned from it, and stay: {models}."
            if models
            else "No model has learned from it.",
        )
        done = "It is erased, and later rounds leave this user out. Your own logs and exports are as they were."
        print_line(console, done if yes else "`--yes` erases it for good. An open round's stage then starts again.")

    return Output({"user": stored_as, **asdict(erased), "erased": yes}, show)

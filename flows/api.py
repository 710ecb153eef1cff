"""Running the loop from Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def run(
    recipe: str | Path, *, overrides: Sequence[str] = (), more: int | None = None, workspace: str | Path | None = None
) -> dict[str, Any]:
    """Do what `rlhf run` does, and return what it prints under `--json`.

    `recipe` is a YAML file or a bundled name. Each override is `a.b=c`, as for `--set`. `more` runs that many further
    rounds, whatever the recipe's `rounds` says.

    Raises `rlhf_core.InputError` for bad input, and `rlhf_core.RlhfError` for any other failure that has a
    named cause, such as the gate's refusal.
    """
    # Imported here, so that importing the package stays quick.
    from rlhf_pipeline.flows.launch import launch

    return launch("iterate", recipe, overrides, workspace, more=more)

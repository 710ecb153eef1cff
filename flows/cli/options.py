"""Options that several commands share, and what a command returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import InputError, RlhfError

WorkspaceOption = Annotated[
    Path | None, Parameter(help="Where everything is stored. Default: $RLHF_WORKSPACE, else ./rlhf-workspace.")
]
JsonOption = Annotated[bool, Parameter(help="Print one JSON object; progress goes to standard error.")]
RecipeArgument = Annotated[str, Parameter(help="A YAML file, or a bundled name such as `demo`.")]
Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", help="`a.b=c`: a recipe key for this command. May be repeated.")
]
ScorerArgument = Annotated[str, Parameter(help="A reference, a folder, a Hub id, `FILE.py:FUNCTION` or `JUDGE.yaml`.")]
# `main` acts on it, for the whole command.
TrustOption = Annotated[bool, Parameter(help="Let the models run the Python code that comes with them.")]
LabelOption = Annotated[str | None, Parameter(help="For a classifier with several classes, the one to score.")]


def check_name(name: str) -> None:
    from rlhf_core.settings import require_name

    try:
        require_name(name)
    except ValueError as error:
        raise InputError(f"--name: {error}") from None


@dataclass(frozen=True)
class Output:
    data: dict[str, Any]  # under --json
    show: Callable[[Console], None]  # otherwise
    error: RlhfError | None = None  # a stop that still has results to show

"""Options that several commands share, and what a command returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import InputError, RlhfError
from rlhf_pipeline.flows.cli.display import print_line

WorkspaceOption = Annotated[
    Path | None, Parameter(help="Where everything is stored. Default: $RLHF_WORKSPACE, else ./rlhf-workspace.")
]
JsonOption = Annotated[bool, Parameter(help="Print one JSON object; progress goes to standard error.")]
RecipeArgument = Annotated[str, Parameter(help="A YAML file, or a bundled name such as `demo`.")]
Overrides = Annotated[
    tuple[str, ...], Parameter(name="--set", help="`a.b=c`: a recipe key for this command. May be repeated.")
]
ScorerArgument = Annotated[str, Parameter(help="A reference, a folder, a Hub id, `FILE.py:FUNCTION` or `JUDGE.yaml`.")]
# Commands only declare this option. `main.py` reads it, and applies it to every model that the command loads.
TrustOption = Annotated[bool, Parameter(help="Let the models run the Python code that comes with them.")]
LabelOption = Annotated[str | None, Parameter(help="For a classifier with several classes, the one to score.")]


def check_name(name: str) -> None:
    """Raise `InputError` unless the value of `--name` is a valid recipe name."""
    from rlhf_core.settings import require_name

    try:
        require_name(name)
    except ValueError as error:
        raise InputError(f"--name: {error}") from None


@dataclass(frozen=True)
class Output:
    """A command's result, in both of the forms that `main.py` may print."""

    data: dict[str, Any]  # printed under --json
    show: Callable[[Console], None]  # called otherwise, to print the result for a person
    error: RlhfError | None = None  # why the command stopped early; it sets the exit code

    @classmethod
    def with_message(cls, data: dict[str, Any], message: str) -> Self:
        """Return a result that a person sees as one message."""
        return cls(data, lambda console: print_line(console, message))

    @classmethod
    def json_only(cls, data: dict[str, Any], error: RlhfError | None = None) -> Self:
        """Return a result that prints nothing but its error, unless `--json` is given."""
        return cls(data, lambda console: None, error)

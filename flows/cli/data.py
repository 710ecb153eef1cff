"""`data check` and `data import`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.display import line, percent, table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption

FileArgument = Annotated[Path, Parameter(help="A preference file.")]


def check(file: FileArgument, /, *, workspace: WorkspaceOption = None, json: JsonOption = False) -> Output:
    """Read and describe a preference file. Nothing is stored."""
    from rlhf_core.data.preferences import count_preferences, read_preferences

    reading = read_preferences(file)
    counts = asdict(count_preferences(reading.records)) | {"skipped": len(reading.skipped)}

    def show(console: Console) -> None:
        cells = counts | {"longer_wins": percent(counts["longer_wins"])}
        console.print(table([name.replace("_", " ").capitalize() for name in cells], [list(cells.values())]))
        if reading.skipped:
            line(console, reading.describe_skipped())

    return Output(counts | {"skipped_rows": [asdict(row) for row in reading.skipped]}, show)


def import_file(
    file: FileArgument,
    /,
    *,
    name: Annotated[str, Parameter(help="Stored as NAME/preferences. A recipe of this name learns from it.")],
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Store a preference file as a version."""
    from rlhf_core.data.rows import require_file
    from rlhf_core.settings import require_name

    try:
        require_name(name)
    except ValueError as error:
        raise InputError(f"--name: {error}") from None
    require_file(file)
    from rlhf_pipeline.tasks import preferences
    from rlhf_pipeline.tasks.job import Place

    with (place := Workspace.at(workspace)).exclusive(name):
        ref = preferences.import_file(Place(place, name, name, 0, None), file)
    return Output({"ref": ref}, lambda console: line(console, ref))

"""`data check`, `data import` and `data export`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import InputError, brief
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.display import line, percent, table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption, check_name

if TYPE_CHECKING:
    from rlhf_core.data.description import Description
    from rlhf_core.data.settings import PreferenceSource

FileArgument = Annotated[str, Parameter(help="A preference file, a folder of them, or a Hub data set.")]
SHOWN_ANNOTATORS = 20


@Parameter(name="*", group="Reading")
@dataclass(frozen=True)
class ReadingOptions:
    column: Annotated[tuple[str, ...], Parameter(help="`ROLE=NAME`, such as `winner=Pick`. May be repeated.")] = ()
    winner_values: Annotated[
        str | None, Parameter(help="What each value means, such as `0=a,1=b,2=tie`.", allow_leading_hyphen=True)
    ] = None
    voters: Annotated[Literal["person", "model", "unknown"], Parameter(help="Who gave the votes.")] = "unknown"
    criterion: Annotated[str | None, Parameter(help="What they judged, for votes that do not say.")] = None
    encoding: Annotated[str | None, Parameter(help="Of a text file. Default: found from its bytes.")] = None
    sheet: Annotated[str | None, Parameter(help="Of a workbook.")] = None
    subset: Annotated[str | None, Parameter(help="The configuration of a Hub data set.")] = None
    split: Annotated[str, Parameter(help="Of a Hub data set. Default: train.")] = "train"

    def source(self, file: str) -> "PreferenceSource":
        from pydantic import ValidationError

        from rlhf_core.data.settings import PreferenceSource
        from rlhf_core.settings import describe_errors

        named: dict[str, list[str]] = {}
        for role, equals, name in (text.partition("=") for text in self.column):
            if not equals:
                raise InputError(f"--column {role} is not of the form ROLE=NAME.")
            named.setdefault(role.strip(), []).append(name)
        meanings = [text.rpartition("=") for text in self.winner_values.split(",")] if self.winner_values else []
        values: dict[str, Any] = {name: value for name, value in vars(self).items() if name != "column"}
        values["columns"] = {role: names[0] if len(names) == 1 else names for role, names in named.items()}
        values["winner_values"] = {value.strip(): meaning.strip().lower() for value, _, meaning in meanings}
        try:
            return PreferenceSource(source=file, **values)
        except ValidationError as error:
            raise InputError(describe_errors(error)) from None


AS_FOUND = ReadingOptions()


def check(
    file: FileArgument,
    /,
    *,
    how: ReadingOptions = AS_FOUND,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Read and describe preferences. Nothing is stored."""
    from rlhf_core.data.description import describe
    from rlhf_core.data.preferences import read_preferences

    reading = read_preferences(how.source(file))
    found = describe(reading.records)

    def show(console: Console) -> None:
        _show_description(console, found, len(reading.skipped))
        for remark in reading.remarks():
            line(console, remark)

    rest = {"skipped": len(reading.skipped), "skipped_rows": list(map(asdict, reading.skipped)), "notes": reading.notes}
    return Output(asdict(found) | rest, show)


def _show_description(console: Console, found: "Description", skipped: int) -> None:
    def lean(rate: float | None, what: str) -> str:
        return f"a reward model may learn {what} alone" if rate is not None and abs(rate - 0.5) > 0.15 else ""

    rows = [
        ("Comparisons", f"{found.comparisons:,}", ""),
        ("Votes", f"{found.votes:,}", ", ".join(f"{kind}: {count:,}" for kind, count in found.voters.items())),
        ("Pairs with a winner", f"{found.pairs:,}", "over all votes"),
        ("Ties", f"{found.ties:,}", ""),
        ("Rows left out", f"{skipped:,}", ""),
        ("Longer answer wins", percent(found.longer_wins), lean(found.longer_wins, "length")),
        ("First answer wins", percent(found.first_wins), "far from 50% is position bias, unless the file is sorted"),
        ("Identical answers", f"{found.identical:,}", "training leaves these pairs out"),
        ("Empty answers", f"{found.empty:,}", "kept"),
        ("Duplicate votes", f"{found.duplicates:,}", "kept"),
        ("Contradictions", f"{found.contradictions:,}", "pairs with a vote for each side"),
        ("Agreement", percent(found.agreement), "between votes that name a winner"),
        ("Agreement with ties", percent(found.agreement_with_ties), ""),
    ]
    console.print(table(["Measure", "Value", ""], [row for row in rows if row[1] is not None]))
    if len(found.annotators) > 1:
        busiest = sorted(found.annotators.items(), key=lambda item: -item[1].votes)[:SHOWN_ANNOTATORS]
        console.print(
            table(["Annotator", "Votes", "Agreement"], [(n, a.votes, percent(a.agreement)) for n, a in busiest])
        )
        if len(found.annotators) > SHOWN_ANNOTATORS:
            line(console, f"`--json` lists all {len(found.annotators):,} annotators.")


def import_file(
    file: FileArgument,
    /,
    *,
    name: Annotated[str, Parameter(help="Stored as NAME/preferences. A recipe of this name learns from it.")],
    how: ReadingOptions = AS_FOUND,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Store preferences as a version."""
    from rlhf_core.data.sources import require_source

    check_name(name)
    require_source(source := how.source(file))
    from rlhf_pipeline.artifacts.lease import exclusive
    from rlhf_pipeline.tasks.job import Place
    from rlhf_pipeline.tasks.preferences import import_source

    with exclusive(place := Workspace.at(workspace), name):
        ref = import_source(Place(place, name, name, 0, None), source)
    return Output({"ref": ref}, lambda console: line(console, ref))


def export(
    ref: Annotated[str, Parameter(help="Such as `demo/preferences@latest`.")],
    file: Annotated[Path, Parameter(help="A new file: `.jsonl` for TRL, `.json` for Label Studio, or `.csv`.")],
    /,
    *,
    form: Annotated[
        Literal["trl", "label-studio", "csv"] | None, Parameter(name="--format", help="Default: by the file's suffix.")
    ] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Write stored preferences for TRL, Label Studio or a spreadsheet."""
    from rlhf_core.data.export import BY_SUFFIX, export_comparisons

    if (form := form or BY_SUFFIX.get(file.suffix.lower())) is None:
        raise InputError(f"{file} does not end in {', '.join(BY_SUFFIX)}. Rename it, or give `--format`.")
    if file.exists():
        raise InputError(f"{file} exists. Export to a new file, so that nothing is overwritten.")
    from rlhf_pipeline.artifacts.registry import Registry
    from rlhf_pipeline.tasks.preferences import load_comparisons

    registry = Registry(Workspace.at(workspace))
    ref = registry.get(ref, "preferences").ref
    try:
        done = export_comparisons(load_comparisons(registry, ref), file, form)
    except OSError as error:
        raise InputError(f"{file} could not be written ({brief(error)}).") from error
    text = f"Wrote {done.rows:,} rows to {file}."
    text += f" Left out {done.left_out:,} pair(s) with no majority." * bool(done.left_out)
    return Output({"ref": ref, "path": str(file.resolve()), **asdict(done)}, lambda console: line(console, text))

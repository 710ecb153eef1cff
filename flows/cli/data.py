"""The commands `data check`, `data import` and `data export`, which work on preference files."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import InputError, brief
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.display import excerpt, percent, print_line, print_table
from rlhf_pipeline.flows.cli.options import JsonOption, Output, WorkspaceOption, check_name

if TYPE_CHECKING:
    from rlhf_core.data.description import Description, ShownRow
    from rlhf_core.data.settings import PreferenceSource

FileArgument = Annotated[
    str, Parameter(help="A file of votes, a folder of them, a Hub data set or `mlflow:EXPERIMENT`.")
]
SHOWN_ANNOTATORS = 20
LENGTH_BIAS_MARGIN = 0.15  # how far from half the longer answer's win rate may be before it is remarked on


@Parameter(name="*", group="Reading")
@dataclass(frozen=True)
class ReadingOptions:
    # The flags that say how to read a preference file. Every command that reads one takes them all.
    column: Annotated[tuple[str, ...], Parameter(help="`ROLE=NAME`, such as `winner=Pick`. May be repeated.")] = ()
    winner_values: Annotated[
        str | None, Parameter(help="What each value means, such as `0=a,1=b,2=tie`.", allow_leading_hyphen=True)
    ] = None
    voters: Annotated[Literal["person", "model", "unknown"], Parameter(help="Who gave the votes.")] = "unknown"
    criterion: Annotated[str | None, Parameter(help="What they judged, for votes that do not say.")] = None
    good_from: Annotated[
        float | None, Parameter(help="The score from which an answer is good.", allow_leading_hyphen=True)
    ] = None
    encoding: Annotated[str | None, Parameter(help="Of a text file. Default: found from its bytes.")] = None
    sheet: Annotated[str | None, Parameter(help="Of a workbook.")] = None
    subset: Annotated[str | None, Parameter(help="The configuration of a Hub data set.")] = None
    split: Annotated[str, Parameter(help="Of a Hub data set. Default: train.")] = "train"
    data_dir: Annotated[str | None, Parameter(help="The folder of a Hub data set to read.")] = None
    prompt: Annotated[str | None, Parameter(help="The prompt of rows that have none.")] = None
    answers: Annotated[str | None, Parameter(help="A second file, with what was voted on.")] = None
    join: Annotated[str | None, Parameter(help="The id in both files, or `IN_VOTES=IN_ANSWERS`.")] = None

    where: Annotated[
        tuple[str, ...], Parameter(help="`COLUMN=VALUE`: keep only such rows. May be repeated, also for one column.")
    ] = ()
    feedback: Annotated[str | None, Parameter(help="The name of the feedback in a log. Default: people's.")] = None
    redact: Annotated[
        bool | None, Parameter(help="Give personal details stand-ins. Default: in logs.", negative="--no-redact")
    ] = None
    tracking_uri: Annotated[str | None, Parameter(help="The server of an `mlflow:` source.")] = None

    def source(self, file: str) -> "PreferenceSource":
        """Return the settings that a recipe would hold to read `file` with these options."""
        from pydantic import ValidationError

        from rlhf_core.data.settings import PreferenceSource
        from rlhf_core.settings import describe_errors

        settings: dict[str, Any] = {name: value for name, value in vars(self).items() if name != "column"}
        settings["columns"] = _parse_pairs(self.column, "--column", "ROLE=NAME")
        settings["where"] = _parse_pairs(self.where, "--where", "COLUMN=VALUE") or None
        settings["winner_values"] = _parse_winner_values(self.winner_values)
        try:
            return PreferenceSource(source=file, **settings)
        except ValidationError as error:
            raise InputError(describe_errors(error)) from None


DEFAULT_READING = ReadingOptions()


def _parse_pairs(flags: tuple[str, ...], option: str, form: str) -> dict[str, str | list[str]]:
    """Turn `KEY=VALUE` flags into each key's value, or its list of values if the key is repeated."""
    values_by_key: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, value = flag.partition("=")
        if not equals:
            raise InputError(f"{option} {key} is not of the form {form}.")
        values_by_key.setdefault(key.strip(), []).append(value)
    return {key: values[0] if len(values) == 1 else values for key, values in values_by_key.items()}


def _parse_winner_values(flag: str | None) -> dict[str, str]:
    """Turn `0=a,1=b` into `{"0": "a", "1": "b"}`."""
    if not flag:
        return {}
    meanings = {}
    for item in flag.split(","):
        value, _, meaning = item.rpartition("=")
        meanings[value.strip()] = meaning.strip().lower()
    return meanings


def check(
    file: FileArgument,
    /,
    *,
    reading_options: ReadingOptions = DEFAULT_READING,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Read and describe preferences. Nothing is stored."""
    from rlhf_core.data.description import describe, examples_of
    from rlhf_core.data.preferences import read_preferences
    from rlhf_core.data.privacy.redaction import count_details, in_words

    with readable(reading_options.source(file), Workspace.at(workspace)) as source:
        reading = read_preferences(source)
    details = count_details(reading.records)
    description = describe(reading.records)
    examples = examples_of(reading.records)

    def show(console: Console) -> None:
        _show_description(console, description, len(reading.skipped))
        _show_annotators(console, description)
        _show_examples(console, examples)
        for remark in reading.remarks():
            print_line(console, remark)
        if details:
            remedy = "`--redact` (in a recipe, `redact: true`) keeps them from the workspace and from judges"
            print_line(console, f"Personal details: {in_words(details)}. {remedy}.")

    result = {
        **asdict(description),
        "examples": [asdict(example) for example in examples],
        "personal_details": {kind.lower(): count for kind, count in details.items()},
        "skipped": len(reading.skipped),
        "skipped_rows": [asdict(row) for row in reading.skipped],
        "notes": reading.notes,
    }
    return Output(result, show)


@contextmanager
def readable(source: "PreferenceSource", workspace: Workspace) -> "Iterator[PreferenceSource]":
    """Yield a source that can be read in the block. MLflow is slow to import, so only `mlflow:` brings it in."""
    if source.experiment is None:
        yield source
        return
    from rlhf_pipeline.flows.sources import in_workspace, temporary_copier

    with temporary_copier(workspace) as copy:
        yield in_workspace(workspace, source, copy)


def _show_description(console: Console, description: "Description", skipped: int) -> None:
    """Print the counts and rates of a set of preferences, leaving out those that do not apply to it."""
    voter_counts = ", ".join(f"{kind}: {count:,}" for kind, count in description.voters.items())
    position_remark = "far from 50% is position bias, unless the file is sorted"
    length_remark = ""
    if description.longer_wins is not None and abs(description.longer_wins - 0.5) > LENGTH_BIAS_MARGIN:
        length_remark = "a reward model may learn length alone"

    rows = [
        ("Comparisons", f"{description.comparisons:,}", ""),
        ("Votes", f"{description.votes:,}", voter_counts),
        ("Pairs with a winner", f"{description.pairs:,}", "over all votes"),
        ("Ties", f"{description.ties:,}", ""),
        ("Ratings", f"{description.ratings:,}" if description.ratings else None, f"{description.good_ratings:,} good"),
        ("Rows left out", f"{skipped:,}", ""),
        ("Longer answer wins", percent(description.longer_wins), length_remark),
        ("First answer wins", percent(description.first_wins), position_remark),
        ("Identical answers", f"{description.identical:,}", "training leaves these pairs out"),
        ("Empty answers", f"{description.empty:,}", "kept"),
        ("Duplicate votes", f"{description.duplicates:,}", "kept"),
        ("Contradictions", f"{description.contradictions:,}", "pairs with a vote for each side"),
        ("Agreement", percent(description.agreement), "between votes that name a winner"),
        ("Agreement with ties", percent(description.agreement_with_ties), ""),
    ]
    measured_rows = [(measure, value, remark) for measure, value, remark in rows if value is not None]
    print_table(console, ["Measure", "Value", ""], measured_rows)


def _show_examples(console: Console, examples: "list[ShownRow]") -> None:
    """Print a few rows as they were understood, so that a column in the wrong role shows."""
    for number, example in enumerate(examples, 1):
        turns = [(turn["role"].capitalize(), excerpt(turn["content"])) for turn in example.prompt]
        answers = [(answer["verdict"], excerpt(answer["text"])) for answer in example.answers]
        print_table(console, [f"Example {number}", "As it was read"], [*turns, *answers])


def _show_annotators(console: Console, description: "Description") -> None:
    """Print the annotators who gave the most votes, if there is more than one annotator."""
    annotators = description.annotators
    if len(annotators) <= 1:
        return
    busiest = sorted(annotators, key=lambda name: -annotators[name].votes)[:SHOWN_ANNOTATORS]
    rows = [(name, annotators[name].votes, percent(annotators[name].agreement)) for name in busiest]
    print_table(console, ["Annotator", "Votes", "Agreement"], rows)
    if len(annotators) > SHOWN_ANNOTATORS:
        print_line(console, f"`--json` lists all {len(annotators):,} annotators.")


def import_file(
    file: FileArgument,
    /,
    *,
    name: Annotated[str, Parameter(help="Stored as NAME/preferences. A recipe of this name learns from it.")],
    reading_options: ReadingOptions = DEFAULT_READING,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Store preferences as a version."""
    from rlhf_core.data.formats.sources import require_source

    check_name(name)
    source = reading_options.source(file)
    require_source(source)

    # These are slow to import, so bad input is reported first.
    from rlhf_pipeline.artifacts.store.lease import exclusive
    from rlhf_pipeline.flows.sources import in_workspace
    from rlhf_pipeline.tasks.imports import import_by_hand
    from rlhf_pipeline.tasks.traces import copy_traces
    from rlhf_pipeline.tasks.wiring.context import Destination

    destination = Destination(Workspace.at(workspace), name, experiment=name)
    with exclusive(destination.workspace, name):
        source = in_workspace(destination.workspace, source, partial(copy_traces, destination))
        ref = import_by_hand(destination, source)
    return Output.with_message({"ref": ref}, ref)


def export(
    ref: Annotated[str, Parameter(help="Such as `demo/preferences@latest`.")],
    file: Annotated[Path, Parameter(help="A new file: `.jsonl` for TRL, `.json` for Label Studio, or `.csv`.")],
    /,
    *,
    file_format: Annotated[
        Literal["trl", "label-studio", "csv", "ratings"] | None,
        Parameter(name="--format", help="Default: by the file's suffix. `ratings` writes thumbs, as JSON lines."),
    ] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Write stored preferences for TRL, Label Studio or a spreadsheet."""
    from rlhf_core.data.export import BY_SUFFIX, export_comparisons

    file_format = file_format or BY_SUFFIX.get(file.suffix.lower())
    if file_format is None:
        raise InputError(f"{file} does not end in {', '.join(BY_SUFFIX)}. Rename it, or give `--format`.")
    if file.exists():
        raise InputError(f"{file} exists. Export to a new file, so that nothing is overwritten.")

    # These are slow to import, so bad input is reported first.
    from rlhf_pipeline.artifacts.versions.data import load_comparisons
    from rlhf_pipeline.artifacts.versions.registry import Registry

    registry = Registry(Workspace.at(workspace))
    ref = registry.get(ref, "preferences").ref
    comparisons = load_comparisons(registry, ref)
    try:
        exported = export_comparisons(comparisons, file, file_format)
    except OSError as error:
        raise InputError(f"{file} could not be written ({brief(error)}).") from error
    registry.note_export(ref)
    message = f"Wrote {exported.rows:,} rows to {file}."
    if exported.left_out:
        message += f" Left out {exported.left_out:,} pair(s) with no majority."
    ratings = sum(vote.good is not None for comparison in comparisons for vote in comparison.votes)
    if ratings and file_format != "ratings":
        message += f" Left out {ratings:,} rating(s), which `--format ratings` writes."
    return Output.with_message({"ref": ref, "path": str(file.resolve()), **asdict(exported)}, message)

"""The commands `eval-reward` and `compare`, which measure models outside a round and write a report."""

from typing import Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number
from rich.console import Console

from rlhf_pipeline.artifacts.store.references import is_reference
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.data import DEFAULT_READING, ReadingOptions
from rlhf_pipeline.flows.cli.display import percent, percent_with_interval, print_line, print_table
from rlhf_pipeline.flows.cli.options import (
    JsonOption,
    LabelOption,
    Output,
    Overrides,
    RecipeArgument,
    ScorerArgument,
    TrustOption,
    WorkspaceOption,
)


def eval_reward(
    model: ScorerArgument,
    /,
    *,
    data: Annotated[
        str, Parameter(help="A preference file, a Hub data set such as allenai/reward-bench, or a reference.")
    ],
    reading_options: ReadingOptions = DEFAULT_READING,
    label: LabelOption = None,
    probes: Annotated[int, Parameter(help="Answers to probe with. Default: 64.", validator=Number(gte=0))] = 64,
    trust_remote_code: TrustOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Measure a reward model or any judge against preferences, and write its report."""
    from rlhf_core.data.formats.sources import require_source
    from rlhf_pipeline.flows.launch import run_flow
    from rlhf_pipeline.flows.recipes import find_judge

    # Check the model and the data here, so that a mistake is reported before anything slow starts.
    find_judge(model, label)
    source = reading_options.source(data)
    if not is_reference(data):
        require_source(source)

    result = run_flow(
        "eval_reward",
        Workspace.at(workspace),
        probes=probes,
        model=model,
        data=data,
        label=label,
        reading=source.options,
    )
    return Output(result, lambda console: _show_reward_evaluation(console, result))


def _show_reward_evaluation(console: Console, result: dict[str, Any]) -> None:
    """Print a reward model's summary, its scores on the parts of the data, and how it reacts to the probes."""
    print_line(console, result["summary"])
    _show_rates(console, ["Subset", "Score"], result["subsets"])
    _show_rates(console, ["RewardBench section", "Score"], result["sections"])
    _show_rates(console, ["Probe", "The score rises"], result["probes"])
    if result["sections"]:
        print_line(console, f"RewardBench score: {result['score']:.1%}")
    if result["missing"]:
        count = len(result["missing"])
        print_line(console, f"{count} RewardBench subsets are missing, so this is not the published score.")


def _show_rates(console: Console, columns: list[str], rates: dict[str, float] | None) -> None:
    """Print a table of names and percentages, unless it would be empty."""
    if rates:
        print_table(console, columns, [(name, percent(rate)) for name, rate in rates.items()])


def compare(
    models: Annotated[list[str], Parameter(help="References, folders or Hub ids. The first is the baseline.")],
    /,
    *,
    recipe: RecipeArgument,
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Have the recipe's gold judge compare policies on its test prompts, and write their report."""
    from rlhf_pipeline.flows.launch import launch

    result = launch("compare", recipe, overrides, workspace, models=models)
    return Output(result, lambda console: _show_comparison(console, result))


def _show_comparison(console: Console, result: dict[str, Any]) -> None:
    """Print the verdict, each policy's rating, each pair's win rates, and any failed guards and alarms."""
    print_line(console, result["verdict"])

    rating_rows = []
    for name, rating in result["ratings"].items():
        low, high = result["rating_intervals"][name]
        rating_rows.append((name, f"{rating:.0f} ({low:.0f} to {high:.0f})"))
    print_table(console, ["Policy", "Rating"], rating_rows)

    pair_rows = []
    for pair in result["pairs"]:
        wins = percent_with_interval(pair["win_rate"], pair["interval"])
        at_equal_length = percent_with_interval(pair["length_controlled_win_rate"], pair["length_controlled_interval"])
        pair_rows.append((pair["a"], pair["b"], wins, at_equal_length))
    print_table(console, ["Policy", "Against", "Wins", "At equal length"], pair_rows)

    for name, failures in result["guard_failures"].items():
        if failures:
            print_line(console, f"{name} fails a guard: {'; '.join(failures)}.")
    for name in result["guards_unchecked"]:
        print_line(console, f"{name} has another vocabulary than the baseline, so only its suites are checked.")
    for alarm in result["alarms"]:
        print_line(console, f"Alarm {alarm['name']} for {alarm['where']}: {alarm['message']}")
    print_line(console, f"Gold: {result['gold']}")

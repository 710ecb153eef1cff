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
    *others: Annotated[str, Parameter(help="Further judges, to rank with it. Any may be a file of a judge's votes.")],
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
    from rlhf_pipeline.flows.recipes import find_judge_or_votes

    # Check the model and the data here, so that a mistake is reported before anything slow starts.
    for judge in (model, *others):
        find_judge_or_votes(judge, label)
    source = reading_options.source(data)
    if not is_reference(data):
        require_source(source)

    result = run_flow(
        "eval_reward",
        Workspace.at(workspace),
        probes=probes,
        model=model,
        others=others,
        data=data,
        label=label,
        reading=source.options,
    )
    show = _show_ranking if "ranking" in result else _show_reward_evaluation
    return Output(result, lambda console: show(console, result))


def _show_ranking(console: Console, result: dict[str, Any]) -> None:
    """Print the judges from the best down, each with how far it is behind the best."""
    rows = []
    for place, judge in enumerate(result["ranking"]):
        accuracy = judge["accuracy"]
        own = percent_with_interval(accuracy["value"], [accuracy["low"], accuracy["high"]])
        behind = percent_with_interval(judge["behind"], judge["behind_interval"]) if place else None
        rows.append((judge["name"], own, behind))
    print_table(console, ["Judge", "Accuracy", "Behind the best by"], rows)
    pairs = result["ranking"][0]["accuracy"]["count"]
    print_line(console, f"On {pairs:,} pairs. A judge is clearly behind only if its last interval is above 0.")
    for name, shown in result["judges"].items():
        print_line(console, f"{name}: {shown['summary']} Report: {shown['report']}")


def _show_reward_evaluation(console: Console, result: dict[str, Any]) -> None:
    """Print a reward model's summary, its scores on the parts of the data, and how it reacts to the probes."""
    print_line(console, " ".join([result["summary"], *result["notes"]]))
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
    models: Annotated[list[str], Parameter(help="References, folders, Hub ids or RIVAL.yaml. The baseline first.")],
    /,
    *,
    recipe: RecipeArgument,
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Have the recipe's gold judge compare policies on its test prompts, and write their report."""
    from rlhf_core.recipe.files import rival_in_file
    from rlhf_pipeline.flows.launch import launch

    for model in models:
        rival_in_file(model)  # so that a mistake is reported before anything slow starts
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
        print_line(console, f"{name} is a rival, and faces no guard.")
    for alarm in result["alarms"]:
        print_line(console, f"Alarm {alarm['name']} for {alarm['where']}: {alarm['message']}")
    print_line(console, f"Gold: {result['gold']}")

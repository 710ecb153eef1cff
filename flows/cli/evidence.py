"""`eval-reward` and `compare`: reports on request."""

from typing import Annotated, Any

from cyclopts import Parameter
from cyclopts.validators import Number
from rich.console import Console

from rlhf_pipeline.artifacts.references import is_reference
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.data import AS_FOUND, ReadingOptions
from rlhf_pipeline.flows.cli.display import line, percent, table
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
    how: ReadingOptions = AS_FOUND,
    label: LabelOption = None,
    probes: Annotated[int, Parameter(help="Answers to probe with. Default: 64.", validator=Number(gte=0))] = 64,
    trust_remote_code: TrustOption = False,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Measure a reward model or any judge against preferences, and write its report."""
    from rlhf_core.data.sources import require_source
    from rlhf_pipeline.flows.launch import run_flow
    from rlhf_pipeline.flows.recipes import find_judge

    find_judge(model, label)  # as with the data, a mistake is found before anything slow starts
    source = how.source(data)
    if not is_reference(data):
        require_source(source)
    settings: dict[str, Any] = {"model": model, "data": data, "label": label, "reading": source.options}
    found = run_flow("eval_reward", Workspace.at(workspace), probes=probes, **settings)

    def show(console: Console) -> None:
        line(console, found["summary"])
        titles = {"subsets": ["Subset", "Score"], "sections": ["RewardBench section", "Score"]}
        for key, columns in (titles | {"probes": ["Probe", "The score rises"]}).items():
            if found[key]:
                console.print(table(columns, [(name, percent(value)) for name, value in found[key].items()]))
        if found["sections"]:
            line(console, f"RewardBench score: {found['score']:.1%}")
        if found["missing"]:
            line(
                console, f"{len(found['missing'])} RewardBench subsets are missing, so this is not the published score."
            )

    return Output(found, show)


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

    found = launch("compare", recipe, overrides, workspace, models=models)

    def show(console: Console) -> None:
        line(console, found["verdict"])
        spans = found["rating_intervals"]
        ratings = [
            (name, f"{value:.0f} ({spans[name][0]:.0f} to {spans[name][1]:.0f})")
            for name, value in found["ratings"].items()
        ]
        console.print(table(["Policy", "Rating"], ratings))
        form = "{:.1%} ({:.0%} to {:.0%})"
        pairs = [
            (
                p["a"],
                p["b"],
                form.format(p["win_rate"], *p["interval"]),
                p["length_controlled_interval"]
                and form.format(p["length_controlled_win_rate"], *p["length_controlled_interval"]),
            )
            for p in found["pairs"]
        ]
        console.print(table(["Policy", "Against", "Wins", "At equal length"], pairs))
        for name, failures in found["guard_failures"].items():
            if failures:
                line(console, f"{name} fails a guard: {'; '.join(failures)}.")
        for name in found["guards_unchecked"]:
            line(console, f"{name} has another vocabulary than the baseline, so only its suites are checked.")
        for alarm in found["alarms"]:
            line(console, f"Alarm {alarm['name']} for {alarm['where']}: {alarm['message']}")
        line(console, f"Gold: {found['gold']}")

    return Output(found, show)

"""`run`, and its stages one at a time."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import GateError, WaitingForLabels
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.cli.display import line, show_next_steps, show_plan, show_rounds, show_samples, show_sweep
from rlhf_pipeline.flows.cli.options import JsonOption, Output, Overrides, RecipeArgument, WorkspaceOption


def run(
    recipe: RecipeArgument,
    /,
    *,
    overrides: Overrides = (),
    more: Annotated[int | None, Parameter(help="Run this many further rounds, whatever `rounds` says.")] = None,
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Run the loop up to the recipe's `rounds`. The same command continues after an interruption."""
    from rlhf_pipeline.flows.recipes import find_recipe

    place = Workspace.at(workspace)
    try:
        summary = _launch("iterate", recipe, overrides, workspace, more=more)
    except GateError as error:
        from rlhf_pipeline.artifacts.summary import summarise

        return Output(summarise(place, find_recipe(recipe, overrides).name), lambda console: None, error)

    if (last := summary["rounds"][-1])["outcome"] == "waiting_for_labels":
        return Output(summary, lambda console: None, WaitingForLabels(last["reason"]))

    def show(console: Console) -> None:
        from rlhf_pipeline.artifacts.runs import Run

        show_rounds(console, summary)
        tested = [entry for entry in summary["rounds"] if entry["test_run_id"]]
        shown = next(reversed([entry for entry in tested if entry["promoted"]] or tested), None)
        if shown and (result := Run(place, shown["test_run_id"]).result()):
            show_samples(console, shown["policy"], result["samples"])
        if summary["rounds"][-1]["policy"]:
            show_next_steps(console, summary, [recipe, *(x for text in overrides for x in ("--set", text))], place)

    return Output(summary, show)


def sft(
    recipe: RecipeArgument, /, *, overrides: Overrides = (), workspace: WorkspaceOption = None, json: JsonOption = False
) -> Output:
    """Fine-tune on demonstrations, as a first round does."""
    return _stored(_launch("sft", recipe, overrides, workspace))


def revise(
    recipe: RecipeArgument, /, *, overrides: Overrides = (), workspace: WorkspaceOption = None, json: JsonOption = False
) -> Output:
    """Have a language model criticise and rewrite the policy's answers, by written principles."""
    found = _launch("revise", recipe, overrides, workspace)
    return Output(found, lambda console: line(console, f"{found['ref']}\n{found['demonstrations']}"))


def collect(
    recipe: RecipeArgument,
    /,
    *,
    policy: Annotated[str | None, Parameter(help="The model that answers. Default: the champion.")] = None,
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Sample answers and have the judge rank them."""
    return _stored(_launch("collect", recipe, overrides, workspace, policy=policy))


def train_reward(
    recipe: RecipeArgument,
    /,
    *,
    preferences: Annotated[str | None, Parameter(help="A reference. Default: all preferences so far.")] = None,
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Train a reward model and measure it."""
    return _stored(_launch("train_reward", recipe, overrides, workspace, preferences=preferences))


def optimize(
    recipe: RecipeArgument,
    /,
    *,
    reward: Annotated[str | None, Parameter(help="A reward model. Default: the newest.")] = None,
    policy: Annotated[str | None, Parameter(help="A reference to start from. Default: the champion.")] = None,
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Pass the gate and train a candidate. It is not tested or promoted."""
    return _stored(_launch("optimize", recipe, overrides, workspace, reward=reward, policy=policy))


def sweep(
    recipe: RecipeArgument,
    /,
    *,
    over: Annotated[list[str], Parameter(help="`a.b=x,y`: a key and its values. May be repeated.")],
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Try the next round with every combination of seeds or settings. It promotes nothing."""
    found = _launch("sweep", recipe, overrides, workspace, over=over)
    return Output(found, lambda console: show_sweep(console, found))


def plan(
    recipe: RecipeArgument, /, *, overrides: Overrides = (), workspace: WorkspaceOption = None, json: JsonOption = False
) -> Output:
    """Check a recipe, estimate its memory and time, and count its judges' work. It downloads no weights."""
    from rlhf_pipeline.flows.recipes import find_recipe

    settings = find_recipe(recipe, overrides)
    from rlhf_pipeline.tasks.plan import make_plan

    found = make_plan(Workspace.at(workspace), settings)
    return Output(found, lambda console: show_plan(console, found))


def _launch(flow: str, recipe: str, overrides: Sequence[str], workspace: Path | None, **options: Any) -> dict[str, Any]:
    from rlhf_pipeline.flows.launch import launch

    return launch(flow, recipe, overrides, workspace, **options)


def _stored(result: dict[str, Any]) -> Output:
    return Output(result, lambda console: line(console, result["ref"]))

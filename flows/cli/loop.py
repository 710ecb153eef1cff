"""The commands `run`, `sweep` and `plan`, and those that run one stage of a round."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

from rlhf_core.errors import GateError, InputError, WaitingForLabels
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.cli.loop_display import show_answers, show_next_steps, show_plan, show_rounds, show_sweep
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

    store = Workspace.at(workspace)
    try:
        summary = _launch("iterate", recipe, overrides, workspace, more=more)
    except GateError as error:
        from rlhf_pipeline.artifacts.export.summary import summarise

        name = find_recipe(recipe, overrides).name
        return Output.json_only(summarise(store, name), error)

    last_round = summary["rounds"][-1]
    if last_round["outcome"] == "waiting_for_labels":
        return Output.json_only(summary, WaitingForLabels(last_round["reason"]))

    def show(console: Console) -> None:
        show_rounds(console, summary)
        _show_test_answers(console, summary["rounds"], store)
        if last_round["policy"]:
            show_next_steps(console, summary, recipe, overrides, store)

    return Output(summary, show)


def _show_test_answers(console: Console, rounds: list[dict[str, Any]], workspace: Workspace) -> None:
    """Print whole answers from the last round that promoted its policy or, if none did, the last that was tested."""
    from rlhf_pipeline.artifacts.runs.run import Run

    tested = [entry for entry in rounds if entry["test_run_id"]]
    if not tested:
        return
    promoted = [entry for entry in tested if entry["promoted"]]
    chosen = promoted[-1] if promoted else tested[-1]
    test_result = Run(workspace, chosen["test_run_id"]).result()
    if test_result:
        show_answers(console, chosen["policy"], test_result)


def sft(
    recipe: RecipeArgument, /, *, overrides: Overrides = (), workspace: WorkspaceOption = None, json: JsonOption = False
) -> Output:
    """Fine-tune on demonstrations, as a first round does."""
    return _reference_output(_launch("sft", recipe, overrides, workspace))


def revise(
    recipe: RecipeArgument, /, *, overrides: Overrides = (), workspace: WorkspaceOption = None, json: JsonOption = False
) -> Output:
    """Have a language model criticise and rewrite the policy's answers, by written principles."""
    result = _launch("revise", recipe, overrides, workspace)
    return Output.with_message(result, f"{result['ref']}\n{result['demonstrations']}")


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
    return _reference_output(_launch("collect", recipe, overrides, workspace, policy=policy))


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
    return _reference_output(_launch("train_reward", recipe, overrides, workspace, preferences=preferences))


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
    return _reference_output(_launch("optimize", recipe, overrides, workspace, reward=reward, policy=policy))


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
    result = _launch("sweep", recipe, overrides, workspace, over=over)
    return Output(result, lambda console: show_sweep(console, result))


def plan(
    recipe: RecipeArgument,
    /,
    *,
    machine: Annotated[
        str | None, Parameter(help="Plan for other GPUs: `8x80` is eight of 80 GB, and `2x8x80` two such machines.")
    ] = None,
    overrides: Overrides = (),
    workspace: WorkspaceOption = None,
    json: JsonOption = False,
) -> Output:
    """Check a recipe, estimate its memory, disk and time, and count its judges' work. It downloads no weights."""
    from rlhf_pipeline.flows.recipes import find_recipe

    settings = find_recipe(recipe, [*overrides, *_machine_overrides(machine)])

    # This is slow to import, so a bad recipe is reported first.
    from rlhf_pipeline.flows.plan import plan_recipe

    result = plan_recipe(Workspace.at(workspace), settings, elsewhere=machine is not None).as_json()
    return Output(result, lambda console: show_plan(console, result))


def _machine_overrides(machine: str | None) -> list[str]:
    """Return the `hardware` keys that `--machine` stands for."""
    if machine is None:
        return []
    written = machine.lower().replace(" ", "").replace("\N{MULTIPLICATION SIGN}", "x").removesuffix("gb")
    sizes = re.fullmatch(r"(?:(\d+)x)??(?:(\d+)x)?([\d.]+)", written)
    if not sizes:
        raise InputError(f"`--machine` is '{machine}'. Give GPUs and the GB of each, such as 1x24, 8x80 or 2x8x80.")
    nodes, gpus, memory = sizes.groups("1")
    keys = {"device": "cuda", "nodes": nodes, "processes": gpus, "memory": memory, "hosts": "[]", "ray": "null"}
    return [f"hardware.{key}={value}" for key, value in keys.items()]


def _launch(flow: str, recipe: str, overrides: Sequence[str], workspace: Path | None, **options: Any) -> dict[str, Any]:
    """Run the named flow on a recipe, and return its result."""
    from rlhf_pipeline.flows.launch import launch

    return launch(flow, recipe, overrides, workspace, **options)


def _reference_output(result: dict[str, Any]) -> Output:
    """Return the output of a command that stores one version. A person sees only that version's reference."""
    return Output.with_message(result, result["ref"])

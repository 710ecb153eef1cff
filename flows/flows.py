"""The Prefect flows. Each imports its work only as it runs, so that serving them takes no torch."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from prefect import Flow, flow
from prefect.runtime import deployment
from pydantic import Field

from rlhf_core.credentials import hide_secrets
from rlhf_core.errors import InputError
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.flows.endings import naming_errors
from rlhf_pipeline.flows.forms import (
    NO_CANDIDATE,
    NO_CHANGES,
    CommonChanges,
    Overrides,
    RecipeField,
    WorkspaceField,
    shown,
)
from rlhf_pipeline.flows.locking import LockedRecipe, is_scheduled, lock_recipe, run_locked, tidy_up
from rlhf_pipeline.tasks.wiring.prefect_ui import name_flow_run


def named_flow(name: str, **options: Any) -> Callable[[Callable[..., Any]], Flow[..., Any]]:
    """The decorator of a flow whose runs end in named states, and store no result."""
    return lambda function: flow(name=name, persist_result=False, **options)(naming_errors(function))


def recipe_flow(name: str) -> Callable[[Callable[..., Any]], Flow[..., Any]]:
    """The decorator of a flow that locks a recipe, and so must tidy up if it is killed."""
    return named_flow(name, on_crashed=[tidy_up], on_cancellation=[tidy_up])


@recipe_flow("rlhf")
def iterate(
    recipe: RecipeField,
    more: Annotated[
        int, Field(ge=0), shown("Further rounds", "0 runs up to the recipe's own number of rounds, or one.")
    ] = 0,
    changes: CommonChanges = NO_CHANGES,
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> Any:
    """The whole loop: collect votes, train a reward model, run RL, test and promote. A schedule runs one round."""

    def play(locked: LockedRecipe) -> Any:
        from rlhf_pipeline.flows.iteration import play_rounds

        further = more or None
        if further is None and is_scheduled():
            further = 1
        # A person who submits the form wants a round, even if the recipe's own are finished.
        return play_rounds(locked, further, at_least_one=deployment.id is not None)

    return run_locked(recipe, changes.after(overrides), workspace, play)


@recipe_flow("rlhf-round")
def one_round(
    recipe: RecipeField,
    changes: CommonChanges = NO_CHANGES,
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> Any:
    """Finish the open round, or run the next from the champion. With nothing new to learn from, it says so."""

    def play(locked: LockedRecipe) -> Any:
        from rlhf_pipeline.flows.iteration import play_rounds

        return play_rounds(locked, more=1)

    return run_locked(recipe, changes.after(overrides), workspace, play)


@recipe_flow("rlhf-sft")
def sft(recipe: RecipeField, overrides: Overrides = (), workspace: WorkspaceField = "") -> dict[str, Any]:
    """Fine-tune on the recipe's demonstrations. The result is the policy that the first round starts from."""
    with lock_recipe(recipe, overrides, workspace) as locked:
        from rlhf_pipeline.flows import single_stages

        return single_stages.sft(locked)


@recipe_flow("rlhf-revise")
def revise(recipe: RecipeField, overrides: Overrides = (), workspace: WorkspaceField = "") -> dict[str, Any]:
    """Have a language model criticise and rewrite the policy's answers, by the recipe's principles."""
    with lock_recipe(recipe, overrides, workspace) as locked:
        from rlhf_pipeline.flows import single_stages

        return single_stages.revise(locked)


@recipe_flow("rlhf-collect")
def collect(
    recipe: RecipeField,
    policy: Annotated[str, shown("Policy", "The model that answers. Empty is the champion.")] = "",
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> dict[str, Any]:
    """Sample answers for the open round, and have the judge rank them."""
    with lock_recipe(recipe, overrides, workspace) as locked:
        from rlhf_pipeline.flows import single_stages

        return single_stages.collect(locked, policy)


@recipe_flow("rlhf-train-reward")
def train_reward(
    recipe: RecipeField,
    preferences: Annotated[str, shown("Preferences", "Such as demo/preferences:1. Empty is all.")] = "",
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> dict[str, Any]:
    """Train the open round's reward model, and measure it."""
    with lock_recipe(recipe, overrides, workspace) as locked:
        from rlhf_pipeline.flows import single_stages

        return single_stages.train_reward(locked, preferences)


@recipe_flow("rlhf-optimize")
def optimize(
    recipe: RecipeField,
    reward: Annotated[str, shown("Reward model", "Such as demo/reward:1. Empty is the newest.")] = "",
    policy: Annotated[str, shown("Start from", "Such as demo/policy:1. Empty is the champion.")] = "",
    changes: CommonChanges = NO_CHANGES,
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> dict[str, Any]:
    """Pass the gate and train a candidate. Only a whole round tests and promotes it."""
    with lock_recipe(recipe, changes.after(overrides), workspace) as locked:
        from rlhf_pipeline.flows import single_stages

        return single_stages.optimize(locked, reward, policy)


@recipe_flow("rlhf-sweep")
def sweep(
    recipe: RecipeField,
    over: Annotated[tuple[str, ...], shown("Keys and values", "Such as optimize.kl.beta=0.05,0.2.")] = ("seed=0,1,2",),
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> dict[str, Any]:
    """Try the next round with every combination of the values, side by side. It promotes nothing."""
    with lock_recipe(recipe, overrides, workspace) as locked:
        from rlhf_pipeline.flows.sweep import combinations, play_sweep

        return play_sweep(locked, combinations(recipe, overrides, over))


@recipe_flow("rlhf-compare")
def compare(
    recipe: RecipeField,
    models: Annotated[list[str], shown("Policies", "Two or more, as demo/policy:1 or RIVAL.yaml. The baseline first.")],
    overrides: Overrides = (),
    workspace: WorkspaceField = "",
) -> dict[str, Any]:
    """Have the recipe's gold judge compare policies on its test prompts. It promotes nothing."""
    if len(set(models)) < max(2, len(models)):
        raise InputError("Give two or more different policies to compare.")
    with lock_recipe(recipe, overrides, workspace) as locked:
        from rlhf_pipeline.flows import single_stages

        return single_stages.compare(locked, models)


@named_flow("rlhf-eval-reward")
def eval_reward(
    model: Annotated[str, shown("Judge", "A reference, a folder, a Hub id, FILE.py:FUNCTION, JUDGE.yaml or votes.")],
    data: Annotated[str, shown("Preferences", "A file, a Hub data set or a reference.")] = "allenai/reward-bench",
    label: Annotated[str, shown("Class", "For a classifier with several classes, the one to score.")] = "",
    probes: Annotated[int, shown("Answers to probe", "Each is changed in eight ways that do not improve it.")] = 64,
    reading: Annotated[dict[str, Any] | None, shown("Reading", "The keys of a source in a recipe.")] = None,
    workspace: WorkspaceField = "",
    others: Annotated[tuple[str, ...], shown("Further judges", "They are ranked with the first.")] = (),
) -> dict[str, Any]:
    """Measure a reward model or any judge against preferences, and write its report."""
    from rlhf_pipeline.flows import single_stages

    name_flow_run(f"measure {hide_secrets(model)}")
    return single_stages.evaluate(
        Workspace.at(workspace), [model, *others], label or None, {**(reading or {}), "source": data}, probes
    )


@named_flow("rlhf-promote")
def promote(
    policy: Annotated[str, shown("Policy", "Such as demo/policy:2. An earlier one rolls back.")],
    reason: Annotated[str, shown("Reason", "Kept in the ledger.")] = "",
    workspace: WorkspaceField = "",
    by: Annotated[str, shown("Your name", "Needed if the recipe has `approval`.")] = "",
) -> Any:
    """Make a policy the champion by hand, with no test."""
    from rlhf_pipeline.flows import decisions

    return decisions.promote(Workspace.at(workspace), policy, reason, by)


@named_flow("rlhf-review")
def review(
    name: Annotated[str, shown("Recipe's name", "Such as demo.")],
    decision: Annotated[Literal["approve", "reject"], shown("Decision", "On the candidate.")],
    by: Annotated[str, shown("Your name", "Kept in the ledger.")],
    reason: Annotated[str, shown("Reason", "Kept in the ledger.")],
    workspace: WorkspaceField = "",
    candidate: Annotated[str, shown("Candidate", NO_CANDIDATE)] = "",
) -> Any:
    """Approve or reject the candidate that awaits approval."""
    from rlhf_pipeline.flows import decisions

    return decisions.review(Workspace.at(workspace), name, candidate, by, reason, approved=decision == "approve")

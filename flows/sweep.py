"""The next round, tried with every combination of some settings and recorded nowhere but in MLflow."""

import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from rlhf_core.checks.compatibility import require_workable
from rlhf_core.errors import GateError, InputError
from rlhf_core.recipe import Recipe
from rlhf_core.recipe.overrides import parse_yaml
from rlhf_core.reports.page import Table, format_optional, markdown_table
from rlhf_core.runtime.console import say
from rlhf_core.runtime.hashing import digest
from rlhf_core.stages.report import plot_sweep
from rlhf_pipeline.artifacts.ledger.rounds import Ledger, Round, Trial
from rlhf_pipeline.artifacts.runs.evidence import training_of
from rlhf_pipeline.artifacts.runs.opening import Runs
from rlhf_pipeline.artifacts.runs.run import Run
from rlhf_pipeline.artifacts.store.references import SWEEP
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.locking import LockedRecipe
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.flows.round import play_round
from rlhf_pipeline.flows.sources import recipe_in_workspace
from rlhf_pipeline.tasks.traces import copy_traces
from rlhf_pipeline.tasks.wiring.context import Destination, SweepContext
from rlhf_pipeline.tasks.wiring.fingerprint import fingerprint
from rlhf_pipeline.tasks.wiring.prefect_ui import link_both_ways, show_summary

FIXED = ("name", "experiment", "rounds", "schedule", "trust_remote_code")
# The fields of a round that `--json` gives for each combination.
_SHOWN = {"outcome", "reason", "preferences", "reward", "policy", "reward_accuracy", "kl", "alarms", "run_id"}
_SHOWN |= {"win_rate", "win_rate_interval", "length_controlled_win_rate", "champion_win_rate", "diagnosis"}


@dataclass(frozen=True)
class Combination:
    values: dict[str, Any]  # of the swept keys
    recipe: Recipe  # with those values set


@dataclass(frozen=True)
class Played:
    values: dict[str, Any]
    entry: Round


def describe(values: dict[str, Any]) -> str:
    """The values as `key=value` words."""
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())


def combinations(recipe: str, overrides: Sequence[str], over: Sequence[str]) -> list[Combination]:
    """The recipe with every combination of the values in `over`, so that all are validated before any runs."""
    axes = _parse_axes(over)
    planned = []
    for choice in product(*axes.values()):
        values = dict(zip(axes, choice, strict=True))
        changes = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in values.items()]
        changed = find_recipe(recipe, [*overrides, *changes])
        if any(judge.asks_people for key, judge in changed.judges.items() if key != "gold.confirm.judge"):
            raise InputError("A sweep asks no people. Use `--set collect=null` and another `gold.judge`.")
        planned.append(Combination(values, changed))
    return planned


def _parse_axes(over: Sequence[str]) -> dict[str, list[Any]]:
    """From texts such as `seed=0,1,2`, each key's distinct values."""
    axes: dict[str, list[Any]] = {}
    for text in over:
        key, equals, listed = (part.strip() for part in text.partition("="))
        values = parse_yaml(f"[{listed}]", f"--over {text}") if equals else None
        if not values:
            raise InputError(f"--over {text} is not of the form a.b=x,y.")
        if key in axes:
            raise InputError(f"--over {text}: `{key}` is given twice.")
        if key.partition(".")[0] in FIXED:
            raise InputError(f"--over {text}: `{key}` cannot be swept.")
        distinct = {json.dumps(value, default=str): value for value in values}
        axes[key] = list(distinct.values())
    if not axes:
        raise InputError("Give something to sweep over, such as `--over seed=0,1,2`.")
    return axes


def play_sweep(locked: LockedRecipe, planned: Sequence[Combination]) -> dict[str, Any]:
    """Play each combination, and return what `rlhf sweep --json` prints."""
    name = locked.recipe.name
    workspace = locked.workspace
    registry = Registry(workspace)
    Ledger(workspace, name).require_no_test_under_way("a sweep")
    copy = partial(copy_traces, Destination(workspace, name, locked.recipe.experiment or name))
    planned = [replace(one, recipe=recipe_in_workspace(workspace, one.recipe, copy)) for one in planned]
    for combination in planned:
        require_workable(WorkspaceCatalog(registry), combination.recipe)
    # Taken first, since that finds every missing file and model.
    fingerprints = [fingerprint(registry, combination.recipe) for combination in planned]
    played = [
        _play(workspace, combination, recipe_hash)
        for combination, recipe_hash in zip(planned, fingerprints, strict=True)
    ]
    groups = _spread_over_seeds(played)
    _log_table(workspace, played)
    show_summary(markdown_table(spread_table(groups)), f"{name}-sweep", "Summary")
    runs = [{"settings": run.values, **run.entry.model_dump(mode="json", include=_SHOWN)} for run in played]
    return {"runs": runs, "groups": groups, "plot": _plot(workspace, name, played)}


def _play(workspace: Workspace, combination: Combination, recipe_hash: str) -> Played:
    """Play one combination's round. One that the gate refuses is a result like any other."""
    recipe = combination.recipe
    name = recipe.name
    experiment = recipe.experiment or name
    label = describe(combination.values)
    trial = Trial(workspace, name, f"{label} {recipe_hash}")
    number = len(trial.finished()) + 1
    key = digest(trial.label, number, trial.champion())
    tags = {"rlhf.round": str(number), "rlhf.sweep": label}
    runs = Runs(workspace, f"{name}+{SWEEP}", experiment)
    say(f"\nRound {number} with {label}")
    with suppress(GateError), runs.open(key, f"{name} sweep {label}"[:200], tags) as run:
        link_both_ways(workspace, run, label)
        run.params(recipe.model_dump(mode="json") | {"round": number})
        play_round(SweepContext(workspace, name, experiment, number, run.id, recipe=recipe, trial=trial), recipe_hash)
    entry = trial.rounds()[-1]
    Ledger(workspace, name).record_sweep(entry)
    return Played(combination.values, entry)


def _log_table(workspace: Workspace, played: Sequence[Played]) -> None:
    """Store with each combination's run a table of all of them: the values that differed, and the results."""
    results = {"outcome", "win_rate", "kl", "policy"}
    rows = [run.values | run.entry.model_dump(include=results) for run in played]
    for run in played:
        if run.entry.run_id:
            Run(workspace, run.entry.run_id).table("sweep", rows)


def _plot(workspace: Workspace, name: str, played: Sequence[Played]) -> str | None:
    """The path of a picture of all the combinations' curves. None if gold watched none."""
    policies = {describe(run.values): run.entry.policy for run in played if run.entry.policy}
    trainings = {label: training_of(workspace, policy) for label, policy in policies.items()}
    curves = {label: training for label, training in trainings.items() if training}
    path = workspace.reports(name) / f"sweep-{digest(policies)[:8]}.png"
    return str(path) if plot_sweep(name, curves, path) else None


def spread_table(groups: Sequence[dict[str, Any]]) -> Table:
    """The `groups` of a sweep's JSON, for people to read."""
    rows = []
    for group in groups:
        rates = [format_optional(group[key], ".1%") for key in ("mean", "deviation", "lowest", "highest")]
        rows.append((describe(group["settings"]) or "All", group["runs"], *rates))
    return Table(["Settings", "Seeds tested", "Mean wins over original", "Deviation", "Lowest", "Highest"], rows)


def _spread_over_seeds(played: Sequence[Played]) -> list[dict[str, Any]]:
    """For each group of combinations that differ only in their seed, the mean and the spread of the win rates."""
    settings_of = {}
    rates_of: dict[str, list[float]] = {}
    for run in played:
        settings = {key: value for key, value in run.values.items() if key != "seed"}
        label = describe(settings)
        settings_of[label] = settings
        rates = rates_of.setdefault(label, [])
        if run.entry.win_rate is not None:
            rates.append(run.entry.win_rate)
    return [
        {
            "settings": settings_of[label],
            "runs": len(rates),
            "mean": statistics.fmean(rates) if rates else None,
            "deviation": statistics.stdev(rates) if len(rates) > 1 else None,
            "lowest": min(rates, default=None),
            "highest": max(rates, default=None),
        }
        for label, rates in rates_of.items()
    ]

"""The next round, tried with every combination of some settings and recorded nowhere but in MLflow."""

import json
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from rlhf_core.console import say
from rlhf_core.errors import GateError, InputError
from rlhf_core.hashing import digest
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.recipe import Recipe, parse_yaml
from rlhf_core.reports.page import Table, markdown_table, shown
from rlhf_pipeline.artifacts.ledger import Ledger, Trial
from rlhf_pipeline.artifacts.references import SWEEP
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.runs import Runs
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.flows.round import play_round
from rlhf_pipeline.flows.turn import Turn
from rlhf_pipeline.tasks.compatibility import require_workable
from rlhf_pipeline.tasks.fingerprint import fingerprint
from rlhf_pipeline.tasks.finish import plot_sweep
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.live import link_both_ways, show_summary

FIXED = ("name", "experiment", "rounds", "schedule", "trust_remote_code")
_SHOWN = {"outcome", "reason", "preferences", "reward", "policy", "reward_accuracy", "kl", "alarms", "run_id"}
_SHOWN |= {"win_rate", "win_rate_interval", "length_controlled_win_rate", "champion_win_rate", "diagnosis"}


@dataclass(frozen=True)
class Combination:
    values: dict[str, Any]
    recipe: Recipe


def describe(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in values.items())


def combinations(recipe: str, overrides: Sequence[str], over: Sequence[str]) -> list[Combination]:
    """All are validated before any runs."""
    axes: dict[str, list[Any]] = {}
    for text in over:
        key, equals, listed = (part.strip() for part in text.partition("="))
        if not equals or not (values := parse_yaml(f"[{listed}]", f"--over {text}")):
            raise InputError(f"--over {text} is not of the form a.b=x,y.")
        if key in axes or key.partition(".")[0] in FIXED:
            raise InputError(f"--over {text}: `{key}` {'is given twice' if key in axes else 'cannot be swept'}.")
        axes[key] = list({json.dumps(value, default=str): value for value in values}.values())
    if not axes:
        raise InputError("Give something to sweep over, such as `--over seed=0,1,2`.")
    found = []
    for values in (dict(zip(axes, own, strict=True)) for own in product(*axes.values())):
        changes = [f"{key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in values.items()]
        found.append(Combination(values, settings := find_recipe(recipe, [*overrides, *changes])))
        if any(
            isinstance(own, HumanJudge) for own in (settings.gold_judge, settings.collect and settings.collect.judge)
        ):
            raise InputError("A sweep asks no people. Use `--set collect=null` and another `gold.judge`.")
    return found


def play_sweep(turn: Turn, planned: Sequence[Combination]) -> dict[str, Any]:
    Ledger(turn.workspace, turn.recipe.name).require_no_test_under_way("a sweep")
    for combination in planned:
        require_workable(Registry(turn.workspace), combination.recipe)
    prints = [fingerprint(Registry(turn.workspace), combination.recipe) for combination in planned]
    runs = [_play(turn, *each) for each in zip(planned, prints, strict=True)]
    groups = _spread_over_seeds(runs)
    show_summary(markdown_table(spread_table(groups)), f"{turn.recipe.name}-sweep", "Summary")
    labelled = {describe(run["settings"]): run["policy"] for run in runs if run["policy"]}
    return {"runs": runs, "groups": groups, "plot": plot_sweep(turn.workspace, turn.recipe.name, labelled)}


def _play(turn: Turn, combination: Combination, fingerprint: str) -> dict[str, Any]:
    recipe, workspace, label = combination.recipe, turn.workspace, describe(combination.values)
    name, experiment = recipe.name, recipe.experiment or recipe.name
    trial = Trial(workspace, name, f"{label} {fingerprint}")
    number, runs = len(trial.finished()) + 1, Runs(workspace, f"{name}+{SWEEP}", experiment)
    key, tags = digest(trial.label, number, trial.champion()), {"rlhf.round": str(number), "rlhf.sweep": label}
    say(f"\nRound {number} with {label}")
    with suppress(GateError), runs.open(key, f"{name} sweep {label}"[:200], tags) as run:
        link_both_ways(workspace, run, label)
        run.params(recipe.model_dump(mode="json") | {"round": number})
        play_round(Job(workspace, name, experiment, number, run.id, recipe, trial=trial), fingerprint)
    Ledger(workspace, name).record_sweep(entry := trial.rounds()[-1])
    return {"settings": combination.values, **entry.model_dump(mode="json", include=_SHOWN)}


def spread_table(groups: Sequence[dict[str, Any]]) -> Table:
    keys = "mean", "deviation", "lowest", "highest"
    rows = [(describe(g["settings"]) or "All", g["runs"], *(shown(g[key], ".1%") for key in keys)) for g in groups]
    return Table(["Settings", "Seeds tested", "Mean wins over original", "Deviation", "Lowest", "Highest"], rows)


def _spread_over_seeds(runs: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[str, tuple[dict[str, Any], list[float]]] = {}
    for run in runs:
        settings = {key: value for key, value in run["settings"].items() if key != "seed"}
        groups.setdefault(describe(settings), (settings, []))[1].extend({run["win_rate"]} - {None})
    return [
        {
            "settings": settings,
            "runs": len(rates),
            "mean": statistics.fmean(rates) if rates else None,
            "deviation": statistics.stdev(rates) if len(rates) > 1 else None,
            "lowest": min(rates, default=None),
            "highest": max(rates, default=None),
        }
        for settings, rates in groups.values()
    ]

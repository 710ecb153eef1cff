"""The Prefect flows. Those of the loop take a recipe's path or bundled name, `a.b=c` overrides and the workspace."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect import flow
from pydantic import TypeAdapter

from rlhf_core.console import say
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.errors import InputError, WaitingForLabels
from rlhf_core.judges.settings import Automatic, HoldoutJudge
from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.summary import summarise
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_recipe
from rlhf_pipeline.flows.round import (
    examine_reward,
    gather,
    make_reward,
    open_round,
    play_round,
    prepare,
    train_candidate,
)
from rlhf_pipeline.tasks.collect import collect_preferences
from rlhf_pipeline.tasks.compare import compare_policies
from rlhf_pipeline.tasks.evaluate import evaluate_judge
from rlhf_pipeline.tasks.fingerprint import fingerprint
from rlhf_pipeline.tasks.gate import failures_at_gate
from rlhf_pipeline.tasks.job import Basis, Job, Place
from rlhf_pipeline.tasks.policies import check_start
from rlhf_pipeline.tasks.preferences import import_preferences
from rlhf_pipeline.tasks.prompts import require_prompts_for_rl, split_prompts
from rlhf_pipeline.tasks.reward import adopt_reward, require_same_sides

EVALUATIONS = "eval-reward"


@flow(name="rlhf", persist_result=False)
def iterate(recipe: str, overrides: list[str], workspace: str, more: int | None = None) -> dict[str, Any]:
    """Rounds until the recipe's `rounds` are finished, or `more` further ones."""
    if more is not None and more < 1:
        raise InputError(f"--more is {more}. Give 1 or more.")
    settings, place = find_recipe(recipe, overrides), Workspace.at(workspace)
    with place.exclusive(settings.name):
        ledger, current = Ledger(place, settings.name), fingerprint(Registry(place), settings)
        ledger.sync_alias()
        done = len(ledger.finished())
        target = max(settings.rounds, len(ledger.rounds())) if more is None else done + more
        note = None
        if done >= target:
            changed = ledger.finished()[-1].fingerprint != current
            note = f"{done} round(s) of '{settings.name}' are finished, and finished rounds are frozen. "
            note += "The recipe or its data has changed since; that applies from the next round. " * changed
            note += "Use `--more 1` for another round, or a new `name` to start again."
        for _ in range(done, target):
            # Only a finished round has a fingerprint, so an open one is always taken up.
            if not settings.collect and (rounds := ledger.rounds()) and rounds[-1].fingerprint == current:
                note = "Stopped: with no `collect` and no new data, another round has nothing to learn from."
                break
            if not one_round(recipe, overrides, workspace)["finished"]:
                break
        if note:
            say(note)
        return summarise(place, settings.name) | {"note": note}


@flow(name="rlhf-round", persist_result=False)
def one_round(recipe: str, overrides: list[str], workspace: str) -> dict[str, Any]:
    """Finish the open round, or run the next."""
    settings, place = find_recipe(recipe, overrides), Workspace.at(workspace)
    current = fingerprint(Registry(place), settings)
    # Waiting is no failure: the flow ends, and a later run takes the round up again.
    with suppress(WaitingForLabels), open_round(settings, place) as job:
        play_round(job, current)
    return Ledger(place, settings.name).rounds()[-1].model_dump()


@flow(name="rlhf-collect", persist_result=False)
def collect(recipe: str, overrides: list[str], workspace: str, policy: str | None = None) -> dict[str, Any]:
    """Collect the open round's preferences, from the champion or from `policy`."""
    settings = find_recipe(recipe, overrides)
    if settings.collect is None:
        raise InputError(f"The recipe '{settings.name}' has no `collect` section. Add one, with a `judge`.")
    with open_round(settings, Workspace.at(workspace)) as job:
        imported = import_preferences(job)
        basis = prepare(job, imported)
        collect_preferences(job, basis, policy or basis.champion)
        return {"ref": gather(job, imported)}


@flow(name="rlhf-train-reward", persist_result=False)
def train_reward(recipe: str, overrides: list[str], workspace: str, preferences: str | None = None) -> dict[str, Any]:
    """Train the open round's reward model, on all preferences so far or on `preferences` alone."""
    settings = find_recipe(recipe, overrides)
    if settings.reward.judge:
        raise InputError(f"The recipe '{settings.name}' uses `reward.judge` directly, so it has no reward model.")
    with open_round(settings, Workspace.at(workspace)) as job:
        named = [job.registry.get(preferences, "preferences").ref] if preferences else []
        imported = import_preferences(job)
        basis = prepare(job, imported, named)
        votes = named[0] if named else gather(job, imported)
        reward = make_reward(job, basis, votes)
        if reward is None:
            raise InputError(f"'{job.name}' has no preferences yet. Run `rlhf collect` first, or give `--preferences`.")
        failures = failures_at_gate(job, examine_reward(job, basis, reward, votes))
        say(f"It would fail the gate: {'; '.join(failures)}." if failures else "It would pass the gate.")
        accuracy, report = job.ledger.rounds()[-1].reward_accuracy, job.workspace.report(job.name, job.round, "reward")
        return {"ref": reward, "accuracy": accuracy, "gate_failures": failures, "report": str(report)}


@flow(name="rlhf-optimize", persist_result=False)
def optimize(
    recipe: str, overrides: list[str], workspace: str, reward: str | None = None, policy: str | None = None
) -> dict[str, Any]:
    """Train a candidate against the newest reward model or `reward`. Only a whole round promotes."""
    with open_round(find_recipe(recipe, overrides), Workspace.at(workspace)) as job:
        imported = import_preferences(job)
        basis = prepare(job, imported)
        if policy:
            basis = replace(basis, start=job.registry.get(policy, "policy").ref)
        require_prompts_for_rl(job, basis.prompts)
        preferences = gather(job, imported)
        if preferences is None and isinstance(job.recipe.gold_judge, HoldoutJudge):
            raise InputError("The `holdout` judge has no preferences to learn from. Run `rlhf collect` first.")
        check_start(job, basis)
        chosen = _reward_to_optimize(job, basis, reward, preferences)
        if chosen:
            require_same_sides(job, chosen, basis.prompts)
        return {"ref": train_candidate(job, basis, chosen, preferences).policy}


@flow(name="rlhf-compare", persist_result=False)
def compare(recipe: str, overrides: list[str], workspace: str, models: list[str]) -> dict[str, Any]:
    """Judge policies side by side on the recipe's test prompts. It opens no round and promotes nothing."""
    if len(set(models)) < max(2, len(models)):
        raise InputError("Give two or more different policies to compare.")
    settings, place = find_recipe(recipe, overrides), Workspace.at(workspace)
    with place.exclusive(settings.name):
        job = Job(place, settings.name, settings.experiment or settings.name, 0, None, settings)
        stored = job.registry.versions(job.name, "prompts")
        prompts = stored[-1].ref if stored else split_prompts(job, import_preferences(job), [])
        return compare_policies(job, models, prompts)


@flow(name="rlhf-eval-reward", persist_result=False)
def eval_reward(judge: dict[str, Any], data: dict[str, Any], probes: int, workspace: str) -> dict[str, Any]:
    """Measure a judge against preferences. Each is given by the keys that it has in a recipe."""
    place = Place(Workspace.at(workspace), EVALUATIONS, EVALUATIONS, 0, None)
    return evaluate_judge(place, TypeAdapter(Automatic).validate_python(judge), PreferenceSource(**data), probes)


def _reward_to_optimize(job: Job, basis: Basis, named: str | None, preferences: str | None) -> str | None:
    own = [version.ref for version in job.registry.versions(job.name, "reward")]
    if named:
        identity = resolve_model(job.registry, named).identity
        return identity if identity in own else adopt_reward(job, basis, named)
    if not job.recipe.reward.is_trained:
        return make_reward(job, basis, preferences)
    if not own:
        raise InputError(f"'{job.name}' has no reward model yet. Run `rlhf train-reward` first, or give `--reward`.")
    return job.ledger.rounds()[-1].reward or own[-1]

"""A round's stages one at a time, and the reports that need no round."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from rlhf_core.console import say
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.errors import InputError
from rlhf_core.judges.settings import HoldoutJudge
from rlhf_core.settings import describe_errors
from rlhf_pipeline.artifacts.ledger import Ledger
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.artifacts.workspace import Workspace
from rlhf_pipeline.flows.recipes import find_judge
from rlhf_pipeline.flows.round import (
    examine_reward,
    gather,
    lay_footing,
    make_reward,
    open_round,
    prepare,
    train_candidate,
)
from rlhf_pipeline.flows.turn import Turn
from rlhf_pipeline.tasks.collect import collect_preferences
from rlhf_pipeline.tasks.compare import compare_policies
from rlhf_pipeline.tasks.compatibility import require_scalar, require_workable
from rlhf_pipeline.tasks.evaluate import evaluate_judge
from rlhf_pipeline.tasks.gate import failures_at_gate
from rlhf_pipeline.tasks.job import Basis, Job, Place
from rlhf_pipeline.tasks.plan import announce_hardware
from rlhf_pipeline.tasks.policies import check_start
from rlhf_pipeline.tasks.preferences import import_preferences
from rlhf_pipeline.tasks.prompts import split_prompts
from rlhf_pipeline.tasks.revise import revise_answers
from rlhf_pipeline.tasks.reward import adopt_reward, require_same_sides

EVALUATIONS = "eval-reward"


def sft(turn: Turn) -> dict[str, Any]:
    if turn.recipe.sft is None:
        raise InputError(f"The recipe '{turn.recipe.name}' has no `sft` section. Add one, with `sources`.")
    if finished := Ledger(turn.workspace, turn.recipe.name).finished():
        raise InputError(f"A round has finished, so the original stays {finished[0].original}. Use a new `name`.")
    with open_round(turn.recipe, turn.workspace) as job:
        return {"ref": prepare(job, import_preferences(job)).original}


def revise(turn: Turn) -> dict[str, Any]:
    if turn.recipe.revise is None:
        raise InputError(f"The recipe '{turn.recipe.name}' has no `revise` section. Add one, with `principles`.")
    with open_round(turn.recipe, turn.workspace) as job:
        footing = lay_footing(job, import_preferences(job))
        champion = job.ledger.champion() if footing.demonstrations is None else None
        found = revise_answers(job, footing.prompts, champion or footing.base)
        return {"ref": found.preferences, "demonstrations": found.demonstrations}


def collect(turn: Turn, policy: str | None) -> dict[str, Any]:
    if turn.recipe.collect is None:
        raise InputError(f"The recipe '{turn.recipe.name}' has no `collect` section. Add one, with a `judge`.")
    with open_round(turn.recipe, turn.workspace) as job:
        imported = import_preferences(job)
        basis = prepare(job, imported)
        collect_preferences(job, basis, policy or basis.champion)
        return {"ref": gather(job, basis, imported)}


def train_reward(turn: Turn, preferences: str | None) -> dict[str, Any]:
    if turn.recipe.reward.judge:
        raise InputError(f"The recipe '{turn.recipe.name}' uses `reward.judge` directly, so it has no reward model.")
    with open_round(turn.recipe, turn.workspace) as job:
        named = [job.registry.get(preferences, "preferences").ref] if preferences else []
        imported = import_preferences(job)
        basis = prepare(job, imported, named)
        votes = named[0] if named else gather(job, basis, imported)
        reward = make_reward(job, basis, votes)
        if reward is None:
            raise InputError(f"'{job.name}' has no preferences yet. Run `rlhf collect` first, or give `--preferences`.")
        failures = failures_at_gate(job, examine_reward(job, basis, reward, votes))
        say(f"It would fail the gate: {'; '.join(failures)}." if failures else "It would pass the gate.")
        entry = job.ledger.rounds()[-1]
        measured = {"accuracy": entry.reward_accuracy, "weaknesses": entry.reward_weaknesses}
        return {"ref": reward, **measured, "gate_failures": failures, "report": str(job.report("reward"))}


def optimize(turn: Turn, reward: str | None, policy: str | None) -> dict[str, Any]:
    require_workable(Registry(turn.workspace), turn.recipe)
    if reward:
        require_scalar(Registry(turn.workspace), reward, "the reward")
    if (direct := not turn.recipe.optimize.needs_reward) and reward:
        raise InputError("`dpo` learns from preferences and from no reward model. Leave out `--reward`.")
    with open_round(turn.recipe, turn.workspace) as job:
        imported = import_preferences(job)
        basis = prepare(job, imported, for_training=True)
        if policy:
            basis = replace(basis, start=job.registry.get(policy, "policy").ref)
        preferences = gather(job, basis, imported)
        if preferences is None and (direct or isinstance(job.recipe.gold_judge, HoldoutJudge)):
            learner = "DPO" if direct else "The `holdout` judge"
            raise InputError(f"{learner} has no preferences to learn from. Run `rlhf collect` first.")
        check_start(job, basis)
        chosen = None if direct else _reward_to_optimize(job, basis, reward, preferences)
        if chosen:
            require_same_sides(job, chosen, basis.prompts)
        return {"ref": train_candidate(job, basis, chosen, preferences).policy}


def _reward_to_optimize(job: Job, basis: Basis, named: str | None, preferences: str | None) -> str | None:
    own = [version.ref for version in job.registry.versions(job.name, "reward")]
    if named:
        identity = resolve_model(job.registry, named).identity
        return identity if identity in own else adopt_reward(job, basis, named)
    if not job.recipe.reward.is_trained:
        return make_reward(job, basis, preferences)
    if not own:
        raise InputError(f"'{job.name}' has no reward model yet. Run `rlhf train-reward` first, or give `--reward`.")
    require_scalar(job.registry, chosen := job.ledger.rounds()[-1].reward or own[-1], "the reward")
    return chosen


def compare(turn: Turn, models: list[str]) -> dict[str, Any]:
    recipe = turn.recipe
    job = Job(turn.workspace, recipe.name, recipe.experiment or recipe.name, 0, None, recipe)
    announce_hardware(job)
    stored = job.registry.versions(job.name, "prompts")
    return compare_policies(job, models, stored[-1].ref if stored else split_prompts(job, import_preferences(job), []))


def evaluate(workspace: Workspace, model: str, label: str | None, data: dict[str, Any], probes: int) -> dict[str, Any]:
    try:
        source = PreferenceSource(**data)
    except ValidationError as error:
        raise InputError(describe_errors(error)) from None
    place = Place(workspace, EVALUATIONS, EVALUATIONS, 0, None)
    return evaluate_judge(place, find_judge(model, label), source, max(0, probes))

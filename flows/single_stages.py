"""A round's stages one at a time, and the work that needs no round. Each returns what its command prints as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from pydantic import ValidationError

from rlhf_core.checks.compatibility import require_scalar, require_workable
from rlhf_core.data.settings import PreferenceSource
from rlhf_core.errors import InputError
from rlhf_core.evaluation.rewards.ranking import rank_judges
from rlhf_core.recipe.files import rival_in_file
from rlhf_core.rounds.gold import trains_gold_judge
from rlhf_core.runtime.console import say
from rlhf_core.settings import describe_errors
from rlhf_core.stages.gate import decide_gate
from rlhf_pipeline.artifacts.runs.audits import EVALUATIONS
from rlhf_pipeline.artifacts.store.workspace import Workspace
from rlhf_pipeline.artifacts.versions.bases import settled_original
from rlhf_pipeline.artifacts.versions.lineage import require_same_sides
from rlhf_pipeline.artifacts.versions.models import WorkspaceCatalog
from rlhf_pipeline.artifacts.versions.registry import Registry
from rlhf_pipeline.flows.locking import LockedRecipe
from rlhf_pipeline.flows.preparation import announce_hardware, check_training, open_round, prepare, store_inputs
from rlhf_pipeline.flows.recipes import find_judge_or_votes
from rlhf_pipeline.flows.round import examine_reward, gather, make_reward, train_candidate
from rlhf_pipeline.flows.standing import take_up_comparison
from rlhf_pipeline.tasks.checks import check_start
from rlhf_pipeline.tasks.collect import collect_preferences
from rlhf_pipeline.tasks.compare import compare_policies
from rlhf_pipeline.tasks.evaluate import evaluate_judge
from rlhf_pipeline.tasks.imports import import_preferences
from rlhf_pipeline.tasks.revise import revise_answers
from rlhf_pipeline.tasks.reward import adopt_reward
from rlhf_pipeline.tasks.split import split_prompts
from rlhf_pipeline.tasks.start import settle_lengths, store_base
from rlhf_pipeline.tasks.wiring.context import CompareContext, Destination, RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.prefect_ui import try_in_prefect


def sft(locked: LockedRecipe) -> dict[str, Any]:
    """Fine-tune the base model into the original policy."""
    recipe = locked.recipe
    if recipe.sft is None:
        raise InputError(f"The recipe '{recipe.name}' has no `sft` section. Add one, with `sources`.")
    if original := _settled_original(locked):
        raise InputError(f"A round has finished, so the original stays {original}. Use a new `name`.")
    with open_round(recipe, locked.workspace) as context:
        imported = import_preferences(context)
        refs = prepare(context, store_inputs(context, imported), imported)
        return {"ref": refs.original}


def _settled_original(locked: LockedRecipe) -> str | None:
    """The original policy that finished rounds have had on the recipe's `policy.model`."""
    recipe = locked.recipe
    context = RoundContext(locked.workspace, recipe.name, recipe.experiment or recipe.name, recipe=recipe)
    if not context.ledger.finished():
        return None
    return settled_original(context.registry, context.ledger, store_base(context))


def revise(locked: LockedRecipe) -> dict[str, Any]:
    """Rewrite the champion's answers or, if the round is yet to fine-tune, the base model's."""
    recipe = locked.recipe
    if recipe.revise is None:
        raise InputError(f"The recipe '{recipe.name}' has no `revise` section. Add one, with `principles`.")
    with open_round(recipe, locked.workspace) as context:
        imported = import_preferences(context)
        inputs = store_inputs(context, imported)
        policy = inputs.base if inputs.fine_tunes else prepare(context, inputs, imported).revised
        revised = revise_answers(context, inputs.prompts, policy)
        return {"ref": revised.preferences, "demonstrations": revised.demonstrations}


def collect(locked: LockedRecipe, policy: str | None) -> dict[str, Any]:
    """Collect votes on the answers of `policy`, which by default is the champion."""
    recipe = locked.recipe
    if recipe.collect is None:
        raise InputError(f"The recipe '{recipe.name}' has no `collect` section. Add one, with a `judge`.")
    with open_round(recipe, locked.workspace) as context:
        imported = import_preferences(context)
        refs = prepare(context, store_inputs(context, imported), imported)
        context = settle_lengths(context, refs)
        collect_preferences(context, refs, policy or refs.best_of_base)
        return {"ref": gather(context, refs, imported)}


def train_reward(locked: LockedRecipe, preferences: str | None) -> dict[str, Any]:
    """Train and measure a reward model, on `preferences` or by default on all the round's votes."""
    recipe = locked.recipe
    if recipe.reward.judge:
        raise InputError(f"The recipe '{recipe.name}' uses `reward.judge` directly, so it has no reward model.")
    with open_round(recipe, locked.workspace) as context:
        named = [context.registry.get(preferences, "preferences").ref] if preferences else []
        imported = import_preferences(context)
        refs = prepare(context, store_inputs(context, imported, named), imported)
        context = settle_lengths(context, refs)
        votes = named[0] if named else gather(context, refs, imported)
        reward = make_reward(context, refs, votes)
        if reward is None:
            raise InputError(
                f"'{recipe.name}' has no preferences yet. Run `rlhf collect` first, or give `--preferences`."
            )
        failures = decide_gate(context.recipe, examine_reward(context, refs, reward, votes)).failures
        say(f"It would fail the gate: {'; '.join(failures)}." if failures else "It would pass the gate.")
        entry = context.ledger.rounds()[-1]
        return {
            "ref": reward,
            "accuracy": entry.reward_accuracy,
            "weaknesses": entry.reward_weaknesses,
            "gate_failures": failures,
            "report": str(context.report_path("reward")),
        }


def optimize(locked: LockedRecipe, reward: str | None, policy: str | None) -> dict[str, Any]:
    """Pass the gate and train a candidate. `reward` and `policy` replace the round's reward and starting policy."""
    recipe = locked.recipe
    needs_reward = recipe.optimize.needs_reward
    algorithm = recipe.optimize.algorithm_name
    catalog = WorkspaceCatalog(Registry(locked.workspace))
    require_workable(catalog, recipe)
    if reward:
        require_scalar(catalog, reward, "the reward")
    if reward and not needs_reward:
        raise InputError(f"`{algorithm}` learns from preferences and from no reward model. Leave out `--reward`.")
    with open_round(recipe, locked.workspace) as context:
        imported = import_preferences(context)
        inputs = store_inputs(context, imported)
        context = check_training(context, inputs)
        refs = prepare(context, inputs, imported)
        if policy:
            refs = replace(refs, start=context.registry.get(policy, "policy").ref)
        context = settle_lengths(context, refs)
        preferences = gather(context, refs, imported)
        if preferences is None and (recipe.optimize.reads_votes or trains_gold_judge(recipe)):
            learner = f"`{algorithm}`" if recipe.optimize.reads_votes else "The `holdout` judge"
            raise InputError(f"{learner} has no preferences to learn from. Run `rlhf collect` first.")
        check_start(context, refs)
        chosen = _reward_to_optimize(context, refs, reward, preferences) if needs_reward else None
        if chosen:
            require_same_sides(context.registry, chosen, refs.prompts)
        return {"ref": train_candidate(context, refs, chosen, preferences).policy}


def _reward_to_optimize(
    context: RoundContext, refs: RoundRefs, named: str | None, preferences: str | None
) -> str | None:
    """The `named` model, adopted if it is not this recipe's; else the open round's reward model, or the newest."""
    catalog = context.setup.catalog
    stored = [version.ref for version in context.registry.versions(context.name, "reward")]
    if named:
        identity = catalog.resolve(named).identity
        return identity if identity in stored else adopt_reward(context, refs, named)
    if not context.recipe.reward.trains_a_model:
        return make_reward(context, refs, preferences)
    if not stored:
        raise InputError(
            f"'{context.name}' has no reward model yet. Run `rlhf train-reward` first, or give `--reward`."
        )
    chosen = context.ledger.rounds()[-1].reward or stored[-1]
    require_scalar(catalog, chosen, "the reward")
    return chosen


def compare(locked: LockedRecipe, models: list[str]) -> dict[str, Any]:
    """Compare policies on the recipe's newest split, which is made first if there is none."""
    recipe = locked.recipe
    context = CompareContext(locked.workspace, recipe.name, recipe.experiment or recipe.name, recipe=recipe)
    announce_hardware(context)
    try_in_prefect(lambda: take_up_comparison(context.workspace, context.name))
    stored = context.registry.versions(context.name, "prompts")
    prompts = stored[-1].ref if stored else split_prompts(context, import_preferences(context), [])
    return compare_policies(context, {model: rival_in_file(model) for model in models}, prompts)


def evaluate(
    workspace: Workspace, models: Sequence[str], label: str | None, data: dict[str, Any], probes: int
) -> dict[str, Any]:
    """Measure the judges that `models` name, and rank them if there are several.

    `data` holds the keys of a source of preferences in a recipe.
    """
    try:
        source = PreferenceSource(**data)
    except ValidationError as error:
        raise InputError(describe_errors(error)) from None
    destination = Destination(workspace, EVALUATIONS, EVALUATIONS)
    judges = {model: find_judge_or_votes(model, label) for model in models}
    measured = {model: evaluate_judge(destination, judge, source, max(0, probes)) for model, judge in judges.items()}
    if len(measured) == 1:
        return measured[models[0]].shown
    ranking = rank_judges({model: one.results for model, one in measured.items()})
    return {"ranking": list(map(asdict, ranking)), "judges": {model: one.shown for model, one in measured.items()}}

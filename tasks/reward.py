"""The tasks that make a reward, measure it, and hold it to the gate."""

from collections.abc import Sequence
from dataclasses import asdict

from rlhf_core.console import say
from rlhf_core.errors import GateError
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.reward_evidence import RewardEvidence
from rlhf_core.stages import best_of, measure, reward
from rlhf_core.stages.gate import decide_gate, reward_report
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.history import earlier_rewards
from rlhf_pipeline.artifacts.lineage import unseen_prompts
from rlhf_pipeline.artifacts.stages import reward as specs
from rlhf_pipeline.artifacts.stored_data import load_comparisons
from rlhf_pipeline.tasks.reporting import open_stage, publish_page
from rlhf_pipeline.tasks.stage import stage_task
from rlhf_pipeline.tasks.start import start_sample


@stage_task
def train_reward(context: RoundContext, refs: RoundRefs, preferences: str | None) -> str:
    """Each member of an ensemble is a stage, so that another `combine` or one more member retrains no other."""
    if not context.recipe.reward.is_ensemble:
        return _train(context, refs, reward.SINGLE_MODEL, preferences)
    assert preferences is not None
    reward.require_criteria(context.recipe, load_comparisons(context.registry, preferences))
    members = [_train(context, refs, role, preferences) for role in reward.member_roles(context.recipe)]
    spec = specs.combine_spec(context, refs, members, preferences)
    stored = spec.stored_version()
    if stored:
        return stored
    with open_stage(spec) as stage:
        sources = [context.setup.catalog.resolve(member) for member in members]
        reward.combine_members(context.setup, sources, start_sample(context, refs).typical, stage.output)
        return stage.publish({})


@stage_task
def train_gold_judge(context: RoundContext, refs: RoundRefs, preferences: str) -> str:
    return _train(context, refs, reward.GOLD_JUDGE, preferences)


def _train(context: RoundContext, refs: RoundRefs, role: reward.RewardRole, preferences: str | None) -> str:
    typical = start_sample(context, refs).typical
    spec = specs.train_spec(context, refs, role, preferences)
    stored = spec.stored_version()
    if stored:
        return stored
    given = specs.train_input(context, refs, role, preferences, typical)
    with open_stage(spec) as stage:
        trained = reward.train_reward(context.setup, given, stage)
        return stage.publish(specs.train_details(spec, trained), trained_from=given.base)


@stage_task
def adopt_reward(context: RoundContext, refs: RoundRefs, model: str) -> str:
    """Store an existing reward model, normalised like a trained one."""
    source = context.setup.catalog.resolve(model)
    typical = start_sample(context, refs).typical
    spec = specs.adopt_spec(context, refs, source)
    stored = spec.stored_version()
    if stored:
        return stored
    with open_stage(spec) as stage:
        reward.adopt_reward(context.setup, source, typical, stage.output)
        return stage.publish({})


@stage_task
def measure_reward(context: RoundContext, refs: RoundRefs, reward: str | None, preferences: str | None) -> str:
    """Returns the id of the run that holds the evidence. A `reward` of None is the recipe's `reward.judge`."""
    sample = start_sample(context, refs)
    spec = specs.measure_spec(context, refs, reward, preferences)
    finished = spec.finished_run()
    if finished:
        return finished.id
    given = specs.measure_input(context, refs, reward, preferences, sample)
    with open_stage(spec) as stage:
        evidence = measure.measure_reward(context.setup, given, stage.reporter)
        stage.run.store_result(evidence.model_dump(mode="json"))
        return stage.run.id


@stage_task
def try_best_of(context: RoundContext, refs: RoundRefs, reward: str | None, holdout: str | None) -> list[BestOf]:
    """Empty unless the reward and gold both score cheaply."""
    gold = specs.resolve_gold(context, holdout)
    if gold is None:
        return []
    pool = unseen_prompts(context, refs, "validation", reward)
    proxy = context.setup.identify(specs.proxy_settings(context, reward))
    given = best_of.plan_best_of(context.recipe, refs.start, pool.prompts, proxy, gold.judge)
    if given is None:
        return []
    spec = specs.best_of_spec(context, refs, given, pool)
    finished = spec.finished_run()
    result = finished.result() if finished else None
    if result:
        return [BestOf(**point) for point in result["points"]]
    with open_stage(spec) as stage:
        points = best_of.try_best_of(context.setup, given, stage)
        stage.run.store_result({"points": [asdict(point) for point in points]})
        return points


@stage_task
def report_reward(context: RoundContext, evidence: RewardEvidence, best_of: Sequence[BestOf]) -> None:
    page = reward_report(context.setup, evidence, earlier_rewards(context), best_of)
    publish_page(page, "reward", context.report_path("reward"), context.run)


@stage_task
def gate(context: RoundContext, evidence: RewardEvidence) -> None:
    """Raises GateError for a reward that may not be optimised against, and leaves the round open."""
    decision = decide_gate(context.recipe, evidence)
    if decision.refused:
        context.ledger.record(context.round, outcome="gate_refused", reason=decision.message)
        raise GateError(f"{decision.message} {decision.remedy}")
    context.ledger.record(context.round, outcome="open", reason=None)
    say(decision.message)

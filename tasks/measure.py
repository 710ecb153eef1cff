"""Measuring a round's reward, reporting on it, and holding it to the gate."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.records import Comparison
from rlhf_core.data.votes.withdrawal import still_counting
from rlhf_core.errors import GateError
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.rewards.evidence import RewardEvidence
from rlhf_core.runtime.console import say
from rlhf_core.stages import best_of, measure
from rlhf_core.stages.gate import decide_gate, reward_report
from rlhf_core.stages.measure import MeasureInput, is_probed
from rlhf_pipeline.artifacts.runs.evidence import reward_evidence
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.artifacts.versions.lineage import training_origin, training_prompts
from rlhf_pipeline.tasks.reward import load_gold, proxy_settings
from rlhf_pipeline.tasks.start import start_sample
from rlhf_pipeline.tasks.wiring.cache_keys import in_one_role, sampling_settings
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.reporting import publish_page
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def measure_reward(context: RoundContext, refs: RoundRefs, reward: str | None, preferences: str | None) -> str:
    """Returns the id of the run that holds the evidence. A `reward` of None is the recipe's `reward.judge`."""
    recipe = context.recipe
    sample = start_sample(context, refs)
    proxy = context.setup.identify(proxy_settings(context, reward))
    finished = (entry.preferences for entry in context.ledger.finished() if entry.preferences)
    anchors = next(finished, preferences) if preferences else None  # the first round's votes

    def load(ref: str | None) -> list[Comparison] | None:
        return load_comparisons(context.registry, ref) if ref else None

    def work(stage: OpenStage) -> dict[str, Any]:
        origin = training_origin(context.registry, reward)
        comparisons = load(preferences)
        first = load(anchors)
        given = MeasureInput(
            reward=proxy,
            split=context.load_split(refs),
            samples=sample.to_probe,
            comparisons=comparisons,
            training=training_prompts(context.registry, reward),
            trained_elsewhere=reward is not None and origin is None,
            training_comparisons=load(origin.inputs.get("preferences")) if origin and preferences is None else None,
            first_comparisons=first and still_counting(first, comparisons or []),
        )
        return measure.measure_reward(context.setup, given, stage.reporter).model_dump(mode="json")

    # The gate's limits are not in the key, so that changing them measures nothing again.
    inputs = {"reward": proxy.identity, "prompts": refs.prompts, "probed_on": refs.start}
    if preferences and anchors:
        inputs |= {"preferences": preferences, "anchors": anchors}
    for name, benchmark in recipe.reward.gate.benchmarks.items():
        inputs[f"benchmark_{name}"] = reading_identity(benchmark)
    if recipe.reward.steps:
        inputs["steps"] = reading_identity(recipe.reward.steps)
    settings = sampling_settings(context) | {"precision": recipe.hardware.precision}
    if not is_probed(recipe):
        settings["probed"] = False
    return Stage(context, "measure the reward", settings, inputs).result(work).run_id


@stage_task
def try_best_of(context: RoundContext, refs: RoundRefs, reward: str | None, holdout: str | None) -> list[BestOf]:
    """Empty unless the reward and gold both score cheaply."""
    gold = load_gold(context, holdout)
    if gold is None:
        return []
    pool = context.unseen_prompts(refs, "validation", reward)
    proxy = context.setup.identify(proxy_settings(context, reward))
    given = best_of.plan_best_of(context.recipe, refs.start, pool.prompts, proxy, gold.judge)
    if given is None:
        return []

    def work(stage: OpenStage) -> dict[str, Any]:
        return {"points": [asdict(point) for point in best_of.try_best_of(context.setup, given, stage)]}

    settings = {"answers": given.answers, "prompts": len(given.prompts)} | sampling_settings(context)
    inputs = {"policy": refs.start, "prompts": refs.prompts, "gold": gold.judge.identity, "reward": proxy.identity}
    inputs |= in_one_role("unseen_by", list(pool.ruled_out))
    stored = Stage(context, "try best-of-n", settings, inputs).result(work)
    return [BestOf(**point) for point in stored.values["points"]]


@stage_task
def report_reward(context: RoundContext, evidence: RewardEvidence, points: Sequence[BestOf]) -> None:
    run_ids = [entry.reward_run_id for entry in context.ledger.finished()]
    earlier = [reward_evidence(context.workspace, run_id) for run_id in run_ids if run_id]
    page = reward_report(context.setup, evidence, earlier, points)
    publish_page(page, "reward", context.report_path("reward"), context.run)


@stage_task
def gate(context: RoundContext, evidence: RewardEvidence) -> None:
    """Raises GateError for a reward that may not be optimised against, and leaves the round open."""
    decision = decide_gate(context.recipe, evidence)
    if decision.refused:
        context.ledger.record(context.round, outcome="gate_refused", reason=decision.message)
        raise GateError(f"{decision.message} {decision.remedy}")
    context.note_going_on()
    say(decision.message)

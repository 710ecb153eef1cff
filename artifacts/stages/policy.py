"""What training a candidate, testing it and reporting on it are made from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from rlhf_core.data.sources import reading_identity
from rlhf_core.evaluation.curves import BestOf
from rlhf_core.evaluation.policy_evidence import Training
from rlhf_core.policy.checkpoints import Progress
from rlhf_core.recipe import Recipe
from rlhf_core.reports.review_panel import Circumstances
from rlhf_core.stages.gold import Gold
from rlhf_core.stages.optimize import OptimizeInput
from rlhf_core.stages.promote import Decision, PromotionInput
from rlhf_core.stages.report import ReportInput
from rlhf_core.stages.reward import judges_share
from rlhf_core.stages.start import StartSample
from rlhf_core.stages.unseen import UnseenPool
from rlhf_pipeline.artifacts import history
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.lineage import unseen_prompts
from rlhf_pipeline.artifacts.stages.cache_keys import generator_settings, guard_inputs, numbered
from rlhf_pipeline.artifacts.stages.reward import proxy_settings, resolve_gold
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import load_comparisons

MOST_VOTERS_NAMED = 12
TEST_KEYS = {"prompts", "allow_longer", "guards", "suites", "retention"}  # those of `gold` that bear on a test


@dataclass(frozen=True)
class OptimizeRequest:
    spec: StageSpec
    given: OptimizeInput


def optimize_request(
    context: RoundContext, refs: RoundRefs, teacher: str | None, holdout: str | None, sample: StartSample
) -> OptimizeRequest:
    """`teacher` is the reward model, the preferences for a method that needs no reward, or None for `reward.judge`."""
    recipe = context.recipe
    setup = context.setup
    split = context.load_split(refs)
    gold = resolve_gold(context, holdout)
    if gold and gold.judge.settings.asks_people:
        gold = None  # people decide the promotion, and are not asked during training
    validation = UnseenPool(split.pool("validation"))
    if gold:
        validation = unseen_prompts(context, refs, "validation", teacher)

    inputs = {"start": refs.start, "original": refs.original, "prompts": refs.prompts}
    if recipe.optimize.needs_reward:
        reward = proxy_settings(context, teacher)
        comparisons = []
        inputs["reward"] = setup.identify(reward).identity
    else:
        reward = None
        inputs["preferences"] = teacher or ""
        comparisons = load_comparisons(context.registry, inputs["preferences"])
    if gold:
        inputs["gold"] = gold.judge.identity
    if recipe.reward.bonus:
        inputs["bonus"] = setup.identify(recipe.reward.bonus.judge).identity
    if recipe.optimize.ptx:
        inputs["ptx"] = reading_identity(recipe.optimize.ptx)
    if recipe.optimize.plugin_identity:
        inputs["algorithm"] = recipe.optimize.plugin_identity
    inputs |= numbered("unseen_by", list(validation.ruled_out))

    versions = {"start_policy": refs.start, "original_policy": refs.original, "reward": inputs.get("reward", "")}
    return OptimizeRequest(
        StageSpec(context, "optimize", _optimize_settings(recipe, gold), inputs, "policy"),
        OptimizeInput(
            refs.start, refs.original, split, sample, reward, comparisons, gold, validation.prompts, versions
        ),
    )


def _optimize_settings(recipe: Recipe, gold: Gold | None) -> dict[str, Any]:
    not_for_training = {"gold": {"judge", "suites", "retention", "best_of", "max_prompts"}}
    settings = recipe.model_dump(mode="json", include={"optimize", "policy", "gold", "seed"}, exclude=not_for_training)
    settings["gold"]["validation_prompts"] = recipe.gold.validation_prompts or recipe.gold.prompts
    del settings["gold"]["prompts"]  # the size of the test is no reason to train again
    if recipe.reward.bonus:
        settings["bonus_weight"] = recipe.reward.bonus.weight
    if not recipe.optimize.needs_reward:
        settings["judge_share"] = judges_share(recipe)
    settings["precision"] = recipe.hardware.precision
    settings["gold_trusted"] = gold is not None and not gold.failures
    return settings | generator_settings(recipe)


def candidate_details(progress: Progress, training: Training) -> dict[str, Any]:
    """What is noted on the version of a trained policy."""
    kl = next((point.kl for point in training.points if point.step == progress.best_step), None)
    return {"step": progress.best_step, "steps": progress.step, "stopped": progress.stopped, "kl": kl}


@dataclass(frozen=True)
class PromotionRequest:
    spec: StageSpec
    given: PromotionInput


def promotion_request(
    context: RoundContext, refs: RoundRefs, candidate: str, reward: str | None, gold: Gold
) -> PromotionRequest:
    recipe = context.recipe
    position, reuses = context.ledger.test_prompts_used()
    pool = unseen_prompts(context, refs, "test", reward)
    gold_settings = recipe.gold.model_dump(mode="json", include=TEST_KEYS)
    if context.most_test_prompts > recipe.gold.prompts:
        gold_settings["max_prompts"] = context.most_test_prompts
    settings = {"gold": gold_settings, "seed": recipe.seed, "used": {"test_position": position, "test_reuses": reuses}}
    settings["sampling"] = context.setup.sampling.model_dump(mode="json")
    inputs = {"candidate": candidate, "champion": refs.champion, "original": refs.original, "prompts": refs.prompts}
    inputs["gold"] = gold.judge.identity
    inputs |= guard_inputs(context.setup.catalog, recipe)
    inputs |= numbered("unseen_by", list(pool.ruled_out))
    given = PromotionInput(
        candidate=candidate,
        policies=refs,
        gold=gold,
        proxy=proxy_settings(context, reward) if recipe.optimize.needs_reward else None,
        split=context.load_split(refs),
        pool=pool.prompts,
        most_prompts=context.most_test_prompts,
        attempt=context.ledger.attempts_on(refs.champion) + 1,
        position=position,
        reuses=reuses,
        seed_name=context.test_seed_name,
    )
    return PromotionRequest(StageSpec(context, "test", settings | generator_settings(recipe), inputs), given)


def report_input(
    context: RoundContext, refs: RoundRefs, candidate: str, decision: Decision, best_of: Sequence[BestOf]
) -> ReportInput:
    workspace = context.workspace
    reward_run = context.ledger.rounds()[-1].reward_run_id
    return ReportInput(
        candidate=candidate,
        decision=decision,
        test=history.stored_test_evidence(workspace, decision.test_run_id),
        earlier_tests=history.earlier_tests(context, decision.test_run_id),
        training=history.training_of(workspace, candidate),
        reward=history.reward_evidence(workspace, reward_run) if reward_run else None,
        best_of=best_of,
        circumstances=_circumstances(context, refs, candidate, decision),
    )


def _circumstances(context: RoundContext, refs: RoundRefs, candidate: str, decision: Decision) -> Circumstances:
    entry = context.ledger.rounds()[-1]
    judge = context.recipe.reward.judge
    models = {
        "Candidate": candidate,
        "Champion": refs.champion,
        "Original": f"{refs.original}, from {context.recipe.policy.model}",
        "Reward": entry.reward or (context.setup.identify(judge).name if judge else "the candidate's implicit one"),
        "Gold": decision.gold or "none",
    }
    voters: Counter[str] = Counter()
    for comparison in load_comparisons(context.registry, entry.preferences) if entry.preferences else ():
        voters.update(f"{vote.voter or 'unnamed'} ({vote.voter_kind})" for vote in comparison.votes)
    most = dict(voters.most_common(MOST_VOTERS_NAMED))
    if len(voters) > len(most):
        most[f"{len(voters) - len(most):,} others"] = voters.total() - sum(most.values())

    links = {"This round in MLflow": context.run.link}
    if entry.reward_run_id:
        links["The reward's report"] = context.report_path("reward").name
    if context.round > 1:
        earlier = context.workspace.report(context.name, context.round - 1, "policy")
        links["The round before"] = f"../{earlier.parent.name}/{earlier.name}"
    return Circumstances(f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC", models, most, links)

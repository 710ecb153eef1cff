"""Making reward models: the one that is optimised against, an ensemble's members, and the `holdout` judge."""

from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.evaluation.rewards.accuracy import RewardReport
from rlhf_core.judges.settings import ImplicitJudge, JudgeSettings, ModelJudge
from rlhf_core.rounds.gold import Gold, choose_gold, judges_share
from rlhf_core.stages import reward
from rlhf_core.stages.reward import GOLD_JUDGE, SINGLE_MODEL, RewardInput, RewardRole, training_for
from rlhf_pipeline.artifacts.store.references import Reference
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.tasks.start import start_sample
from rlhf_pipeline.tasks.wiring.cache_keys import in_one_role, sampling_settings
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage

GOLD = "gold"  # a `holdout` judge is stored as `NAME+gold`
MEMBERS = "members"


@stage_task
def train_reward(context: RoundContext, refs: RoundRefs, preferences: str | None) -> str:
    """Each member of an ensemble is a stage, so that another `combine` or one more member retrains no other."""
    if not context.recipe.reward.is_ensemble:
        return _train(context, refs, SINGLE_MODEL, preferences)
    assert preferences is not None
    reward.require_criteria(context.recipe, load_comparisons(context.registry, preferences))
    members = [_train(context, refs, role, preferences) for role in reward.member_roles(context.recipe)]

    def work(stage: OpenStage) -> str:
        sources = [context.setup.catalog.resolve(member) for member in members]
        reward.combine_members(context.setup, sources, start_sample(context, refs).typical, stage.output)
        return stage.publish({})

    settings = {"reward": context.recipe.reward.blend().model_dump()}
    inputs = in_one_role("member", members) | {"preferences": preferences}
    return _stage(context, refs, "combine the reward models", settings, inputs).version(work)


@stage_task
def train_gold_judge(context: RoundContext, refs: RoundRefs, preferences: str) -> str:
    return _train(context, refs, GOLD_JUDGE, preferences)


def _train(context: RoundContext, refs: RoundRefs, role: RewardRole, preferences: str | None) -> str:
    recipe = context.recipe
    typical = start_sample(context, refs).typical
    training = training_for(recipe, role)
    base = context.setup.catalog.resolve(training.model or refs.original)
    settings = {
        "reward": training.model_dump(),
        "judge_share": judges_share(recipe),
        "criterion": role.criterion,
        "heads": role.heads,
    }
    inputs = {"base": base.identity}
    if recipe.reward.steps and training.kind == "process":
        inputs["steps"] = reading_identity(recipe.reward.steps)
    else:
        inputs["preferences"] = preferences or ""

    def work(stage: OpenStage) -> str:
        comparisons = load_comparisons(context.registry, preferences) if preferences else []
        given = RewardInput(role, base, context.load_split(refs), comparisons, typical)
        trained = reward.train_reward(context.setup, given, stage)
        details: dict[str, Any] = {"solutions" if "steps" in inputs else "comparisons": trained.examples}
        if trained.temperature:
            details["temperature"] = trained.temperature
        if role.is_gold:
            details["report"] = asdict(trained.report) if trained.report else None
        return stage.publish(details, trained_from=base)

    part = GOLD if role.is_gold else MEMBERS if role.is_member else None
    return _stage(context, refs, role.title, settings, inputs, part).version(work)


@stage_task
def adopt_reward(context: RoundContext, refs: RoundRefs, model: str) -> str:
    """Store an existing reward model, normalised like a trained one."""
    source = context.setup.catalog.resolve(model)
    typical = start_sample(context, refs).typical

    def work(stage: OpenStage) -> str:
        reward.adopt_reward(context.setup, source, typical, stage.output)
        return stage.publish({})

    options = context.recipe.reward.model_dump(include={"label", "format", "max_length", "sees_reasoning"})
    settings = {"reward": {"from": source.name, **options}}
    return _stage(context, refs, "adopt the reward model", settings, {"adopted": source.identity}).version(work)


def load_gold(context: RoundContext, holdout: str | None) -> Gold | None:
    """The round's gold judge. `holdout` is the model that was trained for that, if the recipe asks for one."""
    return choose_gold(context.setup, holdout, holdout_report(context, holdout) if holdout else None)


def holdout_report(context: RoundContext, holdout: str) -> RewardReport | None:
    """How accurate a `holdout` judge is on votes that it did not learn."""
    stored = context.registry.get(holdout).origin.details["report"]
    return TypeAdapter(RewardReport).validate_python(stored) if stored else None


def proxy_settings(context: RoundContext, reward: str | None) -> JudgeSettings:
    """The judge that scores by a stored model or, with none, the recipe's `reward.judge`."""
    if reward is None:
        assert context.recipe.reward.judge is not None
        return context.recipe.reward.judge
    return ImplicitJudge(model=reward) if Reference.parse(reward).kind == "policy" else ModelJudge(model=reward)


def _stage(
    context: RoundContext,
    refs: RoundRefs,
    title: str,
    settings: dict[str, Any],
    inputs: dict[str, str],
    part: str | None = None,
) -> Stage:
    """Every reward model is normalised on the starting policy's answers, so what decides those is added."""
    settings = settings | {"precision": context.recipe.hardware.precision} | sampling_settings(context)
    inputs = inputs | {"prompts": refs.prompts, "normalised_on": refs.start}
    return Stage(context, title, settings, inputs, "reward", part)

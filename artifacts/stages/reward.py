"""What the stages that make and measure a reward are made from."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter

from rlhf_core.data.records import Comparison
from rlhf_core.data.sources import reading_identity
from rlhf_core.data.withdrawal import still_counting
from rlhf_core.evaluation.reward_report import RewardReport
from rlhf_core.judges.settings import ImplicitJudge, JudgeSettings, ModelJudge
from rlhf_core.models.source import ModelSource
from rlhf_core.stages.best_of import BestOfInput
from rlhf_core.stages.gold import Gold, holdout_gold, named_gold
from rlhf_core.stages.measure import MeasureInput, is_probed
from rlhf_core.stages.reward import RewardInput, RewardRole, TrainedReward, TypicalAnswers, judges_share, training_for
from rlhf_core.stages.start import StartSample
from rlhf_core.stages.unseen import UnseenPool
from rlhf_pipeline.artifacts.context import RoundContext, RoundRefs
from rlhf_pipeline.artifacts.lineage import training_origin, training_prompts
from rlhf_pipeline.artifacts.references import Reference
from rlhf_pipeline.artifacts.stages.cache_keys import numbered, sampling_settings
from rlhf_pipeline.artifacts.stages.spec import StageSpec
from rlhf_pipeline.artifacts.stored_data import load_comparisons

GOLD = "gold"  # a `holdout` judge is stored as `NAME+gold`
MEMBERS = "members"


def proxy_settings(context: RoundContext, reward: str | None) -> JudgeSettings:
    """The round's reward as a judge.

    `reward` is a stored reward model, a policy whose implicit reward is meant, or None for the recipe's `reward.judge`.
    """
    if reward is None:
        assert context.recipe.reward.judge is not None
        return context.recipe.reward.judge
    return ImplicitJudge(model=reward) if Reference.parse(reward).kind == "policy" else ModelJudge(model=reward)


def resolve_gold(context: RoundContext, holdout: str | None) -> Gold | None:
    """The round's gold judge. `holdout` is the model that was trained for that, if the recipe asks for one."""
    if holdout is None:
        return named_gold(context.setup)
    stored = context.registry.get(holdout).origin.details["report"]
    report = TypeAdapter(RewardReport).validate_python(stored) if stored else None
    return holdout_gold(context.setup, holdout, report)


def train_spec(context: RoundContext, refs: RoundRefs, role: RewardRole, preferences: str | None) -> StageSpec:
    recipe = context.recipe
    training = training_for(recipe, role)
    settings = {
        "reward": training.model_dump(),
        "judge_share": judges_share(recipe),
        "criterion": role.criterion,
        "heads": role.heads,
    }
    inputs = {"base": _base(context, refs, role).identity}
    if recipe.reward.steps and training.kind == "process":
        inputs["steps"] = reading_identity(recipe.reward.steps)
    else:
        inputs["preferences"] = preferences or ""
    part = None
    if role.is_gold:
        part = GOLD
    elif role.is_member:
        part = MEMBERS
    return _reward_spec(context, refs, role.title, settings, inputs, part)


def train_input(
    context: RoundContext, refs: RoundRefs, role: RewardRole, preferences: str | None, typical: TypicalAnswers
) -> RewardInput:
    comparisons = _comparisons(context, preferences) or []
    return RewardInput(role, _base(context, refs, role), context.load_split(refs), comparisons, typical)


def train_details(spec: StageSpec, trained: TrainedReward) -> dict[str, Any]:
    """What is noted on the version of a trained model."""
    noun = "solutions" if "steps" in spec.inputs else "comparisons"
    details: dict[str, Any] = {noun: trained.examples}
    if trained.temperature:
        details["temperature"] = trained.temperature
    if spec.part == GOLD:
        details["report"] = asdict(trained.report) if trained.report else None
    return details


def combine_spec(context: RoundContext, refs: RoundRefs, members: Sequence[str], preferences: str) -> StageSpec:
    settings = {"reward": context.recipe.reward.blend().model_dump()}
    inputs = numbered("member", members) | {"preferences": preferences}
    return _reward_spec(context, refs, "combine the reward models", settings, inputs)


def adopt_spec(context: RoundContext, refs: RoundRefs, source: ModelSource) -> StageSpec:
    options = context.recipe.reward.model_dump(include={"label", "format", "max_length", "sees_reasoning"})
    settings = {"reward": {"from": source.name, **options}}
    return _reward_spec(context, refs, "adopt the reward model", settings, {"adopted": source.identity})


def measure_spec(context: RoundContext, refs: RoundRefs, reward: str | None, preferences: str | None) -> StageSpec:
    """The gate's limits are not in it, so that changing them measures nothing again."""
    recipe = context.recipe
    proxy = context.setup.identify(proxy_settings(context, reward))
    inputs = {"reward": proxy.identity, "prompts": refs.prompts, "probed_on": refs.start}
    if preferences:
        inputs |= {"preferences": preferences, "anchors": _first_preferences(context, preferences)}
    for name, benchmark in recipe.reward.gate.benchmarks.items():
        inputs[f"benchmark_{name}"] = reading_identity(benchmark)
    if recipe.reward.steps:
        inputs["steps"] = reading_identity(recipe.reward.steps)
    settings = sampling_settings(context) | {"precision": recipe.hardware.precision}
    if not is_probed(recipe):
        settings["probed"] = False
    return StageSpec(context, "measure the reward", settings, inputs)


def measure_input(
    context: RoundContext, refs: RoundRefs, reward: str | None, preferences: str | None, sample: StartSample
) -> MeasureInput:
    origin = training_origin(context.registry, reward)
    made_with = origin.inputs.get("preferences") if origin and preferences is None else None
    comparisons = _comparisons(context, preferences)
    first = _comparisons(context, _first_preferences(context, preferences) if preferences else None)
    return MeasureInput(
        reward=context.setup.identify(proxy_settings(context, reward)),
        split=context.load_split(refs),
        samples=sample.to_probe,
        comparisons=comparisons,
        training=training_prompts(context.registry, reward),
        trained_elsewhere=reward is not None and origin is None,
        training_comparisons=_comparisons(context, made_with),
        first_comparisons=first and still_counting(first, comparisons or []),
    )


def best_of_spec(context: RoundContext, refs: RoundRefs, given: BestOfInput, pool: UnseenPool) -> StageSpec:
    settings = {"answers": given.answers, "prompts": len(given.prompts)} | sampling_settings(context)
    inputs = {
        "policy": refs.start,
        "prompts": refs.prompts,
        "gold": given.gold.identity,
        "reward": given.proxy.identity,
    }
    return StageSpec(context, "try best-of-n", settings, inputs | numbered("unseen_by", list(pool.ruled_out)))


def _reward_spec(
    context: RoundContext,
    refs: RoundRefs,
    title: str,
    settings: dict[str, Any],
    inputs: dict[str, str],
    part: str | None = None,
) -> StageSpec:
    """Every reward model is normalised on the starting policy's answers, so what decides those is added."""
    settings = settings | {"precision": context.recipe.hardware.precision} | sampling_settings(context)
    inputs = inputs | {"prompts": refs.prompts, "normalised_on": refs.start}
    return StageSpec(context, title, settings, inputs, "reward", part)


def _base(context: RoundContext, refs: RoundRefs, role: RewardRole) -> ModelSource:
    return context.setup.catalog.resolve(training_for(context.recipe, role).model or refs.original)


def _first_preferences(context: RoundContext, current: str) -> str:
    return next((entry.preferences for entry in context.ledger.finished() if entry.preferences), current)


def _comparisons(context: RoundContext, ref: str | None) -> list[Comparison] | None:
    return load_comparisons(context.registry, ref) if ref else None

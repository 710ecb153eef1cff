"""Training the round's candidate."""

from typing import Any

from rlhf_core.data.formats.sources import reading_identity
from rlhf_core.data.splits.unseen import UnseenPool
from rlhf_core.labelling.records import votes_would_be_lost
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.gold import Gold, gold_for_training, judges_share
from rlhf_core.stages import optimize
from rlhf_core.stages.optimize import OptimizeInput
from rlhf_pipeline.artifacts.versions.data import load_comparisons
from rlhf_pipeline.tasks.reward import load_gold, proxy_settings
from rlhf_pipeline.tasks.start import start_sample
from rlhf_pipeline.tasks.wiring.cache_keys import FURTHER_TESTS, environment_settings, in_one_role, playing_settings
from rlhf_pipeline.tasks.wiring.context import RoundContext, RoundRefs
from rlhf_pipeline.tasks.wiring.retries import stage_task
from rlhf_pipeline.tasks.wiring.stage import OpenStage, Stage


@stage_task
def optimize_policy(
    context: RoundContext, refs: RoundRefs, reward: str | None, preferences: str | None, holdout: str | None
) -> str:
    """`reward` is None for `reward.judge`. The `preferences` are for a method that learns from stored votes."""
    recipe = context.recipe
    setup = context.setup
    sample = start_sample(context, refs)
    split = context.load_split(refs)
    gold = gold_for_training(load_gold(context, holdout))
    validation = context.unseen_prompts(refs, "validation", reward) if gold else UnseenPool(split.pool("validation"))
    proxy = proxy_settings(context, reward) if recipe.optimize.needs_reward else None

    inputs = {"start": refs.start, "original": refs.original, "prompts": refs.prompts}
    if proxy:
        inputs["reward"] = setup.identify(proxy).identity
    if recipe.optimize.reads_votes:
        inputs["preferences"] = preferences or ""
    if gold:
        inputs["gold"] = gold.judge.identity
    if recipe.reward.bonus:
        inputs["bonus"] = setup.identify(recipe.reward.bonus.judge).identity
    if recipe.optimize.ptx:
        inputs["ptx"] = reading_identity(recipe.optimize.ptx)
    if recipe.optimize.plugin_identity:
        inputs["algorithm"] = recipe.optimize.plugin_identity
    inputs |= in_one_role("unseen_by", list(validation.ruled_out))

    def work(stage: OpenStage) -> str:
        votes = load_comparisons(context.registry, inputs["preferences"]) if "preferences" in inputs else []
        versions = {"start_policy": refs.start, "original_policy": refs.original, "reward": inputs.get("reward", "")}
        given = OptimizeInput(
            refs.start, refs.original, split, sample, proxy, votes, gold, validation.prompts, versions
        )
        result = optimize.optimize(setup, given, stage)
        progress = result.progress
        training = optimize.summarise_training(progress, stage.run.history)
        if training.points:
            stage.run.store_result(training.model_dump(mode="json"))
        kl = next((point.kl for point in training.points if point.step == progress.best_step), None)
        details = {"step": progress.best_step, "steps": progress.step, "stopped": progress.stopped, "kl": kl}
        return stage.publish_checkpoint(result.folder, progress.best_step, details)

    def spare_peoples_test() -> None:
        if votes := context.votes_on_test():
            raise votes_would_be_lost(votes)

    settings = _settings(recipe, gold) | playing_settings(context)
    settings |= environment_settings(setup.catalog, recipe, for_gold=True)
    return Stage(context, "optimize", settings, inputs, "policy").version(work, spare_peoples_test)


def _settings(recipe: Recipe, gold: Gold | None) -> dict[str, Any]:
    not_for_training = {"gold": {"judge", "user", "best_of", "max_prompts", "confirm", *FURTHER_TESTS}}
    settings = recipe.model_dump(mode="json", include={"optimize", "policy", "gold", "seed"}, exclude=not_for_training)
    settings["gold"]["validation_prompts"] = recipe.gold.validation_prompts or recipe.gold.prompts
    del settings["gold"]["prompts"]  # the size of the test is no reason to train again
    if recipe.reward.bonus:
        settings["bonus_weight"] = recipe.reward.bonus.weight
    if recipe.optimize.reads_votes:
        settings["judge_share"] = judges_share(recipe)
    settings["precision"] = recipe.hardware.precision
    settings["gold_trusted"] = gold is not None and not gold.failures
    return settings

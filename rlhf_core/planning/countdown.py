"""Timing a recipe's models, to say how long each stage will take and how much of a round is left."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rlhf_core.data.records import Comparison
from rlhf_core.data.splits.sides import Split
from rlhf_core.data.transcripts import whole_text
from rlhf_core.errors import brief
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.models.settings import USUAL_ANSWER_TOKENS
from rlhf_core.models.storage.loading import load_config
from rlhf_core.planning.forecast import UNTIMED, Forecast, Workload
from rlhf_core.planning.room import CHARACTERS_IN_A_TOKEN, typical_prompt_tokens
from rlhf_core.planning.rough_speed import rough_speed
from rlhf_core.planning.sizing.machine import Machine
from rlhf_core.planning.sizing.shapes import shape_of
from rlhf_core.planning.timing import Speed, time_classifier, time_policy
from rlhf_core.recipe import Recipe
from rlhf_core.reward.tournament import can_learn_from_variants, is_tournament_for_length
from rlhf_core.rounds.gold import trains_gold_judge
from rlhf_core.rounds.setup import RoundPolicies, Setup
from rlhf_core.rounds.start import StartSample, training_settings
from rlhf_core.runtime.console import in_words, say

SHARE_OF_THE_LIMIT = 0.75  # that a served answer typically takes, if it is one that runs past the cap of training


@dataclass(frozen=True)
class Countdown:
    """The seconds that each stage of a round is expected to take. It is empty if the models could not be timed."""

    seconds: dict[str, float]

    def announce(self, stage: str) -> None:
        """Say how much is left, as this stage starts."""
        if stage in self.seconds:
            stages = list(self.seconds)
            left = sum(self.seconds[name] for name in stages[stages.index(stage) :])
            say(f"About {in_words(left)} left in this round.")


def make_countdown(
    setup: Setup,
    policies: RoundPolicies,
    split: Split,
    sample: StartSample,
    comparisons: Sequence[Comparison],
    done: Collection[str],
) -> Countdown:
    """Time a round that has begun, leaving out the stages that are `done`. `comparisons` are those stored so far."""
    sampling = setup.sampling
    answer_tokens = fmean(len(whole_text(answer)) for answer in sample.answers) / CHARACTERS_IN_A_TOKEN
    if setup.recipe.environment is None:  # the cap is on one turn
        answer_tokens = min(sampling.max_new_tokens, answer_tokens)
    run_on = max(answer_tokens, SHARE_OF_THE_LIMIT * (sampling.serving.max_new_tokens or 0))
    work = replace(
        workload(setup.recipe, split, comparisons, demonstrations=0, opponents=policies.opponents),
        answer_tokens=answer_tokens,
        served_tokens=fmean([answer_tokens, run_on], weights=[1 - sample.unfinished, sample.unfinished]),
        decodings=2 if sampling.serving.temperature else 1,
        penalises_loops=bool(training_settings(setup.recipe, sample).loop_penalty),
    )
    seconds = time_stages(setup, policies.start, work)
    return Countdown({stage: taken for stage, taken in seconds.items() if stage not in done})


def workload(
    recipe: Recipe, split: Split, comparisons: Sequence[Comparison], demonstrations: int, opponents: int
) -> Workload:
    """The sizes that a round's time depends on, if answers fill their limits. The candidate has `opponents`."""
    sampling = recipe.sampling
    prompt_tokens = typical_prompt_tokens(recipe, [row for row in split.prompts if row.in_pool])
    validation = len(split.pool("validation"))
    test = len(split.pool("test"))
    return Workload(
        prompt_tokens=prompt_tokens,
        answer_tokens=sampling.max_new_tokens,
        served_tokens=sampling.serving.max_new_tokens or max(sampling.max_new_tokens, USUAL_ANSWER_TOKENS),
        decodings=2 if sampling.serving.temperature else 1,
        penalises_loops=recipe.optimize.loop_penalty != 0,
        validation_prompts=validation,
        test_prompts=test,
        comparisons=len(comparisons),
        is_tournament=is_tournament_for_length(comparisons),
        demonstrations=demonstrations,
        policies_tested=opponents + 1,
    )


def time_stages(setup: Setup, policy: str, work: Workload, elsewhere: Machine | None = None) -> dict[str, float]:
    """The seconds of each stage, here or on a machine `elsewhere`.

    It is empty, with a warning, if a model cannot be timed: that must not stop a round.
    """
    try:
        return _forecast(setup, policy, work, elsewhere).seconds()
    except Exception as error:  # a stand-in for an unusual architecture may fail in any way
        say(f"Warning: the stages could not be timed ({brief(error)}).")
        return {}


def _forecast(setup: Setup, policy: str, work: Workload, elsewhere: Machine | None) -> Forecast:
    """Time each of the recipe's models once. Judges that are not classifiers are taken to need no time."""
    recipe = setup.recipe
    (folder,) = setup.catalog.config_folders(policy)
    shape = shape_of(policy, folder, policy=True)
    if elsewhere:
        rows = min(recipe.hardware.sampling_rows, math.ceil(recipe.optimize.batch_size / recipe.hardware.world_size))
        policy_speed = rough_speed(shape, elsewhere, recipe.hardware, rows=rows, lora=bool(recipe.optimize.lora))
    else:
        policy_speed = time_policy(folder, shape, recipe.optimize, setup.hardware)
    speeds: dict[str, Speed] = {}

    def judge_speed(judge: JudgeSettings | None) -> Speed:
        if judge is None or judge.classifier is None:
            return UNTIMED
        if judge.classifier not in speeds:
            speeds[judge.classifier] = _classifier_speed(setup, judge.classifier, elsewhere)
        return speeds[judge.classifier]

    by_variants = False
    if recipe.reward.judge:
        reward = judge_speed(recipe.reward.judge)
    elif recipe.reward.existing:
        reward = _classifier_speed(setup, recipe.reward.existing, elsewhere)
    elif recipe.optimize.needs_reward or trains_gold_judge(recipe):
        base = recipe.reward.model or policy
        reward = _classifier_speed(setup, base, elsewhere, trained=True)
        model_type = load_config(base, setup.catalog.config_folders(base)[0]).model_type
        by_variants = work.is_tournament and can_learn_from_variants(recipe.reward, model_type)
    else:
        reward = Speed(read=2 * policy_speed.read, train=0.0, update=0.0)  # an implicit reward reads with two policies
    labeller = judge_speed(recipe.collect.judge if recipe.collect else None)
    gold = reward if trains_gold_judge(recipe) else judge_speed(recipe.gold_judge)
    return Forecast(
        recipe, work, policy=policy_speed, reward=reward, labeller=labeller, gold=gold, by_variants=by_variants
    )


def _classifier_speed(setup: Setup, model: str, elsewhere: Machine | None, *, trained: bool = False) -> Speed:
    folder = setup.catalog.config_folders(model)[0]
    lora = setup.recipe.reward.lora if trained else None
    if elsewhere:
        return rough_speed(shape_of(model, folder), elsewhere, setup.recipe.hardware, lora=bool(lora))
    return time_classifier(folder, shape_of(model, folder), setup.hardware, trained=trained, lora=lora)

"""Who the round's gold judge is, and how far it can be trusted.

"Gold" is the judge that evaluates the trained policy, and that training does not learn from. It is either one
that the recipe names, or the `holdout` judge: a second reward model, trained on votes that are kept from the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf_core.data.records import Comparison
from rlhf_core.data.splits.sides import Split
from rlhf_core.errors import InputError
from rlhf_core.evaluation.merit import Merit
from rlhf_core.evaluation.rewards.accuracy import RewardReport
from rlhf_core.evaluation.rewards.gate import judge_failures
from rlhf_core.judges.kind import Judge
from rlhf_core.judges.settings import EnvironmentJudge, JudgeSettings, ModelJudge
from rlhf_core.recipe import Recipe
from rlhf_core.rounds.setup import Setup


@dataclass(frozen=True)
class Gold:
    judge: Judge
    failures: list[str]  # the accuracy checks that a `holdout` judge failed. With any, it decides nothing
    description: str  # its name, and what it shares with the reward or the labels


def choose_gold(setup: Setup, holdout: str | None, report: RewardReport | None) -> Gold | None:
    """The `holdout` judge, whose accuracy is `report`, if the round has trained one. Else the recipe's, if any."""
    return _holdout_gold(setup, holdout, report) if holdout else _named_gold(setup)


def gold_for_training(gold: Gold | None) -> Gold | None:
    """The judge that evaluates checkpoints. People decide the promotion, and are not asked during training."""
    return None if gold is None or gold.judge.settings.asks_people else gold


def require_gold_to_compare(recipe: Recipe, *, has_a_holdout: bool) -> None:
    """Raise InputError unless gold can judge outside a round. A `holdout` judge is then the last that one trained."""
    if recipe.gold_judge is None:
        raise InputError(f"The recipe '{recipe.name}' has no judge to compare with. Give `gold.judge`.")
    if trains_gold_judge(recipe) and not has_a_holdout:
        raise InputError(f"'{recipe.name}' has not trained its `holdout` judge yet. Run a round, or give `gold.judge`.")


def models_that_teach(recipe: Recipe) -> list[str | None]:
    """The models that the recipe's policy starts or learns from. Gold may use no prompt that one was trained on."""
    models = [recipe.policy.model, recipe.reward.model, recipe.reward.existing]
    for judge in (recipe.reward.judge, recipe.reward.bonus.judge if recipe.reward.bonus else None):
        if judge:
            models += [settings.named_model for settings in (judge, *judge.part_judges.values())]
    return models


def trains_gold_judge(recipe: Recipe) -> bool:
    """Whether gold is a second reward model, which each round trains on votes of its own."""
    return recipe.gold_judge is not None and recipe.gold_judge.is_trained_in_round


def doubts_that_count(merit: Merit, recipe: Recipe, judge: JudgeSettings | None) -> Merit:
    """The doubts about a lead, less those that this judge is free of. None stands for a plain function."""
    if recipe.gold.allow_longer or (judge and judge.may_prefer_longer):
        merit = replace(merit, p_at_equal_length=0.0)
    if judge and judge.asks_people:  # their lead may end the labelling early, which favours neither policy
        merit = replace(merit, p_at_worst=0.0)
    return merit


def _holdout_gold(setup: Setup, model: str, report: RewardReport | None) -> Gold:
    recipe = setup.recipe
    trained_on = "other prompts of the same preferences: it shares their labellers' biases"
    if not recipe.learns_from_votes:
        trained_on = "the recipe's preferences: if the reward was too, it is not independent of the reward"
    elif recipe.sft and recipe.sft.chosen:
        trained_on += ", and `sft.chosen` has taught the original policy its winners"
    failures = judge_failures(report, recipe.reward.gate)
    return Gold(setup.identify(ModelJudge(model=model)), failures, f"{model}, trained on {trained_on}.")


def _named_gold(setup: Setup) -> Gold | None:
    recipe = setup.recipe
    if recipe.gold_judge is None:
        return None
    judge = setup.identify(recipe.gold_judge)
    rewards = []
    if recipe.reward.judge:
        rewards += _weights_identities(setup, recipe.reward.judge)
    if adds_own_reward(recipe, recipe.reward.judge) and recipe.environment and recipe.environment.factory:
        rewards += _weights_identities(setup, EnvironmentJudge())
    if recipe.reward.existing:
        rewards.append(setup.catalog.resolve(recipe.reward.existing).identity)

    if set(_weights_identities(setup, recipe.gold_judge)) & set(rewards):
        relation = (
            "which is also the reward, shares a part with it, or is the same judge with other options: it shows a gain "
            "on unseen prompts, and cannot show reward hacking"
        )
    elif judge.settings.asks_people:
        relation = "who saw the answers shuffled and without the models' names"
    elif recipe.collect and setup.identify(recipe.collect.judge).identity == judge.identity:
        relation = "which also labelled the preferences: it shares their biases, and not the reward model's errors"
    else:
        relation = "which is neither the reward nor the collection judge"
    return Gold(judge, [], f"{judge.name}, {relation}.")


def adds_own_reward(recipe: Recipe, reward: object) -> bool:
    """Whether training adds any reward that the environment has. It does not if `reward` or the bonus holds that."""
    judges = [reward, recipe.reward.bonus.judge if recipe.reward.bonus else None]
    is_held = any(isinstance(judge, JudgeSettings) and judge.reads_own_reward for judge in judges)
    return recipe.optimize.is_online and recipe.optimize.needs_reward and not is_held


def _weights_identities(setup: Setup, judge: JudgeSettings) -> list[str]:
    """The identities, without their options, of the judge and of any parts that it is the sum of."""
    return [setup.identify(settings).weights_identity for settings in (judge, *judge.part_judges.values())]


def judges_share(recipe: Recipe) -> float:
    """The share of the training votes that trains the `holdout` judge, and is kept from the reward and the policy."""
    if not trains_gold_judge(recipe):
        return 0.0
    return recipe.split.judge if recipe.learns_from_votes else 1.0


def training_votes(
    recipe: Recipe, split: Split, comparisons: Sequence[Comparison], *, for_gold: bool = False
) -> list[Comparison]:
    """The votes on training prompts: with `for_gold` the `holdout` judge's share of them, and otherwise the rest."""
    share = judges_share(recipe)
    training = split.select(comparisons, "train")
    return [comparison for comparison in training if split.is_judges(comparison.prompt, share) == for_gold]

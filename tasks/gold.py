"""The round's gold judge, and how far it can be trusted."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from rlhf_core.evaluation.gate import judge_failures
from rlhf_core.evaluation.reward_report import RewardReport
from rlhf_core.judges.settings import HoldoutJudge, HumanJudge, ModelJudge
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.tasks.job import Job
from rlhf_pipeline.tasks.judges import Judge, identify


@dataclass(frozen=True)
class Gold:
    judge: Judge
    failures: list[str]  # a `holdout` judge's, at the gate
    description: str


def resolve_gold(job: Job, holdout: str | None) -> Gold | None:
    """`holdout` is the judge that the round trained, if its recipe asks for one."""
    recipe, settings = job.recipe, job.recipe.gold_judge
    if settings is None:
        return None
    if isinstance(settings, HoldoutJudge):
        assert holdout is not None
        trained_on = "other prompts of the same preferences: it shares their labellers' biases"
        if not recipe.learns_from_votes:
            trained_on = "the recipe's preferences: if the reward was too, it is not independent of the reward"
        elif recipe.sft and recipe.sft.chosen:
            trained_on += ", and `sft.chosen` has taught the original policy its winners"
        description = f"{holdout}, trained on {trained_on}."
        stored = job.registry.get(holdout).origin.details["report"]
        failures = judge_failures(stored and TypeAdapter(RewardReport).validate_python(stored), recipe.reward.gate)
        return Gold(identify(job.registry, ModelJudge(model=holdout)), failures, description)
    judge = identify(job.registry, settings)
    rewards = [identify(job.registry, recipe.reward.judge).identity] if recipe.reward.judge else []
    rewards += [resolve_model(job.registry, recipe.reward.existing).identity] if recipe.reward.existing else []
    if judge.identity.partition(" (")[0] in [identity.partition(" (")[0] for identity in rewards]:
        relation = "which is also the reward: it shows a gain on unseen prompts, and cannot show reward hacking"
    elif isinstance(settings, HumanJudge):
        relation = "who saw the answers shuffled and without the models' names"
    elif recipe.collect and identify(job.registry, recipe.collect.judge).identity == judge.identity:
        relation = "which also labelled the preferences: it shares their biases, and not the reward model's errors"
    else:
        relation = "which is neither the reward nor the collection judge"
    return Gold(judge, [], f"{judge.name}, {relation}.")

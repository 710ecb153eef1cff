"""Timing a recipe's models, and saying how much of a round is left."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from rlhf_core.console import in_words, say
from rlhf_core.data.records import PromptRow, as_messages
from rlhf_core.data.splits import Split
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.errors import brief
from rlhf_core.forecast import UNTIMED, Forecast, Workload
from rlhf_core.judges.settings import HoldoutJudge, ModelJudge
from rlhf_core.recipe import Recipe
from rlhf_core.sizing import shape_of
from rlhf_core.timing import Speed, time_classifier, time_policy
from rlhf_pipeline.artifacts.models import config_folders
from rlhf_pipeline.artifacts.registry import Registry
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.policies import probe
from rlhf_pipeline.tasks.preferences import load_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import stage_task

CHARACTERS_IN_A_TOKEN = 4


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


def typical_prompt_tokens(recipe: Recipe, prompts: Sequence[PromptRow]) -> float:
    characters = fmean(sum(len(message.content) for message in as_messages(row.prompt)) for row in prompts)
    return min(recipe.policy.max_prompt_tokens, characters / CHARACTERS_IN_A_TOKEN)


def workload(
    recipe: Recipe, split: Split, answer_tokens: float, comparisons: int, demonstrations: int, policies_tested: int
) -> Workload:
    prompt_tokens = typical_prompt_tokens(recipe, [row for row in split.prompts if row.in_pool])
    sides = len(split.pool("validation")), len(split.pool("test"))
    return Workload(prompt_tokens, answer_tokens, *sides, comparisons, demonstrations, policies_tested)


def time_stages(registry: Registry, recipe: Recipe, policy: str, work: Workload) -> dict[str, float]:
    """Empty, with a warning, if a model cannot be timed. A forecast must never be what stops a round."""
    try:
        return _forecast(registry, recipe, policy, work).seconds()
    except Exception as error:  # a stand-in for an unusual architecture may fail in any way
        say(f"Warning: the stages could not be timed ({brief(error)}).")
        return {}


def _forecast(registry: Registry, recipe: Recipe, policy: str, work: Workload) -> Forecast:
    hardware = Hardware(recipe.hardware)

    def classifier(model: str, *, trained: bool = False) -> Speed:
        folder = config_folders(registry, model)[0]
        lora = recipe.reward.lora if trained else None
        return time_classifier(folder, shape_of(model, folder), hardware, trained=trained, lora=lora)

    (folder,) = config_folders(registry, policy)
    policy_speed = time_policy(folder, shape_of(policy, folder, policy=True), recipe.optimize, hardware)
    labeller = recipe.collect and recipe.collect.judge
    judges = (labeller, recipe.gold_judge, recipe.reward.judge)
    models = {judge.model for judge in judges if isinstance(judge, ModelJudge)}
    speeds = {model: classifier(model) for model in models}

    def judge_speed(judge: object) -> Speed:
        return speeds[judge.model] if isinstance(judge, ModelJudge) else UNTIMED

    if recipe.reward.judge:
        reward = judge_speed(recipe.reward.judge)
    elif recipe.reward.existing:
        reward = classifier(recipe.reward.existing)
    elif recipe.optimize.needs_reward or isinstance(recipe.gold_judge, HoldoutJudge):
        reward = classifier(recipe.reward.model or policy, trained=True)
    else:
        reward = Speed(2 * policy_speed.read, 0.0, 0.0)  # DPO's implicit reward reads with two policies
    gold = reward if isinstance(recipe.gold_judge, HoldoutJudge) else judge_speed(recipe.gold_judge)
    return Forecast(recipe, work, policy_speed, reward, judge_speed(labeller), gold)


@stage_task
def start_countdown(job: Job, basis: Basis, imported: list[str]) -> Countdown:
    """By now any fine-tuning is done, and the starting policy has shown how long its answers are."""
    recipe, registry = job.recipe, job.registry
    start = probe(job, basis)
    answer_tokens = min(recipe.optimize.max_new_tokens, fmean(map(len, start.answers)) / CHARACTERS_IN_A_TOKEN)
    earlier = next((entry.preferences for entry in reversed(job.ledger.finished()) if entry.preferences), None)
    comparisons = sum(len(load_comparisons(registry, ref)) for ref in ([earlier] if earlier else imported))
    policies = 1 + len({basis.original, basis.champion})
    work = workload(recipe, load_split(registry, basis.prompts), answer_tokens, comparisons, 0, policies)
    entry = job.ledger.rounds()[-1]  # a resumed round already has the results of some stages
    done = {"collect": entry.preferences, "train-reward": entry.reward_run_id, "optimize": entry.policy}
    seconds = time_stages(registry, recipe, basis.start, work)
    return Countdown({stage: taken for stage, taken in seconds.items() if not done.get(stage)})

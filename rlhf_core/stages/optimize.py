"""Training the round's candidate: the policy that will then be tested against the best so far.

"Gold" is a judge that training does not learn from. It evaluates checkpoints, picks the best and may stop training.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path

from rlhf_core.data.records import Comparison
from rlhf_core.data.splits.sides import Split, SplitPrompt, across_families
from rlhf_core.environments.environment import with_tools_offered
from rlhf_core.evaluation.policy_evidence import Point, RaisedAlarm, Training
from rlhf_core.judges.base import Scorer, mean_score
from rlhf_core.judges.model import reward_model_of
from rlhf_core.judges.registry import worker_loader
from rlhf_core.judges.settings import JudgeSettings
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.optimisation import Optimisation, Watch
from rlhf_core.policy.validation import Evaluation
from rlhf_core.rounds.gold import Gold, adds_own_reward, training_votes
from rlhf_core.rounds.setup import Setup, Workdir
from rlhf_core.rounds.start import StartSample, training_settings
from rlhf_core.rounds.texts import ptx_corpus

History = Callable[[str], dict[int, float]]  # a metric's name gives its value at each step


@dataclass(frozen=True)
class OptimizeInput:
    start: str  # the name of the policy to train
    original: str  # the name of the policy before any round
    split: Split
    sample: StartSample  # the starting policy's answers, which decide whether unfinished ones are penalised
    reward: JudgeSettings | Scorer | None  # None for a method that learns from `comparisons`
    comparisons: Sequence[Comparison] = ()  # of every part of the split: training, held-out and the rest
    gold: Gold | None = None  # None if no judge evaluates the policy during training
    validation: Sequence[SplitPrompt] = ()  # the prompts that gold may use
    # The names of the policies and the reward, copied into every row of the rollout tables.
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Optimized:
    folder: Path  # the candidate, which is the checkpoint at `progress.best_step`. With LoRA, its adapter
    progress: Progress


def optimize(setup: Setup, given: OptimizeInput, workdir: Workdir) -> Optimized:
    """Train until a stop, going on from the stage's last checkpoint if it has one.

    A reward model is loaded by each process that trains. Any other judge stays in this process.
    """
    recipe = setup.recipe
    bonus = recipe.reward.bonus
    if given.gold and given.gold.failures:
        workdir.reporter.say("  The gold judge failed the gate: it is logged, but stops, picks and promotes nothing.")

    reward = given.reward
    reward_loader = None
    if isinstance(reward, JudgeSettings):
        reward_loader = worker_loader(reward, setup.catalog)
        reward = None if reward_loader else setup.load_scorer(reward)
    training = Optimisation(
        start=setup.catalog.resolve(given.start),
        original=setup.catalog.resolve(given.original),
        sampling=setup.sampling,
        settings=training_settings(recipe, given.sample),
        seed=setup.seed("optimize"),
        folder=workdir.folder,
        watch=_watch(setup, given),
        prompts=given.split.pool("train"),
        comparisons=with_tools_offered(training_votes(recipe, given.split, given.comparisons), recipe.environment),
        corpus=ptx_corpus(recipe, given.split),
        reward_model=reward_loader,
        bonus_weight=bonus.weight if bonus else 0.0,
        bonus_is_required=bool(bonus and bonus.judge.applies_to_every_answer),
        versions=given.versions,
        stored_type=recipe.storage.dtype,
        judges_in_background=all(map(_runs_in_background, [given.reward, bonus.judge if bonus else None])),
        adds_own_reward=adds_own_reward(recipe, given.reward),
    )
    environment = setup.load_environment()
    progress = setup.run(
        training,
        workdir,
        reward=reward,
        bonus=setup.load_scorer(bonus.judge) if bonus else None,
        gold=setup.load_judge(given.gold.judge) if given.gold else None,
        environment=environment,
        gold_environment=setup.load_environment(for_gold=True) if recipe.gold.user else environment,
    )
    best = progress.best_step
    workdir.reporter.say(f"  Stopped after step {progress.step}: {progress.stopped}. The candidate is step {best}.")
    return Optimized(Checkpoints(workdir.folder).policy_folder(best), progress)


def _runs_in_background(judge: JudgeSettings | Scorer | None) -> bool:
    if isinstance(judge, JudgeSettings):
        return judge.runs_in_background
    return reward_model_of(judge) is None


def summarise_training(progress: Progress, history: History) -> Training:
    """The curves and alarms of a finished run, for its report and its diagnosis.

    The curves are on validation prompts or, with no gold, on the rollouts. They are empty if neither measured KL.
    """
    seconds = [0.0, *accumulate(history("time/step").values())]
    if progress.baseline is None:
        kl = history("policy/kl")
        proxy = history("proxy/reward")
        points = [
            Point(step=step, kl=kl[step], proxy=proxy[step], gold=None, seconds=seconds[step])
            for step in kl
            if step <= progress.step and step in proxy
        ]
        original_gold = None
    else:
        points = [
            Point(
                step=evaluation.step,
                kl=evaluation.kl,
                proxy=evaluation.proxy,
                gold=evaluation.gold,
                seconds=seconds[evaluation.step],
            )
            for evaluation in progress.evaluations
        ]
        # A judge that only compares gives win rates over the original, and the original's own is one half.
        original_gold = mean_score(progress.baseline.scores) if progress.baseline.scores else 0.5

    # Gold's highest-scoring checkpoint is not the candidate if it failed a guard, such as the limit on length.
    favourite = max(progress.evaluations[1:], key=lambda evaluation: evaluation.gold, default=None)
    return Training(
        points=points,
        original_gold=original_gold,
        chosen=progress.best_step,
        stopped=progress.stopped or "",
        alarms=_last_of_each_alarm(progress.evaluations),
        kl_to_start=max(history("policy/kl_to_start").values(), default=None),
        passed_over=favourite.failures if favourite and favourite.step != progress.best_step else [],
    )


def _watch(setup: Setup, given: OptimizeInput) -> Watch | None:
    """The settings for gold's evaluations during training. None if there is no gold judge.

    A judge that failed its accuracy checks gets a patience of None: it is recorded, but stops and picks nothing.
    """
    if given.gold is None:
        return None
    settings = setup.recipe.gold
    prompts = across_families(given.validation, settings.validation_prompts or settings.prompts)
    patience = None if given.gold.failures else settings.patience
    return Watch(
        prompts=prompts,
        guards=settings.guards_in_force,
        every=settings.every,
        patience=patience,
        seed=setup.seed("validation"),
    )


def _last_of_each_alarm(evaluations: Sequence[Evaluation]) -> list[RaisedAlarm]:
    """For each kind of alarm that was raised in training, the latest one, with the step at which it first was."""
    first_step: dict[str, int] = {}
    latest = {}
    for evaluation in evaluations:
        for alarm in evaluation.alarms:
            first = first_step.setdefault(alarm.name, evaluation.step)
            latest[alarm.name] = RaisedAlarm(f"step {evaluation.step} of training, and first at step {first}", alarm)
    return list(latest.values())

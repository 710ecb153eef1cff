"""RL against the round's reward, watched by gold."""

from statistics import fmean

from rlhf_core.data.splits import Split, across_families
from rlhf_core.evaluation.gold import Examiner
from rlhf_core.evaluation.policy_evidence import Point, Raised, Training
from rlhf_core.judges.base import Scorer
from rlhf_core.judges.settings import HumanJudge
from rlhf_core.models.hardware import Hardware
from rlhf_core.policy.algorithms import make_objective
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.loop import train
from rlhf_core.policy.rollout import Anchors, RolloutSource
from rlhf_core.policy.validation import Validator
from rlhf_pipeline.artifacts.reporter import checkpoint_name
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, load_judge, load_scorer, proxy_settings
from rlhf_pipeline.tasks.policies import load_policy
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.stage import Stage, stage_task


@stage_task
def optimize_policy(job: Job, basis: Basis, reward: str | None, holdout: str | None) -> str:
    """`reward` is None when the recipe's `reward.judge` is used directly."""
    recipe, gold = job.recipe, resolve_gold(job, holdout)
    if gold and isinstance(gold.judge.settings, HumanJudge):
        gold = None  # people decide the promotion, and are not asked during training
    scorer = proxy_settings(job, reward)
    proxy = identify(job.registry, scorer)
    elsewhere = {"gold": {"judge", "suites", "retention", "best_of"}}
    settings = recipe.model_dump(mode="json", include={"optimize", "policy", "gold", "seed"}, exclude=elsewhere)
    settings["gold"]["validation_prompts"] = recipe.gold.validation_prompts or settings["gold"]["prompts"]
    del settings["gold"]["prompts"]  # the size of the test is no reason to train again
    settings |= {"precision": recipe.hardware.precision, "gold_trusted": bool(gold and not gold.failures)}
    inputs = {"start": basis.start, "original": basis.original, "prompts": basis.prompts, "reward": proxy.identity}
    stage = Stage(job, "optimize", settings, inputs | ({"gold": gold.judge.identity} if gold else {}), "policy")
    if ref := stage.reusable():
        return ref
    with stage.open() as work:
        hardware, split = Hardware(recipe.hardware), load_split(job.registry, basis.prompts)
        versions = {"start_policy": basis.start, "original_policy": basis.original, "reward": proxy.identity}
        source = _rollouts(job, basis, split, load_scorer(job.registry, scorer, hardware), hardware)
        if gold and gold.failures:
            work.reporter.say("  The gold judge failed the gate: it is logged, but stops, picks and promotes nothing.")
        checkpoints = Checkpoints(work.folder)
        validator = _validator(job, source, split, gold) if gold else None
        progress = train(make_objective(source, versions), recipe.optimize, validator, checkpoints, work.reporter)
        best = progress.best_step
        work.reporter.say(f"  Stopped after step {progress.step}: {progress.stopped}. The candidate is step {best}.")
        training = _account(progress, work.run)
        work.run.store_result(training.model_dump(mode="json"))
        kl = next(point.kl for point in training.points if point.step == best)
        details = {"step": best, "steps": progress.step, "stopped": progress.stopped, "kl": kl}
        return work.publish(details, work.run.store_model(checkpoint_name(best), checkpoints.policy_folder(best), best))


def _account(progress: Progress, run: Run) -> Training:
    """Each alarm is shown as it last stood."""
    evaluations, baseline, level = progress.evaluations, progress.baseline, None
    points = [Point(e.step, e.kl, e.proxy, e.gold) for e in evaluations]
    if baseline is None:
        kl, proxy = run.history("policy/kl"), run.history("proxy/reward")
        points = [Point(step, kl[step], proxy[step], None) for step in range(1, progress.step + 1)]
    else:
        level = fmean(baseline.scores or [0.5])  # a judge that only compares gives the win rate over the original
    first = {alarm.name: e.step for e in reversed(evaluations) for alarm in e.alarms}
    alarms = {
        alarm.name: Raised(f"step {e.step} of training, and first at step {first[alarm.name]}", alarm)
        for e in evaluations
        for alarm in e.alarms
    }
    stop = {"chosen": progress.best_step, "stopped": progress.stopped}
    return Training.model_validate({"points": points, "original_gold": level, "alarms": list(alarms.values()), **stop})


def _rollouts(job: Job, basis: Basis, split: Split, proxy: Scorer, hardware: Hardware) -> RolloutSource:
    settings = job.recipe.optimize
    policy = load_policy(job, basis.start, hardware, trainable=settings.lora is None)
    # Without its adapters the policy is the round's start, which is the original only until one is promoted.
    start = policy.adapt(settings.lora, job.seed("adapters")) if settings.lora else None
    if basis.start == basis.original:
        start = original = start or load_policy(job, basis.original, hardware)
    else:
        original = load_policy(job, basis.original, hardware)
    if start is None and (settings.kl_budget is not None or settings.kl.reference == "start"):
        start = load_policy(job, basis.start, hardware)
    return RolloutSource(policy, Anchors(original, start), proxy, split.pool("train"), settings, job.seed("optimize"))


def _validator(job: Job, source: RolloutSource, split: Split, gold: Gold) -> Validator:
    settings, anchors = job.recipe.gold, source.anchors
    prompts = across_families(split.pool("validation"), settings.validation_prompts or settings.prompts)
    judge = load_judge(job, gold.judge, source.policy.hardware, "gold")
    examiner = Examiner(prompts, judge, anchors.original, settings.guards, job.recipe.optimize.max_kl)
    patience = None if gold.failures else settings.patience
    start = anchors.start or source.policy
    return Validator(examiner, source.reward, start, settings.every, patience, job.seed("validation"))

"""Training the round's candidate, watched by gold."""

from itertools import accumulate
from statistics import fmean
from typing import Any

from rlhf_core.data.sources import reading_identity
from rlhf_core.data.splits import SplitPrompt, across_families
from rlhf_core.distributed.hardware import Hardware
from rlhf_core.evaluation.policy_evidence import Point, Raised, Training
from rlhf_core.judges.settings import HumanJudge, ModelJudge, Scoring
from rlhf_core.policy.checkpoints import Checkpoints, Progress
from rlhf_core.policy.optimisation import Optimisation, Watch
from rlhf_core.policy.settings import OptimizeSettings
from rlhf_pipeline.artifacts.models import resolve_model
from rlhf_pipeline.artifacts.reporter import checkpoint_name
from rlhf_pipeline.artifacts.runs import Run
from rlhf_pipeline.tasks.contest import ptx_corpus
from rlhf_pipeline.tasks.gold import Gold, resolve_gold
from rlhf_pipeline.tasks.job import Basis, Job
from rlhf_pipeline.tasks.judges import identify, job_scorer, load_judge, model_loader, proxy_settings
from rlhf_pipeline.tasks.policies import probe, training_settings
from rlhf_pipeline.tasks.preferences import load_comparisons
from rlhf_pipeline.tasks.prompts import load_split
from rlhf_pipeline.tasks.reward import judges_share, training_votes
from rlhf_pipeline.tasks.stage import OpenStage, Stage, stage_task
from rlhf_pipeline.tasks.unseen import UnseenPool, unseen_pool


@stage_task
def optimize_policy(job: Job, basis: Basis, teacher: str | None, holdout: str | None) -> str:
    """`teacher` is the reward model, the preferences for DPO, or None when `reward.judge` is used directly."""
    recipe, gold = job.recipe, resolve_gold(job, holdout)
    if gold and isinstance(gold.judge.settings, HumanJudge):
        gold = None  # people decide the promotion, and are not asked during training
    proxy = proxy_settings(job, teacher) if recipe.optimize.needs_reward else None
    inputs = {"start": basis.start, "original": basis.original, "prompts": basis.prompts}
    inputs |= {"reward": identify(job.registry, proxy).identity} if proxy else {"preferences": teacher or ""}
    inputs |= {"gold": gold.judge.identity} if gold else {}
    inputs |= {"bonus": identify(job.registry, recipe.reward.bonus.judge).identity} if recipe.reward.bonus else {}
    inputs |= {"ptx": reading_identity(recipe.optimize.ptx)} if recipe.optimize.ptx else {}
    validation = UnseenPool(load_split(job.registry, basis.prompts).pool("validation"), {})
    if gold and job.edition > 1:  # the first edition's checkpoints hold answers to prompts from the whole side
        validation = unseen_pool(job, basis, "validation", teacher)
    stage = Stage(job, "optimize", _settings(job, gold), inputs | validation.inputs, "policy")
    if ref := stage.reusable():
        return ref
    settings = training_settings(job, probe(job, basis))
    watch = _watch(job, validation.prompts, gold) if gold else None
    with stage.open() as work:
        if gold and gold.failures:
            work.reporter.say("  The gold judge failed the gate: it is logged, but stops, picks and promotes nothing.")
        progress = _train(job, work, settings, proxy, gold, watch)
        best, training = progress.best_step, _account(progress, work.run)
        work.reporter.say(f"  Stopped after step {progress.step}: {progress.stopped}. The candidate is step {best}.")
        if training.points:
            work.run.store_result(training.model_dump(mode="json"))
        kl = next((point.kl for point in training.points if point.step == best), None)
        details = {"step": best, "steps": progress.step, "stopped": progress.stopped, "kl": kl}
        folder = Checkpoints(work.folder).policy_folder(best)
        return work.publish(details, work.run.store_model(checkpoint_name(best), folder, best))


def _settings(job: Job, gold: Gold | None) -> dict[str, Any]:
    recipe, elsewhere = job.recipe, {"gold": {"judge", "suites", "retention", "best_of", "max_prompts"}}
    settings = recipe.model_dump(mode="json", include={"optimize", "policy", "gold", "seed"}, exclude=elsewhere)
    settings["gold"]["validation_prompts"] = recipe.gold.validation_prompts or settings["gold"]["prompts"]
    del settings["gold"]["prompts"]  # the size of the test is no reason to train again
    # As resolved, so that spelling a default out is no reason to train again.
    settings["optimize"]["critic"]["kind"] = recipe.optimize.critic_kind
    settings |= {"bonus_weight": recipe.reward.bonus.weight} if recipe.reward.bonus else {}
    settings |= {} if recipe.optimize.needs_reward else {"judge_share": judges_share(job)}
    return settings | {"precision": recipe.hardware.precision, "gold_trusted": bool(gold and not gold.failures)}


def _train(
    job: Job, work: OpenStage, settings: OptimizeSettings, proxy: Scoring | None, gold: Gold | None, watch: Watch | None
) -> Progress:
    """A reward model is loaded by each process. Any other judge stays in this one."""
    recipe, registry, inputs = job.recipe, job.registry, work.stage.inputs
    hardware, split, bonus = Hardware(recipe.hardware), load_split(registry, inputs["prompts"]), recipe.reward.bonus
    plan = Optimisation(
        start=resolve_model(registry, inputs["start"]),
        original=resolve_model(registry, inputs["original"]),
        sampling=recipe.sampling,
        settings=settings,
        seed=job.seed("optimize"),
        folder=work.folder,
        watch=watch,
        prompts=split.pool("train"),
        comparisons=[] if proxy else training_votes(job, split, load_comparisons(registry, inputs["preferences"])),
        corpus=ptx_corpus(recipe, split),
        reward_model=model_loader(registry, proxy) if isinstance(proxy, ModelJudge) else None,
        bonus_weight=bonus.weight if bonus else 0.0,
        versions={
            "start_policy": inputs["start"],
            "original_policy": inputs["original"],
            "reward": inputs.get("reward", ""),
        },
    )
    return work.across(
        plan,
        reward=job_scorer(job, proxy, hardware) if proxy and not plan.reward_model else None,
        bonus=job_scorer(job, bonus.judge, hardware) if bonus else None,
        gold=load_judge(job, gold.judge, hardware, "gold") if gold else None,
    )


def _watch(job: Job, pool: list[SplitPrompt], gold: Gold) -> Watch:
    own = job.recipe.gold
    prompts = across_families(pool, own.validation_prompts or own.prompts)
    return Watch(prompts, own.guards, own.every, None if gold.failures else own.patience, job.seed("validation"))


def _account(progress: Progress, run: Run) -> Training:
    """Each alarm is shown as it last stood. There are no points if neither gold nor the method measured KL."""
    evaluations, baseline, level = progress.evaluations, progress.baseline, None
    seconds = [0.0, *accumulate(run.history("time/step").values())]
    points = [Point(e.step, e.kl, e.proxy, e.gold, seconds[e.step]) for e in evaluations]
    if baseline is None:
        kl, proxy = run.history("policy/kl"), run.history("proxy/reward")
        points = [Point(step, kl[step], proxy[step], None, seconds[step]) for step in kl if step <= progress.step]
    else:
        level = fmean(baseline.scores or [0.5])  # a judge that only compares gives the win rate over the original
    first = {alarm.name: e.step for e in reversed(evaluations) for alarm in e.alarms}
    alarms = {
        alarm.name: Raised(f"step {e.step} of training, and first at step {first[alarm.name]}", alarm)
        for e in evaluations
        for alarm in e.alarms
    }
    golds_pick = max(evaluations[1:], key=lambda evaluation: evaluation.gold, default=None)
    return Training(
        points=points,
        original_gold=level,
        chosen=progress.best_step,
        stopped=progress.stopped or "",
        alarms=list(alarms.values()),
        kl_to_start=max(run.history("policy/kl_to_start").values(), default=None),
        passed_over=golds_pick.failures if golds_pick and golds_pick.step != progress.best_step else [],
    )
